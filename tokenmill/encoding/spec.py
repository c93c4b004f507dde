"""Everything about the token files that does not come from the corpus."""

from typing import Literal

import msgspec

from ..conversations.spec import Chat
from ..formats import FORMATS
from ..formats.bin import BinFormat
from ..storage.manifests import Delimiters
from ..storage.spec import Spec

DEFAULT_VAL_FRACTION = 0.001
OnOverlong = Literal["split", "truncate", "drop"]


class Packing(Spec, frozen=True, kw_only=True):
    length: int
    pad_id: int = 0
    overlong_text: OnOverlong = "split"
    overlong_conversations: OnOverlong = "drop"

    def on_overlong(self, *, is_conversations: bool) -> OnOverlong:
        return self.overlong_conversations if is_conversations else self.overlong_text


class Encoding(Spec, frozen=True, kw_only=True):
    """What becomes of each document. Spilled chunks stay of use for as long as this stays the same."""

    tokenizer_sha256: str
    parse_special_tokens: bool = False
    delimiters: Delimiters
    dtype: str
    hash_seed: int | None = None  # None where no split needs the documents' hashes
    chat: Chat | None = None  # None where no source is conversations
    packing: Packing | None = None

    @property
    def has_mask(self) -> bool:
        return self.chat is not None and self.chat.loss_on != "all"


class Budget(Spec, frozen=True, kw_only=True):
    train_tokens: int | None = None
    val_tokens: int | None = None
    weights: tuple[float, ...] = ()  # of the sources; none for their natural shares
    allow_short_corpus: bool = False
    take_first: bool = False


class Layout(Spec, frozen=True, kw_only=True):
    format: str
    shard_tokens: int | None = None  # None for one file
    tokenizer_name: str = ""  # for a format that names the tokenizer

    @property
    def kind(self) -> BinFormat:
        return FORMATS[self.format]

    def shard_name(self, split: str, number: int) -> str:
        return self.kind.shard_name(split, number if self.shard_tokens else None)


class EncodeSpec(Spec, frozen=True, kw_only=True):
    encoding: Encoding
    layout: Layout
    val_fraction: float | None  # None to choose the smallest that fills both budgets
    split_seed: int = 0
    budget: Budget | None = None
    deduplicate: bool = False
    epochs: dict[str, float] = msgspec.field(default_factory=dict)  # of the sources that are not used just once
    shuffle_seed: int | None = None  # None to keep the corpus's order
    eos_id: int | None = None
    bos_id: int | None = None
    tokenizer_copy: str  # a digest of the tokenizer's files that go with the token files
