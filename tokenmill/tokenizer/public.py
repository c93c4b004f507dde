"""This is the `Tokenizer` that users get. It picks the fastest way for each call, and imports only what that needs."""

import os
import sysconfig
import unicodedata
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from ..cores import usable_cores
from ..errors import TokenmillError
from .backend import TEXT, Backend, as_python, whole_numbers
from .files import CONFIG_FILE, Engine, Json, flatten, sentencepiece_bytes, to_bytes
from .loading import find_files
from .reference import utf8_of

if TYPE_CHECKING:
    import pyarrow as pa

FIRST_CALLS = 8  # the library serves this many short ones, so that a program that makes no more never imports numba
SHORT_CHARS = 256  # the library encodes this much in the fixed time of a call to the batch kernels
_HAS_GIL = not sysconfig.get_config_var("Py_GIL_DISABLED")  # which is what lets threads share the single calls' arrays
_SENTENCEPIECE_DECODER = [
    {"type": "Replace", "pattern": {"String": "\u2581"}, "content": " "},
    {"type": "ByteFallback"},
    {"type": "Fuse"},
]
_STRIP_ONE_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}


def _not_ready(*arguments: Any) -> None:
    """Stand in for a kernel that is not loaded, by leaving every call to the general way."""


class Tokenizer:
    """This is any Hugging Face tokenizer, with the ids that its tokenizer.json gives in the `tokenizers` library.

        tokenizer = Tokenizer.from_pretrained("openai-community/gpt2")
        tokenizer.encode("Hello world")               # [15496, 995]
        tokenizer.encode_batch(["Hello", " world"])   # a pyarrow list array: [[15496], [995]]
        tokenizer.decode([15496, 995])                # "Hello world"

    It pickles, and threads may share it.
    """

    def __init__(self, backend: Backend) -> None:
        """Wrap the jobs' tokenizer. Users call `from_pretrained`."""
        self._backend = backend
        backend.serves_calls = True
        self._calls = 0  # that no kernel has served
        self._encode_text: Callable[[str, bool], Any] = _not_ready
        self._needs_encoder: Callable[[], bool] = lambda: True
        self._decoders: list[Callable[[Any], Any]] = [_not_ready, _not_ready]  # by skip_special_tokens

    @classmethod
    def from_pretrained(
        cls,
        name: str | os.PathLike[str],
        *,
        parse_special_tokens: bool = False,
        cache_dir: str | None = None,
        engine: Engine = "auto",
    ) -> "Tokenizer":
        """Load a folder, a file, a URL or a Hub id. Bad input raises `TokenmillError`.

        A special token's text, such as "<|endoftext|>", is ordinary text unless `parse_special_tokens` is set.
        """
        backend = Backend(find_files(name, cache_dir), parse_special_tokens, engine)
        _ = backend.reference if engine == "auto" else backend.pre_tokenizer  # so that a fault is found now
        return cls(backend)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        """Return the ids of one text. `add_special_tokens` adds what the post-processor does, such as BOS."""
        ids = self._encode_text(text, True)
        if ids is None:
            ids = self._encode_generally(text)
            ids = ids if isinstance(ids, list) else ids.tolist()
        return self._with_special_tokens(ids) if add_special_tokens else ids

    def count(self, text: str) -> int:
        """Return `len(encode(text))`, without making the list."""
        count = self._encode_text(text, False)
        return len(self._encode_generally(text)) if count is None else count

    def encode_batch(self, texts: "Iterable[str] | pa.Array | pa.ChunkedArray") -> "pa.Array":
        """Return the ids of each text, as a pyarrow list array of int32. It runs on all cores."""
        from .batches import encode_in_threads

        return encode_in_threads(texts, self._backend.encode_documents, self._threads)

    def offsets(self, text: str) -> list[tuple[int, int]]:
        """Return the (start, end) in characters of each id of `encode(text)`. The `tokenizers` library finds them."""
        encoding = self._backend.encode_fully(text)
        processor = self._backend.post_processor  # which may trim the spaces off them
        return (processor.process(encoding, add_special_tokens=False) if processor else encoding).offsets

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = False) -> str:
        """Return the text of a list, an array or a tensor of ids. Bytes that make no character become U+FFFD."""
        text = self._decoders[1 if skip_special_tokens else 0](ids)
        return self._decode_generally(ids, bool(skip_special_tokens)) if text is None else text

    def decode_batch(self, rows: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        """Return the text of each row of ids: of lists, of a matrix, or of what `encode_batch` returns."""
        listed = as_python(rows)
        if not isinstance(listed, Iterable):
            raise TokenmillError(f"decode_batch takes a row of ids for each text, not {rows!r:.60}.")
        return [self.decode(row, skip_special_tokens) for row in listed]

    def __call__(
        self,
        texts: str | Iterable[str],
        padding: bool | str = False,
        truncation: bool | str = False,
        max_length: int | None = None,
        return_tensors: str | None = None,
    ) -> dict[str, Any]:
        """Return `input_ids` and `attention_mask` as transformers does, with the post-processor's special tokens.

        `padding` is True, "longest" or "max_length". `return_tensors` is "np" or "pt". The sides, and `max_length` if
        it is not given, come from the tokenizer's settings.
        """
        _require_choice("padding", padding, (False, "do_not_pad", True, "longest", "max_length"))
        _require_choice("truncation", truncation, (None, False, "do_not_truncate", True, "longest_first", "only_first"))
        _require_choice("return_tensors", return_tensors, (None, "np", "pt"))
        if max_length is not None and not (
            isinstance(max_length, int) and max_length >= len(self._backend.template) - 1
        ):
            raise TokenmillError(
                f"max_length must be a whole number with room for the special tokens, not {max_length!r}."
            )
        limit = self._settings.get("model_max_length") if max_length is None else max_length
        limit = int(limit) if limit is not None and limit < 10**20 else None  # transformers writes 1e30 for no limit
        listed = [texts] if isinstance(texts, str) else as_python(texts)
        rows = (
            list(map(self.encode, listed)) if isinstance(listed, list | tuple) else self.encode_batch(texts).to_pylist()
        )
        if truncation and truncation != "do_not_truncate" and limit is not None:
            room = max(limit - len(self._backend.template) + 1, 0)
            from_left = self._settings["truncation_side"] == "left"
            rows = [row[max(len(row) - room, 0) :] if from_left else row[:room] for row in rows]
        rows = list(map(self._with_special_tokens, rows))
        width = (limit or 0) if padding == "max_length" else max(map(len, rows), default=0)
        is_padded = padding and padding != "do_not_pad"
        if is_padded and self.pad_token_id is None:
            raise TokenmillError(f"{self._backend.name} has no pad token. Name one as pad_token in its {CONFIG_FILE}.")
        columns = {
            "input_ids": self._padded(rows, width if is_padded else 0, self.pad_token_id),
            "attention_mask": self._padded([[1] * len(row) for row in rows], width if is_padded else 0, 0),
        }
        if return_tensors:
            return {name: _as_tensor(column, return_tensors) for name, column in columns.items()}
        return {name: column[0] for name, column in columns.items()} if isinstance(texts, str) else columns

    def token_to_id(self, token: str) -> int | None:
        """Return the id of a token as the vocabulary spells it, such as "Ġcat", or None."""
        return self._backend.vocab.get(token)

    def id_to_token(self, id: int) -> str | None:
        """Return an id's token as the vocabulary spells it, or None."""
        return self._backend.reference.id_to_token(id) if 0 <= id < 2**32 else None

    @property
    def vocab_size(self) -> int:
        """Return one more than the highest id, which is the size of a model's embedding table. So does `len`."""
        return self._backend.vocab_size

    @property
    def eos_token_id(self) -> int | None:
        """Return the id that ends a document, if there is one."""
        return self._id_of_role("eos_token")

    @property
    def bos_token_id(self) -> int | None:
        """Return the id that begins a document, if there is one."""
        return self._id_of_role("bos_token")

    @property
    def pad_token_id(self) -> int | None:
        """Return the id that pads a batch, if there is one."""
        return self._id_of_role("pad_token")

    def __len__(self) -> int:
        return self.vocab_size

    def __repr__(self) -> str:
        return repr(self._backend)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend,)

    @cached_property
    def _threads(self) -> int:
        return usable_cores() if self._backend.pre_tokenizer else 1  # the library has threads of its own

    def _id_of_role(self, role: str) -> int | None:
        token = self._backend.roles.get(role)
        return None if token is None else self.token_to_id(token)

    def _is_first_call(self, size: int) -> bool:
        self._calls += 1
        return self._calls <= FIRST_CALLS and size <= 64 * SHORT_CHARS

    def _encode_generally(self, text: str) -> Any:
        """Return the ids as a list or an array, and load the kernel for single calls once that is worth it."""
        utf8 = utf8_of(text, "The text")
        backend = self._backend
        if self._is_first_call(len(text)) or backend.pre_tokenizer is None:
            return backend.encode(text)
        from ..kernels.ragged import Ragged
        from ..kernels.single_calls import MAX_TEXT_BYTES, encode_text

        if _HAS_GIL and len(utf8) <= MAX_TEXT_BYTES and self._needs_encoder():
            if backend.is_small_work(encode_text, len(utf8)):
                return backend.encode(text)
            encoder = backend.bpe.text_encoder(backend.pre_tokenizer, self.vocab_size)
            encode, self._needs_encoder = encoder or (_not_ready, lambda: False)
            self._encode_text = _if_normalized(encode, [step["type"] for step in flatten(backend.steps["normalizer"])])
        if len(text) <= SHORT_CHARS:
            return backend.encode(text)
        return backend.encode_documents(Ragged.from_bytes([utf8])).values

    def _decode_generally(self, ids: Any, skips: bool) -> str:
        """Decode anything that holds ids, and load the kernel for lists once that is worth it."""
        numbers = whole_numbers(ids)
        if self._decoders[skips] is _not_ready and _HAS_GIL and not self._is_first_call(len(numbers)):
            from ..kernels.single_calls import decode_list

            if not self._backend.is_small_work(decode_list, len(numbers)):
                self._decoders[skips] = _decoder_of(self._backend, skips)
        text = self._decoders[skips](numbers)
        return self._backend.decode(numbers, skips) if text is None else text

    def _with_special_tokens(self, ids: list[int]) -> list[int]:
        wrapped = []
        for each in self._backend.template:
            wrapped += ids if each == TEXT else [each]
        return wrapped

    @cached_property
    def _settings(self) -> Json:
        """Return tokenizer_config.json, over the sides that tokenizer.json stores."""
        files = self._backend.files
        stored = files.read_steps()
        sides = {
            f"{step}_side": (stored.get(step) or {}).get("direction", "right").lower()
            for step in ("padding", "truncation")
        }
        return sides | files.read_settings(CONFIG_FILE)

    def _padded(self, rows: list[list[int]], width: int, filler: Any) -> list[list[int]]:
        if self._settings["padding_side"] == "left":
            return [[filler] * (width - len(row)) + row for row in rows]
        return [row + [filler] * (width - len(row)) for row in rows]


