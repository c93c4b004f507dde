"""The jobs and the public `Tokenizer` all encode through a `Backend`. It imports the kernels on first use."""

import hashlib
import itertools
import json
import logging
import operator
import os
import threading
import zlib
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, get_args

import msgspec
import tokenizers

from ..cores import return_freed_memory
from ..errors import TokenmillError
from .files import (
    ALL_ROLES,
    CONFIG_FILE,
    TEMPLATE_FILE,
    TOKENIZER_FILE,
    Engine,
    Json,
    TokenizerFiles,
    find_roles,
    is_byte_level,
    missing_bytes,
    named_roles,
    portable_settings,
    sentencepiece_bytes,
    to_bytes,
    transformers_config,
)
from .loading import find_files
from .reference import (
    describe,
    describe_steps,
    encode_by_reference,
    library_errors,
    load_model,
    load_reference,
    sharing_model,
    utf8_of,
    without_tokens,
)

if TYPE_CHECKING:
    import numpy as np

    from ..kernels.ragged import Ragged
    from .model import BPE
    from .steps import PreTokenizer
    from .surprises import SurpriseCounter

logger = logging.getLogger(__name__)
Value = TypeVar("Value")
TEXT = 2**32 - 1  # as an id, it stands for the text among the special tokens that go around it


class _shared(cached_property[Value]):  # noqa: N801
    """This is a `cached_property` that threads which start together build only once."""

    def __get__(self, backend: Any, owner: Any = None) -> Any:
        with backend.building:
            return super().__get__(backend, owner)


