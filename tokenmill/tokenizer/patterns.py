"""The split patterns that have a native scanner.

They have no possessive quantifiers, because the reference reads `{1,3}+` as a repeat.
"""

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


def o200k_pattern(digits: str = r"\p{N}{1,3}") -> str:
    words = f"{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    return rf"{words}|{digits}|{_SYMBOLS}[\r\n/]*|{_SPACES}"


# For superwords: pieces that run to the end of the line, and break at digits.
GPT2_PHRASE_PATTERN = r" ?\p{N}+|[\r\n]*[^\p{N}\r\n]+(?:(?<! )|(?!\p{N}))|[\r\n]+"


def cl100k_phrase_pattern(digits: str = r"\p{N}{1,3}") -> str:
    return rf"{digits}|[^\p{{N}}\r\n]+[\r\n]*|[\r\n]+"
