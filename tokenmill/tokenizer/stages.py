"""The normalizers and pre-tokenizers of a tokenizer.json, as steps. What is not named here is not native."""

from collections.abc import Mapping
from typing import Any

from ..kernels.patterns import GPT2, Splitter
from .files import Json
from .patterns import DIGITS_FROM_RIGHT_SPELLINGS, GPT2_PATTERN, SCANNERS
from .regex import Pattern, UnsupportedRegexError, automaton_of
from .regex.syntax import can_be_empty
from .steps import GroupDigits, Normalize, Prepend, Replace, Scan, SpellBytes, Split, Step

ANY = None
BOOL = (True, False)
Allowed = Mapping[str, tuple[Any, ...] | None]  # the values that each key may have

_BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")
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


class NotNativeError(Exception):
    """Says which part of a tokenizer the kernels do not cover."""


def allow(part: str, found: Json, allowed: Allowed) -> None:
    for key, value in found.items():
        if key not in allowed or (allowed[key] is not None and value not in (allowed[key] or ())):
            raise NotNativeError(f"its {part} has {key} {str(value)[:60]}")


def normalizer_steps(entries: list[Json]) -> list[Step]:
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


def pre_tokenizer_steps(entries: list[Json], *, keep_bytes: bool) -> list[Step]:
    """With `keep_bytes`, the last ByteLevel leaves the bytes as they are, and later splits read them as symbols."""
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
    allow(stage, entry, {"type": tuple(kinds), **kinds.get(entry["type"], {})})


def _pattern(entry: Json, on_symbols: bool) -> Pattern:
    if "Regex" in entry["pattern"]:
        return Pattern("regex", entry["pattern"]["Regex"], on_symbols)
    return Pattern("string", entry["pattern"]["String"], on_symbols)


def _runnable(pattern: Pattern) -> Pattern:
    try:
        automaton_of(pattern)
    except UnsupportedRegexError as reason:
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
