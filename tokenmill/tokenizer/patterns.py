"""These split patterns have a native scanner.

They have no possessive quantifiers, because the reference reads `{1,3}+` as a repeat.
"""

from ..kernels.split import CL100K, CL100K_PHRASES, GPT2, GPT2_PHRASES, O200K, Splitter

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


def _scanners() -> dict[str, Splitter]:
    scanners = {GPT2_PATTERN: Splitter(GPT2), GPT2_PHRASE_PATTERN: Splitter(GPT2_PHRASES)}
    for digits, longest in DIGIT_GROUPS.items():
        scanners[cl100k_pattern(digits)] = Splitter(CL100K, longest)
        scanners[cl100k_phrase_pattern(digits)] = Splitter(CL100K_PHRASES, longest)
        scanners[o200k_pattern(digits)] = Splitter(O200K, longest)
        scanners[o200k_pattern(digits, contractions=False)] = Splitter(O200K, longest, contractions=False)
    return scanners


SCANNERS = _scanners()
