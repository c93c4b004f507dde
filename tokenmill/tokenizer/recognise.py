"""Decide whether the kernels give exactly the reference's result for a tokenizer.json.

This is an allow-list: a key or a value that is not named here sends the tokenizer to the reference.
"""

from collections.abc import Mapping
from typing import Any, get_args

from ..errors import TokenmillError
from ..kernels.added import PLAIN_TEXT, AddedToken
from ..kernels.bpe import MAX_IDS, MAX_MERGES
from ..kernels.ragged import Ragged
from ..kernels.split import GPT2, Splitter
from .files import (
    SPACE_MARK,
    Engine,
    Json,
    NotNativeError,
    flatten,
    is_byte_level,
    missing_bytes,
)
from .patterns import DIGITS_FROM_RIGHT_SPELLINGS, GPT2_PATTERN
from .regex_automaton import Pattern, automaton_of
from .regex_syntax import can_be_empty
from .steps import (
    SCANNERS,
    AddedTokens,
    Behavior,
    GroupDigits,
    Normalize,
    Pieces,
    Prepend,
    PreTokenizer,
    Replace,
    Scan,
    SpellBytes,
    Split,
    Step,
)

ANY = None
BOOL = (True, False)
Allowed = Mapping[str, tuple[Any, ...] | None]  # the values that each key may have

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
_BEHAVIORS = get_args(Behavior)
_NORMALIZERS: dict[str, Allowed] = {
    **{form: {} for form in ("NFC", "NFKC", "NFD", "NFKD")},
    "Prepend": {"prepend": ANY},
    "Replace": {"pattern": ANY, "content": ANY},
}
_PRE_TOKENIZERS: dict[str, Allowed] = {
    "Split": {"pattern": ANY, "behavior": _BEHAVIORS, "invert": BOOL},
    "Digits": {"individual_digits": BOOL},
    "Punctuation": {"behavior": _BEHAVIORS},
    "Metaspace": {"replacement": ANY, "prepend_scheme": ("always", "first", "never"), "split": BOOL},
    "ByteLevel": {"add_prefix_space": BOOL, "trim_offsets": BOOL, "use_regex": BOOL},
}
_EACH_DIGIT = Split(Pattern("digit"))
_DIGITS_FROM_RIGHT = [Split(Pattern("regex", text)) for text in DIGITS_FROM_RIGHT_SPELLINGS]


def choose_engine(
    config: Json,
    engine: Engine,
    parse_special_tokens: bool = False,
    fallback: str = "tokenizers (the slower reference)",
) -> tuple[PreTokenizer | None, str]:
    """Return the steps before the model, or None to run on the reference; and a line for the log that says why."""
    if engine == "tokenizers":
        return None, "Engine: tokenizers, as asked."
    try:
        return recognise(config, parse_special_tokens=parse_special_tokens), "Engine: native."
    except NotNativeError as reason:
        if engine == "native":
            raise TokenmillError(f"--engine native cannot run this tokenizer: {reason}. Pass --engine auto.") from None
        return None, f"Engine: {fallback}, because {reason}."


def recognise(config: Json, *, parse_special_tokens: bool = False) -> PreTokenizer:
    """Return the steps before the model, or raise `NotNativeError`. `config` has every default spelled out."""
    _allow("tokenizer", config, _TOP_LEVEL)
    model = config["model"]
    _require_plain_bpe(model)
    lacks_bytes = bool(missing_bytes(config))
    if lacks_bytes and model["unk_token"] is not None and model["unk_token"] not in model["vocab"]:
        raise NotNativeError("its unknown token is not in its vocabulary")
    has_fallback = model["unk_token"] is not None or model["byte_fallback"]
    keep_bytes = is_byte_level(config) and not (lacks_bytes and has_fallback)
    normalizers = _normalizer_steps(flatten(config["normalizer"]))
    raw_tokens, normalized_tokens = _added_tokens(config["added_tokens"], normalizers, parse_special_tokens)
    splits = _pre_tokenizer_steps(flatten(config["pre_tokenizer"]), keep_bytes=keep_bytes)
    steps = (*_step_for(raw_tokens), *normalizers, *_step_for(normalized_tokens), *splits)
    _require_known_start(steps)
    return PreTokenizer(steps, yields_bytes=keep_bytes)


