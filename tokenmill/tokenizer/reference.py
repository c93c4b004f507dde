"""Load and run the `tokenizers` library, which defines every result and runs whatever the kernels cannot."""

import contextlib
import itertools
from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

import msgspec
import tokenizers

from ..errors import TokenmillError
from .files import MAX_VOCAB_SIZE, BrokenTokenizerError, Json, TokenizerFiles

if TYPE_CHECKING:
    from ..kernels.ragged import Ragged

# Put before a token's text to make it one that no document holds: noncharacters, which Unicode keeps for such use.
HIDDEN = "\U0010ffff\ufdd0\U000ffffe\ufdef"


@contextlib.contextmanager
def library_errors(problem: str, remedy: str, kind: type[Exception] = TokenmillError) -> Iterator[None]:
    """Turn the library's errors into `kind`. It raises a bare Exception, or a BaseException for a panic."""
    try:
        yield
    except BaseException as error:
        if type(error) is not Exception and type(error).__name__ not in ("PanicException", "ValueError"):
            raise
        raise kind(f"{problem} ({error}). {remedy}" if remedy else problem) from None


def load_reference(files: TokenizerFiles) -> tokenizers.Tokenizer:
    """Return the library's tokenizer, without the stored settings that would cut, pad or vary a document."""
    with library_errors(f"{files.name} is not a usable tokenizer", "Train or fetch it again.", BrokenTokenizerError):
        reference = tokenizers.Tokenizer.from_buffer(files.tokenizer_json)
    reference.no_truncation()
    reference.no_padding()
    if getattr(reference.model, "dropout", None) is not None:
        reference.model.dropout = None
    return reference


def sharing_model(reference: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Return a copy that costs next to nothing, and reads special tokens."""
    copy = tokenizers.Tokenizer(reference.model)
    copy.normalizer = reference.normalizer
    copy.pre_tokenizer = reference.pre_tokenizer
    copy.decoder = reference.decoder
    copy.add_tokens([token for _, token in sorted(reference.get_added_tokens_decoder().items())])
    return copy


def describe_steps(reference: tokenizers.Tokenizer) -> Json:
    """Return what `describe` does, but with an empty model, at once. No other thread may be using `reference`."""
    model = reference.model
    reference.model = tokenizers.models.BPE()
    config = msgspec.json.decode(reference.to_str())
    reference.model = model
    return config


def describe(reference: tokenizers.Tokenizer, steps: Json, files: TokenizerFiles) -> Json:
    """Return tokenizer.json as the reference writes it, with old spellings brought up to date and every default given.

    Writing out a large BPE model and reading it back takes most of a second, so that part comes from the file.
    """
    model = reference.model
    stored = msgspec.json.decode(files.tokenizer_json)["model"]
    vocab = stored["vocab"]  # which is a list in a Unigram model
    highest_id = max(vocab.values(), default=0) if isinstance(vocab, dict) else 0
    if highest_id >= MAX_VOCAB_SIZE:  # the reference would walk through every id below it
        raise BrokenTokenizerError(
            f"{files.name} has the id {highest_id:,}, and ids must be under {MAX_VOCAB_SIZE:,}. Fetch it again."
        )
    if not isinstance(model, tokenizers.models.BPE):
        return msgspec.json.decode(reference.to_str())
    settings = {key: getattr(model, key) for key in steps["model"].keys() - {"type", "vocab", "merges"}}
    merges = stored["merges"]
    if merges and isinstance(merges[0], str):  # as older files have them
        merges = [line.split(" ") for line in merges if not line.startswith("#version")]
    return steps | {"model": steps["model"] | settings | {"vocab": vocab, "merges": merges}}


def load_model(model: Json) -> tokenizers.models.Model:
    """Return the library's object for the "model" part of a tokenizer.json."""
    return tokenizers.Tokenizer.from_buffer(msgspec.json.encode({"model": model})).model


def without_tokens(model: Json, tokens: Collection[str]) -> Json:
    """Return a model that never makes `tokens` out of text, and is otherwise the same. Returns `model` if it is one.

    Leaving special tokens unmatched is not enough: T5's model, for one, spells "</s>" with its id all the same.
    """
    unwanted = set(tokens)
    prefix = model.get("continuing_subword_prefix") or ""
    if model["type"] == "BPE" and not model["ignore_merges"]:
        made = {left + right.removeprefix(prefix) for left, right in model["merges"]}
        unwanted = {token for token in unwanted if token in made or len(token) == 1}
    if not unwanted:
        return model

    def renamed(token: str) -> str:
        return HIDDEN + token if token in unwanted else token

    if model["type"] == "Unigram":
        return model | {"vocab": [[renamed(token), score] for token, score in model["vocab"]]}
    changed = model | {"vocab": {renamed(token): token_id for token, token_id in model["vocab"].items()}}
    if model["unk_token"]:
        changed["unk_token"] = renamed(model["unk_token"])
    if model["type"] == "BPE":
        changed["merges"] = [
            [left, right]
            for left, right in model["merges"]
            if unwanted.isdisjoint((left, right, left + right.removeprefix(prefix)))
        ]
    return changed


def encode_by_reference(reference: tokenizers.Tokenizer, texts: "Ragged", name: str) -> "Ragged":
    """Encode a batch with the library. The imports wait until now, since they bring numba."""
    import numpy as np

    from ..kernels.ragged import Ragged, offsets_of

    with library_errors(f"{name} cannot encode this text", "Use a tokenizer that has a token for any text."):
        encodings = reference.encode_batch_fast(texts.to_strings(), add_special_tokens=False)
    rows = [encoding.ids for encoding in encodings]
    offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))
    return Ragged(np.fromiter(itertools.chain.from_iterable(rows), np.uint32, offsets[-1]), offsets)


def utf8_of(text: object, what: str) -> bytes:
    """Encode a user's text, or refuse it. `what` names it in the message."""
    if not isinstance(text, str):
        raise TokenmillError(f"{what} must be a str, not {type(text).__name__}. Convert it, or leave it out.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise TokenmillError(
            f"{what} has a lone surrogate, {text[error.start]!a}, at character {error.start:,}. "
            'Repair it first, as with text.encode(errors="replace").decode().'
        ) from None
