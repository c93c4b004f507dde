"""The ids that go around each document."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arguments.scripts import EncodeArguments
from ..errors import TokenmillError
from ..formats.bare import BinFormat
from ..kernels.ragged import Ragged, copy_ranges, offsets_of
from ..tokenizer.tokenizer import Tokenizer
from .stretches import Spans


@dataclass(frozen=True)
class Delimiters:
    eos_id: int | None
    bos_id: int | None
    before: int | None
    after: int | None

    @property
    def count(self) -> int:
        return (self.before is not None) + (self.after is not None)

    def wrap(self, documents: Spans, dtype: np.dtype[Any]) -> Ragged:
        """The documents as they stand in a token file."""
        offsets = offsets_of(documents.lengths + self.count)
        ids = np.empty(offsets[-1], documents.ids.dtype)
        copy_ranges(*documents, ids, offsets[:-1] + (self.before is not None))
        if self.before is not None:
            ids[offsets[:-1]] = self.before
        if self.after is not None:
            ids[offsets[1:] - 1] = self.after
        return Ragged(ids.astype(dtype, copy=False), offsets)


def choose_delimiters(arguments: EncodeArguments, tokenizer: Tokenizer, kind: BinFormat) -> Delimiters:
    eos_first = kind.delimiter_goes_first and arguments.prepend_bos is None and not arguments.append_eos
    eos_last = not kind.delimiter_goes_first if arguments.append_eos is None else arguments.append_eos
    eos_id = _id_of("eos_token", arguments, tokenizer, needed=eos_first or eos_last)
    bos_id = _id_of("bos_token", arguments, tokenizer, needed=bool(arguments.prepend_bos))
    before = bos_id if arguments.prepend_bos else eos_id if eos_first else None
    return Delimiters(eos_id, bos_id, before, eos_id if eos_last else None)


def _id_of(role: str, arguments: EncodeArguments, tokenizer: Tokenizer, *, needed: bool) -> int | None:
    given = getattr(arguments, role)
    token = given or tokenizer.roles.get(role)
    if token in tokenizer.vocab or not (given or needed):
        return tokenizer.vocab.get(token or "")
    problem = f"--{role} {token!r} is not in the vocabulary of" if token else f"No {role} is set in"
    flag = "append_eos" if role == "eos_token" else "prepend_bos"
    raise TokenmillError(
        f"{problem} {tokenizer.name}. Pass --{role} with one of its special tokens "
        f"({', '.join(tokenizer.special_tokens[:8]) or 'it has none'}), or --{flag} false."
    )