def require_adaptable(config: Json) -> None:
    """Raise `NotNativeError` unless the model is BPE that the kernels can run, over bytes or with byte fallback."""
    model = config["model"]
    _require_plain_bpe(model)
    marks_spaces = SPACE_MARK in model["vocab"] and model["byte_fallback"] and not model["ignore_merges"]
    if not is_byte_level(config) and (not marks_spaces or missing_bytes(config)):
        raise NotNativeError("its model neither starts from bytes, nor falls back on them as SentencePiece's does")


def _allow(part: str, found: Json, allowed: Allowed) -> None:
    for key, value in found.items():
        if key not in allowed or (allowed[key] is not None and value not in (allowed[key] or ())):
            raise NotNativeError(f"its {part} has {key} {str(value)[:60]}")


def _normalizer_steps(entries: list[Json]) -> list[Step]:
    steps: list[Step] = []
    for entry in entries:
        _allow_entry("normalizer", entry, _NORMALIZERS)
        if entry["type"] == "Prepend":
            if not entry["prepend"]:
                raise NotNativeError("it prepends an empty text")
            steps.append(Prepend(entry["prepend"]))
        elif entry["type"] == "Replace":
            pattern = _runnable(_pattern(entry, on_symbols=False))
            if can_be_empty(pattern.tree()):
                raise NotNativeError("it replaces a pattern that can match no text")
            steps.append(Replace(pattern, entry["content"]))
        else:
            steps.append(Normalize(entry["type"]))
    return steps


def _pre_tokenizer_steps(entries: list[Json], *, keep_bytes: bool) -> list[Step]:
    """Turn pre-tokenizers into steps. With `keep_bytes`, the last ByteLevel leaves the bytes as they are."""
    for entry in entries:
        _allow_entry("pre-tokenizer", entry, _PRE_TOKENIZERS)
    byte_levels_left = sum(entry["type"] == "ByteLevel" for entry in entries)
    steps: list[Step] = []
    for entry in entries:
        on_symbols = keep_bytes and not byte_levels_left
        match entry["type"]:
            case "Split":
                steps.append(Split(_pattern(entry, on_symbols), entry["behavior"], entry["invert"]))
            case "Digits":
                behavior: Any = "Isolated" if entry["individual_digits"] else "Contiguous"
                steps.append(Split(Pattern("digit", on_symbols=on_symbols), behavior))
            case "Punctuation":
                steps.append(Split(Pattern("punctuation", on_symbols=on_symbols), entry["behavior"]))
            case "Metaspace":
                steps += _metaspace_steps(entry)
            case "ByteLevel":
                byte_levels_left -= 1
                if entry["add_prefix_space"]:
                    steps.append(Prepend(" ", unless_present=True))
                if entry["use_regex"]:
                    steps.append(Split(Pattern("regex", GPT2_PATTERN)))
                if byte_levels_left or not keep_bytes:
                    steps.append(SpellBytes())
    steps = _with_scanners(steps)
    for step in steps:
        if isinstance(step, Split):
            _runnable(step.pattern)
    return steps


def _allow_entry(stage: str, entry: Json, kinds: Mapping[str, Allowed]) -> None:
    _allow(stage, entry, {"type": tuple(kinds), **kinds.get(entry["type"], {})})


def _pattern(entry: Json, on_symbols: bool) -> Pattern:
    if "Regex" in entry["pattern"]:
        return Pattern("regex", entry["pattern"]["Regex"], on_symbols)
    return Pattern("string", entry["pattern"]["String"], on_symbols)


