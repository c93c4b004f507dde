"""Decide whether the kernels give exactly the reference's result for a tokenizer.json.

This is an allow-list: a key or a value that is not named here sends the tokenizer to the reference.
"""

import logging
from typing import Literal

from ..errors import TokenmillError
from ..kernels.added import PLAIN_TEXT, AddedToken
from ..kernels.merge_table import MAX_IDS, MAX_MERGES
from ..kernels.ragged import Ragged
from .alphabet import FALLBACK_TOKENS, NEVER_IN_UTF8, SYMBOLS
from .files import Json
from .pieces import Pieces
from .stages import ANY, BOOL, allow, normalizer_steps, pre_tokenizer_steps
from .stages import NotNativeError as NotNativeError
from .steps import AddedTokens, GroupDigits, Normalize, Prepend, PreTokenizer, Replace, Scan, Split, Step

logger = logging.getLogger(__name__)
Engine = Literal["auto", "native", "tokenizers"]

_TOP_LEVEL = {
    "version": ("1.0",),
    "truncation": (None,),
    "padding": (None,),
    "post_processor": ANY,  # never applied: delimiters are added by the token file's writer
    "decoder": ANY,
    **dict.fromkeys(("added_tokens", "normalizer", "pre_tokenizer", "model"), ANY),  # each has its own list
}
_MODEL = {
    "type": ("BPE",),
    "dropout": (None,),
    "continuing_subword_prefix": (None, ""),
    "end_of_word_suffix": (None, ""),
    "ignore_merges": BOOL,
    **dict.fromkeys(("vocab", "merges", "unk_token", "fuse_unk", "byte_fallback"), ANY),
}
_ADDED_TOKEN = {
    "id": ANY,
    "content": ANY,
    "single_word": (False,),
    **dict.fromkeys(("lstrip", "rstrip", "normalized", "special"), BOOL),
}


def choose_engine(config: Json, engine: Engine, *, parse_special_tokens: bool = False) -> PreTokenizer | None:
    """The steps before the model, or None to run on the reference."""
    if engine not in ("auto", "native", "tokenizers"):
        raise TokenmillError(f"engine must be auto, native or tokenizers, not {engine!r}.")
    if engine == "tokenizers":
        return None
    try:
        return recognise(config, parse_special_tokens=parse_special_tokens)
    except NotNativeError as reason:
        if engine == "native":
            raise TokenmillError(f"--engine native cannot run this tokenizer: {reason}. Pass --engine auto.") from None
        return None


def log_engine(config: Json, engine: Engine, fallback: str = "tokenizers (the slower reference)") -> None:
    """Say what `choose_engine` chose, and why."""
    if engine == "tokenizers":
        logger.info("Engine: tokenizers, as asked.")
        return
    try:
        recognise(config)
    except NotNativeError as reason:
        logger.info("Engine: %s, because %s.", fallback, reason)
    else:
        logger.info("Engine: native.")


def recognise(config: Json, *, parse_special_tokens: bool = False) -> PreTokenizer:
    """`config` is a tokenizer as the reference serializes it, with every default spelled out."""
    allow("tokenizer", config, _TOP_LEVEL)
    model = config["model"]
    _require_plain_bpe(model)
    lacks_bytes = bool(missing_bytes(config))
    if lacks_bytes and model["unk_token"] is not None and model["unk_token"] not in model["vocab"]:
        raise NotNativeError("its unknown token is not in its vocabulary")
    has_fallback = model["unk_token"] is not None or model["byte_fallback"]
    keep_bytes = is_byte_level(config) and not (lacks_bytes and has_fallback)
    normalizers = normalizer_steps(flatten(config["normalizer"]))
    raw_tokens, normalized_tokens = _added_tokens(config["added_tokens"], normalizers, parse_special_tokens)
    splits = pre_tokenizer_steps(flatten(config["pre_tokenizer"]), keep_bytes=keep_bytes)
    steps = (*_step_for(raw_tokens), *normalizers, *_step_for(normalized_tokens), *splits)
    _require_known_start(steps)
    return PreTokenizer(steps, yields_bytes=keep_bytes)


def require_byte_level_bpe(config: Json) -> None:
    """Raises `NotNativeError` unless the kernels can run the model on bytes, whatever steps come before it."""
    _require_plain_bpe(config["model"])
    if not is_byte_level(config):
        raise NotNativeError("its model does not start from bytes")


