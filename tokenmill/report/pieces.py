"""Group tokens into pieces of text that a reader can see."""

import codecs
import itertools
from typing import Any

from ..tokenizer.tokenizer import Tokenizer

Piece = dict[str, Any]  # the "text" and "ids" of one token, or of the few that it takes to complete a character


def token_text(tokenizer: Tokenizer, token_id: int) -> str:
    return tokenizer.token_bytes(token_id).decode(errors="backslashreplace")


def pieces_of(tokenizer: Tokenizer, text: str) -> list[Piece]:
    """Encode a text: "a 語" -> [{"text": "a", "ids": [64]}, {"text": " 語", "ids": [5525, 103, 252]}]"""
    return pieces_of_ids(tokenizer, tokenizer.encode(text))


def marked_pieces(tokenizer: Tokenizer, ids: list[int], mask: list[bool]) -> list[dict[str, Any]]:
    """Return the pieces of some ids, each of which also says whether its last token is `learned`."""
    pieces = pieces_of_ids(tokenizer, ids)
    ends = itertools.accumulate(len(piece["ids"]) for piece in pieces)
    return [{**piece, "learned": bool(mask[end - 1])} for piece, end in zip(pieces, ends, strict=True)]


def pieces_of_ids(tokenizer: Tokenizer, ids: list[int]) -> list[Piece]:
    decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
    pieces: list[Piece] = []
    for number, token_id in enumerate(ids, 1):
        pending_bytes, _ = decoder.getstate()
        if not pending_bytes:
            pieces.append({"text": "", "ids": []})
        pieces[-1]["text"] += decoder.decode(tokenizer.token_bytes(token_id), final=number == len(ids))
        pieces[-1]["ids"].append(token_id)
    return pieces