class Backend:
    """This gives any tokenizer's ids, on the kernels where it can. It pickles, and threads may share it."""

    def __init__(self, files: TokenizerFiles, parse_special_tokens: bool = False, engine: Engine = "auto") -> None:
        """Nothing is parsed until it is needed."""
        if engine not in get_args(Engine):
            raise TokenmillError(f"engine must be auto, native or tokenizers, not {engine!r}.")
        self.files = files
        self.name = files.name
        self.folder = files.folder
        self.parse_special_tokens = parse_special_tokens
        self.engine = engine
        self.serves_calls = False  # of a user's `Tokenizer`, and not a job
        self.building = threading.RLock()

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        parse_special_tokens: bool = False,
        cache_dir: str | None = None,
        engine: Engine = "auto",
        flag: str = "name",
    ) -> "Backend":
        """Load a folder, a file or a Hub id. Bad input raises `TokenmillError`, whose message calls it `flag`.

        A special token's text, such as "<|endoftext|>", is ordinary text unless `parse_special_tokens` is set.
        """
        tokenizer = cls(find_files(name, cache_dir, flag), parse_special_tokens, engine)
        _ = tokenizer.pre_tokenizer if engine == "native" else tokenizer.config  # so that a fault is found now
        return tokenizer

    def encode(self, text: str) -> list[int]:
        """Return the ids of one text from the library, with no BOS or EOS."""
        return self.encode_fully(text).ids

    def encode_fully(self, text: str) -> tokenizers.Encoding:
        """Return the library's encoding of one text, which has its offsets too."""
        utf8_of(text, "The text")
        with library_errors(f"{self.name} cannot encode this text", "Use a tokenizer that has a token for any text."):
            return self.reference.encode(text, add_special_tokens=False)

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        """Return the text of some ids from the library, which would pass over an id that it does not know."""
        numbers = whole_numbers(ids)
        for number in numbers:
            if not 0 <= number < 2**32 or self.reference.id_to_token(number) is None:
                raise TokenmillError(
                    f"Id {number} is not in the vocabulary of {self.name}, whose ids go from 0 to "
                    f"{self.vocab_size - 1}. Leave out padding such as -100, and check that it is the right tokenizer."
                )
        with library_errors(f"{self.name} cannot decode these ids", "Check its decoder."):
            return str(self.reference.decode(numbers, skip_special_tokens=skip_special_tokens))

    @cached_property
    def vocab_size(self) -> int:
        """Return one more than the highest id."""
        return max(self.vocab.values(), default=-1) + 1

    def __repr__(self) -> str:
        return f"Tokenizer.from_pretrained({self.name!r}, parse_special_tokens={self.parse_special_tokens})"

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpack, (self._packed,)

    @cached_property
    def _packed(self) -> bytes:
        """Return one value that use never changes, so that `datasets` gives a map the same fingerprint each time."""
        folder = self.folder and os.fsencode(self.folder)
        state = [os.fsencode(self.name), folder, self.files.contents, self.parse_special_tokens, self.engine]
        return zlib.compress(msgspec.msgpack.encode(state), level=1)

    # Encoding, for jobs.

    def log_engine(self) -> None:
        logger.info(self._choice[1])

    @property
    def pre_tokenizer(self) -> "PreTokenizer | None":
        """Return the steps before the model, or None where the reference runs."""
        return self._choice[0]

    @_shared
    def _choice(self) -> "tuple[PreTokenizer | None, str]":
        from .recognise import choose_engine

        return choose_engine(self.config, self.engine, self.parse_special_tokens)

    @_shared
    def _native_steps(self) -> "PreTokenizer | None":
        """Return the steps that the kernels could run, whichever engine does, since they tell what is lost."""
        from .recognise import choose_engine

        is_chosen = self.engine != "tokenizers"
        return self.pre_tokenizer if is_chosen else choose_engine(self.config, "auto", self.parse_special_tokens)[0]

    @cached_property
    def dtype(self) -> "np.dtype":
        """Return the narrowest type that holds every id."""
        import numpy as np

        return np.dtype("<u2" if self.vocab_size <= 2**16 else "<u4")

    def encode_documents(self, documents: "Ragged") -> "Ragged":
        """Turn valid UTF-8 into ids of `dtype`. The kernels run on the calling thread, and release the GIL."""
        import numpy as np

        from ..kernels.encode import encode_words
        from ..kernels.ragged import Ragged, offsets_of

        if self.pre_tokenizer is None or self.is_small_work(encode_words, len(documents.values)):
            ids = encode_by_reference(self.reference, documents, self.name)
            return Ragged(ids.values.astype(self.dtype), ids.offsets)
        stretches = self.pre_tokenizer.stretches(documents)
        parts = [
            pieces.join(self.bpe.encode(pieces.texts, pieces.first_pieces))
            for pieces in map(self.pre_tokenizer.apply, stretches)
        ]
        if stretches[0] is documents:
            return parts[0]
        joined = Ragged.join(parts)
        edges = offsets_of(np.concatenate([each.lengths for each in stretches]))
        return Ragged(joined.values, joined.offsets[edges.searchsorted(documents.offsets)])

    def is_small_work(self, kernel: Any, size: int) -> bool:
        """Return whether the library should do this work, to spare the wait for the compiler."""
        from ..kernels.jit import is_small_work

        return self.engine == "auto" and is_small_work(kernel, size)

    def count_surprises(self, documents: "Ragged", ids: "Ragged") -> dict[str, int]:
        """Return what was lost, or may not be what the user meant, when `documents` became `ids`."""
        with library_errors(f"{self.name} cannot encode this text", "Use another tokenizer."):
            return self._surprise_counter.count(documents, ids)

    @_shared
    def _surprise_counter(self) -> "SurpriseCounter":
        from .surprises import SurpriseCounter

        return SurpriseCounter(self.config, self.reference, self._native_steps)

    def drop_caches(self) -> None:
        """Free the memory that encoding took, about 60 MB for each thread."""
        for each in (self, vars(self).get("_parser", self)):
            vars(each).pop("bpe", None)

    def drop_parsed(self) -> None:
        """Free all but the files, for when other processes do the encoding."""
        for name, member in vars(Backend).items():
            if isinstance(member, _shared):
                vars(self).pop(name, None)
        return_freed_memory()

    @property
    def special_token_parser(self) -> "Backend":
        """Return the same tokenizer, but reading a special token's text as that token."""
        return self if self.parse_special_tokens else self._parser

    @_shared
    def _parser(self) -> "Backend":
        parser = Backend(self.files, parse_special_tokens=True, engine=self.engine)
        if self._runnable_model is self.config["model"]:  # so the two can share all that is large
            vars(parser).update(_parsed=(sharing_model(self.reference), *self._parsed[1:]), config=self.config)
        return parser

    @_shared
    def bpe(self) -> "BPE":
        """Return the model for the kernels. Only a tokenizer that has a `pre_tokenizer` has one."""
        from .model import BATCH_SLOT_BITS, BPE, CharacterBPE

        kind = BPE if self.pre_tokenizer and self.pre_tokenizer.yields_bytes else CharacterBPE
        return kind(self._runnable_model, self.dtype, BATCH_SLOT_BITS if self.serves_calls else None)

    # What the tokenizer is.

    @_shared
    def _parsed(self) -> tuple[tokenizers.Tokenizer, tokenizers.processors.PostProcessor | None, Json]:
        """Return the library's tokenizer, the post-processor that is taken off it, and its `steps`."""
        reference = load_reference(self.files)
        return_freed_memory()
        post_processor, reference.post_processor = reference.post_processor, None
        return reference, post_processor, describe_steps(reference)

    @_shared
    def reference(self) -> tokenizers.Tokenizer:
        """Return the library's own tokenizer, with the same ids. It is shared, so change nothing in it."""
        reference = self._parsed[0]
        if self._hides_special_tokens and self._runnable_model is not self.config["model"]:
            reference.model = load_model(self._runnable_model)
        reference.encode_special_tokens = not self.parse_special_tokens
        return reference

    @property
    def post_processor(self) -> tokenizers.processors.PostProcessor | None:
        """Return the step that would add BOS or EOS, which `reference` goes without."""
        return self._parsed[1]

    @cached_property
    def template(self) -> list[int]:
        """Return what the post-processor makes of a text whose one id is `TEXT`: for Llama, [BOS's id, TEXT]."""
        text = tokenizers.Encoding()
        text.pad(1, pad_id=TEXT)
        return (self.post_processor.process(text) if self.post_processor else text).ids

    @property
    def adds_bos(self) -> bool:
        """Return whether the post-processor puts BOS before every text."""
        leading = list(itertools.takewhile(TEXT.__ne__, self.template))
        return self.vocab.get(self.roles.get("bos_token", "")) in leading

    @property
    def steps(self) -> Json:
        """Return `config` with an empty model, which needs no vocabulary to be parsed."""
        return self._parsed[2]

    @_shared
    def config(self) -> Json:
        """Return tokenizer.json as the reference writes it, with every default spelled out."""
        return describe(self._parsed[0], self.steps, self.files)

    @property
    def _hides_special_tokens(self) -> bool:
        """Return whether the model may make special tokens out of plain text, and must not."""
        return not self.parse_special_tokens and not self.is_byte_level

    @_shared
    def _runnable_model(self) -> Json:
        model = self.config["model"]
        return without_tokens(model, self.special_tokens) if self._hides_special_tokens else model

    @cached_property
    def sha256(self) -> str:
        """Return the hash of tokenizer.json. `files.digest` covers the settings and chat templates too."""
        return hashlib.sha256(self.files.contents[TOKENIZER_FILE]).hexdigest()

    @_shared
    def vocab(self) -> dict[str, int]:
        """Return the id of each token, added ones included."""
        vocab = self.config["model"]["vocab"]
        if isinstance(vocab, list):  # Unigram
            vocab = {token: token_id for token_id, (token, _) in enumerate(vocab)}
        return vocab | {token["content"]: token["id"] for token in self.config["added_tokens"]}

    @cached_property
    def added_ids(self) -> frozenset[int]:
        return frozenset(token["id"] for token in self.config["added_tokens"])

    @property
    def special_tokens(self) -> list[str]:
        return [token["content"] for token in self.config["added_tokens"] if token["special"]]

    @cached_property
    def roles(self) -> dict[str, str]:
        """Return the special tokens by role: {"eos_token": "</s>", ...}."""
        return find_roles(self.files, {token: self.vocab[token] for token in self.special_tokens})

    @cached_property
    def is_byte_level(self) -> bool:
        return is_byte_level(self.steps)

    @cached_property
    def lossless(self) -> bool:
        """Return whether every step is known to keep all of any text, so that different texts get different ids."""
        native = self._native_steps
        return native is not None and all(step.lossless for step in native.steps) and not missing_bytes(self.config)

    def token_bytes(self, token_id: int) -> bytes:
        """Return what one id stands for, which may be a part of a character."""
        token = self.reference.id_to_token(token_id) or ""
        spelled = to_bytes(token) if self.is_byte_level and token_id not in self.added_ids else None
        return token.encode() if spelled is None else spelled

    def spellings(self) -> list[bytes]:
        """Return the text that each id stands for, with a SentencePiece vocabulary's marks read as bytes and spaces."""
        spelled = [b""] * self.vocab_size
        spell = to_bytes if self.is_byte_level else sentencepiece_bytes
        kept = self.added_ids if self.is_byte_level else ()
        for token, token_id in self.vocab.items():
            spelled[token_id] = (token_id not in kept and spell(token)) or token.encode()
        return spelled

    def copy_files(self, roles: Mapping[str, str] | None = None, chat_template: str | None = None) -> dict[str, bytes]:
        """Return a copy, by file name, that AutoTokenizer loads with these ids, and any other roles or template."""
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


def _unpack(packed: bytes) -> Backend:
    name, folder, contents, parse_special_tokens, engine = msgspec.msgpack.decode(zlib.decompress(packed))
    files = TokenizerFiles(os.fsdecode(name), folder and Path(os.fsdecode(folder)), contents)
    return Backend(files, parse_special_tokens, engine)


def whole_numbers(ids: Any) -> list[int]:
    """Return the ids in a list, an iterator, an array, a tensor, or one row of what `encode_batch` returns."""
    try:
        return list(map(operator.index, as_python(ids)))
    except TypeError:
        raise TokenmillError(
            f"decode takes the ids of one text, as a flat list of whole numbers, not {ids!r:.60}."
        ) from None


def as_python(values: Any) -> Any:
    """Turn an array or a tensor of any library into lists, and leave anything else as it is."""
    return next((getattr(values, name)() for name in ("tolist", "as_py", "to_pylist") if hasattr(values, name)), values)
