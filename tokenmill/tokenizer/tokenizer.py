"""The one tokenizer that users, training, encoding, validation and the playground all use."""

import hashlib
import json
import os
import threading
import zlib
from collections.abc import Iterable, Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
import tokenizers

from ..cores import return_freed_memory, usable_cores
from ..errors import TokenmillError
from ..kernels.ragged import Array, Ragged
from .alphabet import to_bytes
from .files import Json, TokenizerFiles
from .finding import find_files
from .inputs import utf8_of, whole_numbers
from .model import BPE, CharacterBPE, id_dtype
from .names import CONFIG_FILE, TEMPLATE_FILE, TOKENIZER_FILE
from .recognise import Engine, choose_engine, is_byte_level, is_lossless, log_engine
from .reference import (
    describe,
    encode_by_reference,
    library_errors,
    load_model,
    load_reference,
    sharing_model,
    without_tokens,
)
from .settings import ALL_ROLES, find_roles, named_roles, portable_settings, transformers_config
from .steps import PreTokenizer
from .surprises import SurpriseCounter, Surprises

if TYPE_CHECKING:
    import pyarrow as pa

# A call to the kernels has a fixed cost, in which the reference encodes about this much.
SHORT_TEXT_CHARS = 256


class _Parsed(NamedTuple):
    config: Json
    model: Json  # as it runs, which is without the special tokens if it could make them out of plain text
    reference: tokenizers.Tokenizer


