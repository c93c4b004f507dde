"""A look through the vocabulary for tokens that waste an id, or that would surprise."""

import re
from typing import Any

from ..tokenizer.alphabet import BYTE_OF
from ..tokenizer.tokenizer import Tokenizer
from .pieces import pieces_of, token_text

EXAMPLES = 12
NUMBERS = ("7", "42", "2024", "1234567", "3.14159", "1,000,000")
INDENTS = tuple(f"x:\n{indent}y" for indent in (" " * 2, " " * 4, " " * 8, " " * 16, "\t", "\t\t"))
_DIGITS = re.compile(rb"[0-9]+")


def audit(tokenizer: Tokenizer) -> dict[str, Any]:
    """A figure that does not apply to this kind of tokenizer is None."""
    ordinary = {token_id: token for token, token_id in tokenizer.vocab.items() if token_id not in tokenizer.added_ids}
    spelled = {token_id: tokenizer.token_bytes(token_id) for token_id in sorted(ordinary)}

    def listing(ids: list[int]) -> dict[str, Any]:
        shown = [
            {"id": each, "text": token_text(tokenizer, each), "bytes": len(spelled[each])} for each in ids[:EXAMPLES]
        ]
        return {"count": len(ids), "examples": shown}

    unreachable = partial = None
    if tokenizer.is_byte_level:
        learned = [token_id for token_id in spelled if ordinary[token_id] not in BYTE_OF]
        partial = listing([each for each in learned if spelled[each].decode(errors="ignore").encode() != spelled[each]])
        if tokenizer.config["model"]["type"] == "BPE":
            cut = tokenizer.reference.model.tokenize
            unreachable = listing([each for each in learned if [token.id for token in cut(ordinary[each])] != [each]])
    return {
        "unreachable": unreachable,
        "partial_characters": partial,
        "longest": listing(sorted(spelled, key=lambda each: -len(spelled[each])))["examples"],
        "most_digits": max((len(run) for text in spelled.values() for run in _DIGITS.findall(text)), default=0),
        "digits": [pieces_of(tokenizer, text) for text in NUMBERS],
        "indentation": [pieces_of(tokenizer, text) for text in INDENTS],
    }