def _if_normalized(encode: Callable[[str, bool], Any], normalizers: list[Any]) -> Callable[[str, bool], Any]:
    """Keep from the kernel any text that Unicode normalization would change."""
    form = next((kind for kind in normalizers if kind.startswith("NF")), None)
    if form is None:
        return encode
    is_normalized = unicodedata.is_normalized
    return lambda text, as_list: encode(text, as_list) if type(text) is str and is_normalized(form, text) else None


def _decoder_of(backend: Backend, skips_special: bool) -> Callable[[Any], Any]:
    """Return the kernel for a byte-level or SentencePiece-style decoder. Any other is left to the library."""
    from ..kernels.single_calls import list_decoder

    decoder = backend.steps["decoder"] or {}
    steps = decoder.get("decoders", [decoder])
    is_byte_level = [step.get("type") for step in steps] == ["ByteLevel"]
    is_known = is_byte_level or steps in (_SENTENCEPIECE_DECODER, [*_SENTENCEPIECE_DECODER, _STRIP_ONE_SPACE])
    if not is_known or backend.pre_tokenizer is None:
        return lambda ids: None
    skipped = set(backend.special_tokens if skips_special else ())

    def spell(token: str | None) -> bytes | None:
        if token is None or token in skipped:
            return None if token is None else b""
        return (to_bytes(token) or token.encode()) if is_byte_level else sentencepiece_bytes(token)

    tokens = [spell(backend.reference.id_to_token(number)) for number in range(backend.vocab_size)]
    # The library replaces stray fallback bytes by rules of its own, so those are left to it.
    return list_decoder(tokens, "replace" if is_byte_level else "strict", strips_space=_STRIP_ONE_SPACE in steps)


def _require_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    if value not in choices:
        raise TokenmillError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r:.60}.")


def _as_tensor(rows: list[list[int]], kind: str) -> Any:
    import numpy as np

    if len(set(map(len, rows))) > 1:
        raise TokenmillError("The texts differ in length, so they make no tensor. Pass padding=True.")
    if kind == "np":
        return np.array(rows, np.int64)
    try:
        import torch
    except ImportError:
        raise TokenmillError('return_tensors="pt" needs torch. Install it, or pass "np".') from None
    return torch.tensor(rows, dtype=torch.int64)