def _runnable(pattern: Pattern) -> Pattern:
    try:
        automaton_of(pattern)
    except NotNativeError as reason:
        raise NotNativeError(f"its pattern {reason}") from None
    return pattern


def _metaspace_steps(entry: Json) -> list[Step]:
    mark = entry["replacement"]
    steps: list[Step] = [Replace(Pattern("string", " "), mark)]
    if entry["prepend_scheme"] != "never":
        steps.append(Prepend(mark, unless_present=True, only_first=entry["prepend_scheme"] == "first"))
    if entry["split"]:
        steps.append(Split(Pattern("string", mark), "MergedWithNext"))
    return steps


def _with_scanners(steps: list[Step]) -> list[Step]:
    """Hand each common pattern to its scanner, which can also isolate digits in the same pass."""
    done: list[Step] = []
    for step in steps:
        last = done[-1] if done else None
        splitter = _scanner(step)
        if splitter == Splitter(GPT2) and last == _EACH_DIGIT:
            done[-1] = Scan(Splitter(GPT2, digits_before=True))
        elif step == _EACH_DIGIT and isinstance(last, Scan):
            done[-1] = Scan(last.splitter._replace(digits_after=True))
        elif step in _DIGITS_FROM_RIGHT:
            done.append(GroupDigits())
        else:
            done.append(Scan(splitter) if splitter else step)
    return done


def _scanner(step: Step) -> Splitter | None:
    if not isinstance(step, Split) or step.pattern.kind != "regex" or step.pattern.on_symbols:
        return None
    # These patterns match every character, so keeping only the matches drops nothing.
    isolates = step.behavior == "Isolated" or (step.behavior == "Removed" and step.invert)
    return SCANNERS.get(step.pattern.text) if isolates else None


def _require_plain_bpe(model: Json) -> None:
    _allow("model", model, _MODEL)
    if max(model["vocab"].values(), default=0) >= MAX_IDS or len(model["merges"]) > MAX_MERGES:
        raise NotNativeError(f"it has over {MAX_IDS:,} ids or {MAX_MERGES:,} merges")
    if "" in model["vocab"] or len(set(model["vocab"].values())) < len(model["vocab"]):
        raise NotNativeError("it has an empty token, or two tokens with one id")


def _added_tokens(
    entries: list[Json], normalizers: list[Step], parse_special_tokens: bool
) -> tuple[list[AddedToken], list[AddedToken]]:
    """Return the added tokens that are looked for before the normalizers run, and those looked for after."""
    raw: list[AddedToken] = []
    normalized: list[AddedToken] = []
    for entry in entries:
        _allow(f"added token {entry['content']!r}", entry, _ADDED_TOKEN)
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
    """Refuse added tokens that can claim the same text, where the reference's result is an accident."""
    if len({token.text for token in tokens if token.text}) < len(tokens):
        raise NotNativeError("two of its added tokens are the same once normalized, or one is empty")
    swallows_space = any(token.strip_right and token.id != PLAIN_TEXT for token in tokens)
    if swallows_space and any(token.text.decode()[0].isspace() and token.id != PLAIN_TEXT for token in tokens):
        raise NotNativeError("one added token swallows the whitespace that another starts with")


def _require_known_start(steps: tuple[Step, ...]) -> None:
    """Refuse steps after which only the reference knows what stems from a document's first character."""
    is_normalized = is_cut = False
    for step in steps:
        if is_cut and isinstance(step, Prepend) and step.only_first:
            raise NotNativeError("its Metaspace marks the first piece, and the text is normalized and cut before that")
        replaces_one_char = isinstance(step, Replace) and step.pattern.text == " " and step.content
        cuts = isinstance(step, AddedTokens | Replace | Split | Scan | GroupDigits)
        if is_normalized and cuts and not replaces_one_char:
            is_cut = True
        is_normalized |= isinstance(step, Normalize)