class Tokenizer:
    """Any Hugging Face tokenizer, with the ids that its tokenizer.json gives in the `tokenizers` library.

        tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
        tokenizer.encode("Hello world")               # [15496, 995]
        tokenizer.encode_batch(["Hello", " world"])   # a pyarrow list array: [[15496], [995]]
        tokenizer.decode([15496, 995])                # "Hello world"

    It pickles, and threads may share it.
    The four methods above and `vocab_size` are public; the rest serves tokenmill's jobs.
    """

    def __init__(self, files: TokenizerFiles, parse_special_tokens: bool = False, engine: Engine = "auto") -> None:
        """Nothing is parsed until it is needed."""
        self.files = files
        self.name = files.name
        self.folder = files.folder
        self.parse_special_tokens = parse_special_tokens
        self._engine = engine
        self._building = threading.RLock()  # so that threads that start together share what is built
        self._built_bpe: BPE | None = None
        self._parsed_files: _Parsed | None = None
        self._parser: Tokenizer | None = None

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        parse_special_tokens: bool = False,
        cache_dir: str | None = None,
        engine: Engine = "auto",
        flag: str = "name",
    ) -> "Tokenizer":
        """Load a folder, a file or a Hub id. Bad input raises `TokenmillError`, whose message calls it `flag`.

        A special token's text, such as "<|endoftext|>", is ordinary text unless `parse_special_tokens` is set.
        """
        tokenizer = cls(find_files(name, cache_dir, flag), parse_special_tokens, engine)
        _ = tokenizer.pre_tokenizer  # a broken file, or an engine that cannot run it, is found now
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Return the ids of one text, with no BOS or EOS."""
        if type(text) is str and len(text) <= SHORT_TEXT_CHARS:
            try:
                return self.reference.encode(text, add_special_tokens=False).ids
            except (KeyboardInterrupt, SystemExit):
                raise
            except BaseException:  # the long way round fails too, and says why
                pass
        return self.encode_documents(Ragged.from_bytes([utf8_of(text, "The text")])).values.tolist()

    def encode_batch(self, texts: "Iterable[str] | pa.Array | pa.ChunkedArray") -> "pa.Array":
        """Return the ids of each text, as a pyarrow list array of int32. It runs on all cores."""
        from .batches import encode_in_threads  # which imports pyarrow

        return encode_in_threads(texts, self.encode_documents, self._threads)

    @cached_property
    def _threads(self) -> int:
        return usable_cores() if self.pre_tokenizer else 1  # the reference has threads of its own

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of some ids, special tokens included. Bytes that make no whole character become U+FFFD."""
        numbers = whole_numbers(ids)
        is_known = (numbers >= 0) & (numbers < self.vocab_size)
        is_known[is_known] = self._is_token[numbers[is_known]]
        if not is_known.all():
            raise TokenmillError(
                f"Id {numbers[is_known.argmin()]} is not in the vocabulary of {self.name}, whose ids go from 0 to "
                f"{self.vocab_size - 1}. Leave out padding such as -100, and check that this is the right tokenizer."
            )
        with library_errors(f"{self.name} cannot decode these ids", "Check its decoder."):
            return str(self.reference.decode(numbers.tolist(), skip_special_tokens=False))

    @cached_property
    def vocab_size(self) -> int:
        """One more than the highest id."""
        return max(self.vocab.values(), default=-1) + 1

    def __repr__(self) -> str:
        return f"Tokenizer.from_pretrained({self.name!r}, parse_special_tokens={self.parse_special_tokens})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        """One value that use never changes, so that `datasets` gives a map the same fingerprint each time."""
        folder = self.folder and os.fsencode(self.folder)
        state = [os.fsencode(self.name), folder, self.files.contents, self.parse_special_tokens, self._engine]
        return zlib.compress(msgspec.msgpack.encode(state), level=1)

    # Encoding, for jobs.

    def log_engine(self) -> None:
        log_engine(self.config, self._engine)

    @cached_property
    def pre_tokenizer(self) -> PreTokenizer | None:
        """Return the steps before the model, or None where the reference runs."""
        return choose_engine(self.config, self._engine, parse_special_tokens=self.parse_special_tokens)

    @cached_property
    def dtype(self) -> np.dtype:
        return id_dtype(self.vocab_size)

    def encode_documents(self, documents: Ragged) -> Ragged:
        """Valid UTF-8 -> ids of `dtype`. The kernels run on the calling thread, and release the GIL."""
        if self.pre_tokenizer is None:
            ids = encode_by_reference(self.reference, documents, self.name)
            return Ragged(ids.values.astype(self.dtype), ids.offsets)
        pieces = self.pre_tokenizer.apply(documents)
        return pieces.join(self._bpe().encode(pieces.texts, pieces.first_pieces))

    def count_surprises(self, documents: Ragged, ids: Ragged) -> Surprises:
        """Return what was lost, or may not be what the user meant, when `documents` became `ids`."""
        with library_errors(f"{self.name} cannot encode this text", "Use another tokenizer."):
            return self._surprise_counter.count(documents, ids)

    @cached_property
    def _surprise_counter(self) -> SurpriseCounter:
        return SurpriseCounter(
            self.config,
            self.reference,
            choose_engine(self.config, "auto", parse_special_tokens=self.parse_special_tokens),
        )

    def drop_caches(self) -> None:
        """Free the memory that encoding took, about 100 MB for each thread."""
        self._built_bpe = None
        if self._parser:
            self._parser.drop_caches()

    def drop_parsed(self) -> None:
        """Free all but the files, for when other processes do the encoding."""
        self.drop_caches()
        self._parsed_files = None
        self._parser = None
        for name in ("reference", "config", "vocab", "_surprise_counter"):
            vars(self).pop(name, None)
        return_freed_memory()

    @property
    def special_token_parser(self) -> "Tokenizer":
        """Return the same tokenizer, but reading a special token's text as that token."""
        with self._building:
            if self._parser is None and not self.parse_special_tokens:
                self._parser = Tokenizer(self.files, parse_special_tokens=True, engine=self._engine)
                parsed = self._parsed_files
                if parsed and parsed.model is parsed.config["model"]:
                    self._parser._parsed_files = parsed._replace(reference=sharing_model(parsed.reference))
        return self._parser or self

    def _bpe(self) -> BPE:
        bpe = self._built_bpe
        if bpe is None:
            kind = BPE if self.pre_tokenizer and self.pre_tokenizer.yields_bytes else CharacterBPE
            with self._building:
                bpe = self._built_bpe = self._built_bpe or kind(self._parsed().model, self.dtype)
        return bpe

    # What the tokenizer is.

    def _parsed(self) -> _Parsed:
        with self._building:
            self._parsed_files = self._parsed_files or _parse(self.files, self.parse_special_tokens)
        return self._parsed_files

    @cached_property
    def reference(self) -> tokenizers.Tokenizer:
        """Return the library's own tokenizer, with the same ids. It is shared, so change nothing in it."""
        return self._parsed().reference

    @cached_property
    def config(self) -> Json:
        """tokenizer.json as the reference writes it, with every default spelled out."""
        return self._parsed().config

    @cached_property
    def sha256(self) -> str:
        """Of tokenizer.json. `files.digest` covers the settings and chat templates too."""
        return hashlib.sha256(self.files.contents[TOKENIZER_FILE]).hexdigest()

    @cached_property
    def vocab(self) -> dict[str, int]:
        vocab = self.config["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram
            vocab = {token: token_id for token_id, (token, _) in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in self.config["added_tokens"]}

    @cached_property
    def _is_token(self) -> Array:
        is_token = np.zeros(self.vocab_size, np.bool_)
        is_token[list(self.vocab.values())] = True
        return is_token

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(token["id"] for token in self.config["added_tokens"])

    @property
    def special_tokens(self) -> list[str]:
        return [token["content"] for token in self.config["added_tokens"] if token["special"]]

    @cached_property
    def roles(self) -> dict[str, str]:
        """{"eos_token": "</s>", ...}"""
        return find_roles(self.files, {token: self.vocab[token] for token in self.special_tokens})

    @cached_property
    def is_byte_level(self) -> bool:
        return is_byte_level(self.config)

    @cached_property
    def lossless(self) -> bool:
        """Return whether every step is known to keep all of any text, so that different texts get different ids."""
        return is_lossless(self.config, parse_special_tokens=self.parse_special_tokens)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what one id stands for, which may be a part of a character."""
        token = self.reference.id_to_token(token_id) or ""
        spelled = to_bytes(token) if self.is_byte_level and token_id not in self.added_ids else None
        return token.encode() if spelled is None else spelled

    def copy_files(self, roles: Mapping[str, str] | None = None, chat_template: str | None = None) -> dict[str, bytes]:
        """Return a whole copy, by file name, that AutoTokenizer loads with these ids.

        The arguments override its own.
        """
        own = {role: token for role, token in (self.roles | named_roles(self.files)).items() if token in self.vocab}
        kept = {key: value for key, value in portable_settings(self.files).items() if key not in ALL_ROLES}
        settings = transformers_config(self.config, own | dict(roles or {}))
        settings |= {key: value for key, value in kept.items() if key not in settings}
        if chat_template is not None:
            settings.pop("chat_template", None)
        return {
            TOKENIZER_FILE: self.files.contents[TOKENIZER_FILE],
            CONFIG_FILE: (json.dumps(settings, indent=2, ensure_ascii=False) + "\n").encode(errors="backslashreplace"),
            **(self.files.templates if chat_template is None else {TEMPLATE_FILE: chat_template.encode()}),
        }


def _parse(files: TokenizerFiles, parse_special_tokens: bool) -> _Parsed:
    reference = load_reference(files)
    return_freed_memory()
    config = describe(reference, files)
    model = config["model"]
    if not parse_special_tokens and not is_byte_level(config):
        model = without_tokens(model, [token["content"] for token in config["added_tokens"] if token["special"]])
        if model is not config["model"]:
            reference.model = load_model(model)
    reference.encode_special_tokens = not parse_special_tokens
    return _Parsed(config, model, reference)


def _unpack(packed: bytes) -> Tokenizer:
    name, folder, contents, parse_special_tokens, engine = msgspec.msgpack.decode(zlib.decompress(packed))
    files = TokenizerFiles(os.fsdecode(name), folder and Path(os.fsdecode(folder)), contents)
    return Tokenizer(files, parse_special_tokens, engine)
