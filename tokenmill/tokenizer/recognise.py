"""Decide whether the kernels give exactly the reference's result for a tokenizer.json.

This is an allow-list: a key or a value that is not named here sends the tokenizer to the reference.
"""

import logging
from collections.abc import Mapping
from typing import Any, Literal

from tokenizers import normalizers

from ..errors import TokenmillError
from ..kernels.added import PLAIN_TEXT, AddedToken
from ..kernels.patterns import CL100K, CL100K_PHRASES, GPT2, GPT2_PHRASES, O200K, Splitter
from ..kernels.ranks import MAX_IDS, MAX_MERGES
from .alphabet import NEVER_IN_UTF8, SYMBOLS
from .files import Json
from .patterns import (
    DIGIT_GROUPS,
    GPT2_PATTERN,
    GPT2_PHRASE_PATTERN,
    cl100k_pattern,
    cl100k_phrase_pattern,
    o200k_pattern,
)
from .steps import AddedTokens, Normalize, PrefixSpace, PreTokenizer, Scan, Step

logger = logging.getLogger(__name__)
Engine = Literal["auto", "native", "tokenizers"]
ANY = None
BOOL = (True, False)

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
_SCANNERS = {GPT2_PATTERN: Splitter(GPT2), GPT2_PHRASE_PATTERN: Splitter(GPT2_PHRASES)} | {
    pattern(digits): Splitter(family, longest)
    for family, pattern in ((CL100K, cl100k_pattern), (O200K, o200k_pattern), (CL100K_PHRASES, cl100k_phrase_pattern))
    for digits, longest in DIGIT_GROUPS.items()
}


class NotNativeError(Exception):
    """Says which part of a tokenizer the kernels do not cover."""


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


def log_engine(config: Json, engine: Engine) -> None:
    """Say what `choose_engine` chose, and why."""
    if engine == "tokenizers":
        logger.info("Engine: tokenizers, as asked.")
        return
    try:
        recognise(config)
    except NotNativeError as reason:
        logger.info("Engine: tokenizers (the slower reference), because %s.", reason)
    else:
        logger.info("Engine: native.")


def recognise(config: Json, *, parse_special_tokens: bool = False) -> PreTokenizer:
    """`config` is a tokenizer as the reference serializes it, with every default spelled out."""
    _allow("tokenizer", config, _TOP_LEVEL)
    model = config["model"]
    _allow("model", model, _MODEL)
    splits = _pre_tokenizer(flatten(config["pre_tokenizer"]))
    if (model["unk_token"] is not None or model["byte_fallback"]) and missing_bytes(config):
        raise NotNativeError("its vocabulary lacks some bytes, and it has a fallback for them")
    if max(model["vocab"].values(), default=0) >= MAX_IDS or len(model["merges"]) > MAX_MERGES:
        raise NotNativeError(f"it has over {MAX_IDS:,} ids or {MAX_MERGES:,} merges")
    for token in config["added_tokens"]:
        _allow(f"added token {token['content']!r}", token, _ADDED_TOKEN)
    form = _normal_form(config)
    _require_unambiguous(config["added_tokens"], form)
    raw = [token for token in config["added_tokens"] if not token["normalized"]]
    normalized = [token for token in config["added_tokens"] if token["normalized"]]
    if form:
        normalize = getattr(normalizers, form)().normalize_str
        normalized = [token | {"content": normalize(token["content"])} for token in normalized]
    steps = (
        *_added_tokens(raw, parse_special_tokens),
        *([Normalize(form)] if form else []),
        *_added_tokens(normalized, parse_special_tokens),
        *splits,
    )
    return PreTokenizer(steps)


def _added_tokens(tokens: list[Json], parse_special_tokens: bool) -> list[Step]:
    ids = [PLAIN_TEXT if token["special"] and not parse_special_tokens else token["id"] for token in tokens]
    if all(token_id == PLAIN_TEXT for token_id in ids):
        return []
    matched = (
        AddedToken(token["content"].encode(), token_id, strip_left=token["lstrip"], strip_right=token["rstrip"])
        for token, token_id in zip(tokens, ids, strict=True)
    )
    return [AddedTokens(tuple(matched))]


def is_byte_level(config: Json) -> bool:
    return any(step["type"] == "ByteLevel" for step in flatten(config["pre_tokenizer"]))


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
    spelled = [byte for byte in possible if model.get("byte_fallback") and f"<0x{byte:02X}>" in vocab]
    return [byte for byte in possible if byte not in spelled and not (byte < 0x80 and chr(byte) in vocab)]


def flatten(stage: Json | None) -> list[Json]:
    """A normalizer or a pre-tokenizer as a flat list of steps."""
    if stage is None:
        return []
    for key in ("normalizers", "pretokenizers"):
        if stage.keys() == {"type", key}:
            return [step for member in stage[key] for step in flatten(member)]
    return [stage]


def _allow(part: str, found: Json, allowed: Mapping[str, tuple[Any, ...] | None]) -> None:
    for key, value in found.items():
        if key not in allowed or (allowed[key] is not None and value not in (allowed[key] or ())):
            raise NotNativeError(f"its {part} has {key} {str(value)[:60]}")


def _normal_form(config: Json) -> str | None:
    steps = flatten(config["normalizer"])
    if len(steps) > 1:
        raise NotNativeError("it has several normalizers")
    for step in steps:
        _allow("normalizer", step, {"type": ("NFC", "NFKC", "NFD", "NFKD")})
    return steps[0]["type"] if steps else None


def _require_unambiguous(added_tokens: list[Json], form: str | None) -> None:
    """Where two added tokens can claim the same text, the reference's result is an accident."""
    texts = [token["content"] for token in added_tokens if token["normalized"]]
    if form and len(set(map(getattr(normalizers, form)().normalize_str, texts))) < len(texts):
        raise NotNativeError("two of its added tokens are the same once normalized")
    if any(token["rstrip"] for token in added_tokens) and any(token["content"][:1].isspace() for token in added_tokens):
        raise NotNativeError("one added token swallows the whitespace that another starts with")


def _pre_tokenizer(steps: list[Json]) -> list[Step]:
    kinds = [step["type"] for step in steps]
    if kinds not in (["ByteLevel"], ["Digits", "ByteLevel"], ["Split", "ByteLevel"], ["Split", "Digits", "ByteLevel"]):
        raise NotNativeError(f"its pre-tokenizer is {' + '.join(kinds) or 'missing'}")
    has_split, has_digits = "Split" in kinds, "Digits" in kinds
    prefix_space = BOOL if len(steps) == 1 else (False,)
    byte_level = {"type": ANY, "trim_offsets": BOOL, "add_prefix_space": prefix_space, "use_regex": (not has_split,)}
    _allow("ByteLevel step", steps[-1], byte_level)
    if has_digits:
        _allow("Digits step", steps[-2], {"type": ANY, "individual_digits": (True,)})
    if not has_split:
        scan = Scan(Splitter(GPT2, digits_before=has_digits))
        return [PrefixSpace(), scan] if steps[-1]["add_prefix_space"] else [scan]
    # These patterns match every character, so keeping only the matches drops nothing.
    behaviours = ("Isolated", "Removed") if steps[0]["invert"] else ("Isolated",)
    _allow("Split step", steps[0], {"type": ANY, "pattern": ANY, "invert": BOOL, "behavior": behaviours})
    scanner = _SCANNERS.get(steps[0]["pattern"].get("Regex"))
    if scanner is None:
        raise NotNativeError("its split pattern is not gpt2, cl100k or o200k")
    return [Scan(scanner._replace(digits_after=has_digits))]