def _require_plain_bpe(model: Json) -> None:
    allow("model", model, _MODEL)
    if max(model["vocab"].values(), default=0) >= MAX_IDS or len(model["merges"]) > MAX_MERGES:
        raise NotNativeError(f"it has over {MAX_IDS:,} ids or {MAX_MERGES:,} merges")
    if "" in model["vocab"] or len(set(model["vocab"].values())) < len(model["vocab"]):
        raise NotNativeError("it has an empty token, or two tokens with one id")


def _added_tokens(
    entries: list[Json], normalizers: list[Step], parse_special_tokens: bool
) -> tuple[list[AddedToken], list[AddedToken]]:
    """Those that are looked for before the normalizers run, and those looked for after."""
    raw: list[AddedToken] = []
    normalized: list[AddedToken] = []
    for entry in entries:
        allow(f"added token {entry['content']!r}", entry, _ADDED_TOKEN)
        token_id = PLAIN_TEXT if entry["special"] and not parse_special_tokens else entry["id"]
        token = AddedToken(entry["content"].encode(), token_id, strip_left=entry["lstrip"], strip_right=entry["rstrip"])
        (normalized if entry["normalized"] else raw).append(token)
    if normalized and normalizers:
        pieces = Pieces.whole(Ragged.from_bytes([token.text for token in normalized]))
        for step in normalizers:
            pieces = step.apply(pieces)
        texts = pieces.texts
        normalized = [token._replace(text=text) for token, text in zip(normalized, texts.to_bytes(), strict=True)]
    for tokens in (raw, normalized):
        _require_unambiguous(tokens)
    return raw, normalized


def _step_for(tokens: list[AddedToken]) -> list[Step]:
    return [AddedTokens(tuple(tokens))] if any(token.id != PLAIN_TEXT for token in tokens) else []


def _require_unambiguous(tokens: list[AddedToken]) -> None:
    """Where two added tokens can claim the same text, the reference's result is an accident."""
    if len({token.text for token in tokens if token.text}) < len(tokens):
        raise NotNativeError("two of its added tokens are the same once normalized, or one is empty")
    swallows_space = any(token.strip_right and token.id != PLAIN_TEXT for token in tokens)
    if swallows_space and any(token.text.decode()[0].isspace() and token.id != PLAIN_TEXT for token in tokens):
        raise NotNativeError("one added token swallows the whitespace that another starts with")


def _require_known_start(steps: tuple[Step, ...]) -> None:
    """Normalizing can make several characters of a document's first, and only the reference knows which they are."""
    is_normalized = is_cut = False
    for step in steps:
        if is_cut and isinstance(step, Prepend) and step.only_first:
            raise NotNativeError("its Metaspace marks the first piece, and the text is normalized and cut before that")
        replaces_one_char = isinstance(step, Replace) and step.pattern.text == " " and step.content
        cuts = isinstance(step, AddedTokens | Replace | Split | Scan | GroupDigits)
        if is_normalized and cuts and not replaces_one_char:
            is_cut = True
        is_normalized |= isinstance(step, Normalize)


def is_byte_level(config: Json) -> bool:
    """Whether the model sees nothing but the symbols that stand for bytes."""
    kinds = [step["type"] for step in flatten(config["pre_tokenizer"]) if step["type"] in ("ByteLevel", "Metaspace")]
    return kinds[-1:] == ["ByteLevel"]


def is_lossless(config: Json, *, parse_special_tokens: bool) -> bool:
    """Only steps that run natively are known well enough to say yes."""
    pre_tokenizer = choose_engine(config, "auto", parse_special_tokens=parse_special_tokens)
    if pre_tokenizer is None:
        return False
    return all(step.lossless for step in pre_tokenizer.steps) and not missing_bytes(config)


def missing_bytes(config: Json) -> list[int]:
    """The bytes that text can hold, but that the vocabulary has no token for."""
    model = config["model"]
    vocab = dict(model["vocab"]) if model["type"] == "Unigram" else model["vocab"]
    possible = [byte for byte in range(256) if byte not in NEVER_IN_UTF8]
    if is_byte_level(config):
        return [byte for byte in possible if SYMBOLS[byte] not in vocab]
    if model.get("byte_fallback"):
        possible = [byte for byte in possible if FALLBACK_TOKENS[byte] not in vocab]
    return [byte for byte in possible if byte >= 0x80 or chr(byte) not in vocab]


def flatten(stage: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a flat list of steps."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers"):
        if stage.keys() == {"type", key}:
            return [step for member in stage[key] for step in flatten(member)]
    return [stage]
