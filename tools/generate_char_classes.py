"""Write tokenmill/kernels/char_classes.json from the installed `tokenizers`.

Python's `unicodedata`, the reference's regex engine and Rust's standard library each follow their own
Unicode version, so only the reference can say what it calls a letter. Run this after raising the
`tokenizers` pin; tests/test_every_scalar.py fails while the table is out of date.
"""

import json
from pathlib import Path

import numpy as np
from tokenizers import Regex, pre_tokenizers

TARGET = Path(__file__).parent.parent / "tokenmill" / "kernels" / "char_classes.json"
SCALARS = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF)
REGEX_CLASSES = {
    "letter": r"\p{L}",
    "number": r"\p{N}",
    "space": r"\s",
    "newline": r"[\r\n]",
    "symbol": r"[^\s\p{L}\p{N}]",
    "upper": r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    "lower": r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
}


def matched_by(pattern: str) -> str:
    keep_matches = pre_tokenizers.Split(Regex(pattern), "removed", invert=True)
    return "".join(piece for piece, _ in keep_matches.pre_tokenize_str(SCALARS))


def isolated_by_digits() -> str:
    # With every character doubled, only a digit can end up alone.
    doubled = "".join(char * 2 for char in SCALARS)
    pieces = pre_tokenizers.Digits(individual_digits=True).pre_tokenize_str(doubled)
    return "".join(piece for piece, _ in pieces if len(piece) == 1)


def edges(members: str) -> list[int]:
    """The code points at which membership flips: "abcx" -> [97, 100, 120, 121]."""
    inside = np.zeros(0x110000, dtype=np.int8)
    inside[[ord(char) for char in members]] = 1
    return np.flatnonzero(np.diff(inside, prepend=0, append=0)).tolist()


def main() -> None:
    classes = {name: matched_by(pattern) for name, pattern in REGEX_CLASSES.items()}
    classes["digit"] = isolated_by_digits()
    lines = [f'"{name}": {json.dumps(edges(members))}' for name, members in classes.items()]
    TARGET.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="ascii")


if __name__ == "__main__":
    main()
