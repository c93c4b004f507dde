"""Define the named split patterns, and tell where tiktoken's regex dialect differs from the reference's.

The patterns have no possessive quantifiers, because the reference reads `{1,3}+` as a repeat.
"""

import re

GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SYMBOLS = r" ?[^\s\p{L}\p{N}]+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"

DIGIT_GROUPS = {r"\p{N}": 1, r"\p{N}{1}": 1, r"\p{N}{1,1}": 1, r"\p{N}{1,2}": 2, r"\p{N}{1,3}": 3}


def cl100k_pattern(digits: str = r"\p{N}{1,3}") -> str:
    return rf"{_CONTRACTION}|{_PREFIX}\p{{L}}+|{digits}|{_SYMBOLS}[\r\n]*|{_SPACES}"


def o200k_pattern(digits: str = r"\p{N}{1,3}", *, contractions: bool = True) -> str:
    ending = f"{_CONTRACTION}?" if contractions else ""
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{ending}|{_PREFIX}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


# Digits in threes from the right. Only a run's first digit looks ahead, so the reference takes linear time too.
DIGITS_FROM_RIGHT = r"(?<!\p{N})\p{N}{1,2}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{3}"
DIGITS_FROM_RIGHT_SPELLINGS = (DIGITS_FROM_RIGHT, r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))")

# For superwords: pieces that run to the end of the line, and break at digits.
GPT2_PHRASE_PATTERN = r" ?\p{N}+|[\r\n]*[^\p{N}\r\n]+(?:(?<! )|(?!\p{N}))|[\r\n]+"


def cl100k_phrase_pattern(digits: str = r"\p{N}{1,3}") -> str:
    return rf"{digits}|[^\p{{N}}\r\n]+[\r\n]*|[\r\n]+"


# For superwords that span lines too. These run as automata.
GPT2_MULTILINE_PATTERN = r" ?\p{N}+|\P{N}+(?:(?<! )|(?!\p{N}))"
CL100K_MULTILINE_PATTERN = r"\p{N}{1,3}|\P{N}+"
# Where a SentencePiece-style tokenizer, which cuts nothing itself, may learn tokens: within a word and one symbol
# before it, or a run of symbols or of spaces; never across digits or lines.
_SYMBOL = r"[^▁\s\p{L}\p{M}\p{N}]"
SENTENCEPIECE_WORDS = rf"▁?{_SYMBOL}?[\p{{L}}\p{{M}}]+|\p{{N}}|▁?{_SYMBOL}+|▁+(?![^▁])|[▁\s]"

# A pattern's escapes and classes, which hold no quantifiers; and its counted repeats, with the mark that follows.
_PATTERN_PARTS = re.compile(r"\\[pPx]\{.*?\}|\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|(\{(?:\d+,?\d*|,\d+)\})([+?])", re.DOTALL)


def dialect_warnings(pattern: str) -> list[str]:
    """Describe what tiktoken, from which patterns are often pasted, reads differently in this one."""
    differences = []  # what the pattern has, what it means to tokenizers, and how to write tiktoken's meaning
    for count, mark in _PATTERN_PARTS.findall(pattern):
        if mark == "+":
            differences.append((f"{count}+", "any number of such repeats", count))
        elif mark == "?" and "," not in count:
            differences.append((f"{count}?", "optional", count))
    outside_classes = _PATTERN_PARTS.sub("", pattern)
    if "^" in outside_classes:
        differences.append(("^", "the start of any line", r"\A"))
    if "$" in outside_classes:
        differences.append(("$", "the end of any line", r"\z"))
    return [
        f"{found}, which tokenizers reads as {meaning}, and tiktoken does not. For tiktoken's pieces, write {other}."
        for found, meaning, other in dict.fromkeys(differences)
    ]


def to_oniguruma(pattern: str) -> str:
    """Rewrite a pattern of tiktoken's dialect for the reference, or raise ValueError where that is not simple."""

    def rewrite(part: re.Match[str]) -> str:
        count, mark = part[1], part[2]
        ends_pattern = pattern[part.end() : part.end() + 1] in ("", "|") and not _is_in_group(pattern[: part.end()])
        if (mark == "+" and not ends_pattern) or part[0] in (r"\h", r"\b", r"\B", "(?m", "(?s") or "[:" in part[0][1:]:
            raise ValueError(f"{part[0]} in the regex {pattern}")
        is_plain_count = mark == "+" or (mark == "?" and "," not in count)
        return count if is_plain_count else {"^": r"\A", "$": r"\z"}.get(part[0], part[0])

    rewritten = re.sub(rf"{_PATTERN_PARTS.pattern}|[$^]|\(\?[ms]", rewrite, pattern, flags=re.DOTALL)
    word = r"\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\x{200c}\x{200d}"  # the reference's own has ½, and no joiners
    return re.sub(r"\\.", lambda escape: {r"\w": f"[{word}]", r"\W": f"[^{word}]"}.get(escape[0], escape[0]), rewritten)


def _is_in_group(start: str) -> bool:
    syntax = _PATTERN_PARTS.sub("", start)
    return syntax.count("(") > syntax.count(")")
