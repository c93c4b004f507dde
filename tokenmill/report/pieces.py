"""Tokens as a reader would see them."""

import codecs
from collections.abc import Sequence
from typing import TypedDict

from tokenizers import Tokenizer

from ..tokenizer.alphabet import to_bytes
from ..tokenizer.loading import LoadedTokenizer


class Piece(TypedDict):
    """One token, or the few that it takes to complete a character."""

    text: str
    ids: list[int]


class Speller:
    def __init__(self, tokenizer: LoadedTokenizer, reference: Tokenizer | None = None) -> None:
        self.reference = reference or tokenizer.reference()
        self._is_byte_level = tokenizer.is_byte_level
        self.added_ids = {token["id"] for token in tokenizer.config["added_tokens"]}

    def bytes_of(self, token_id: int) -> bytes:
        token = self.reference.id_to_token(token_id) or ""
        spelled = to_bytes(token) if self._is_byte_level and token_id not in self.added_ids else None
        return token.encode() if spelled is None else spelled

    def text_of(self, token_id: int) -> str:
        return self.bytes_of(token_id).decode(errors="backslashreplace")

    def cut(self, text: str) -> list[Piece]:
        return self.pieces(self.reference.encode(text, add_special_tokens=False).ids)

    def pieces(self, ids: Sequence[int]) -> list[Piece]:
        decoder, pieces = codecs.getincrementaldecoder("utf-8")("backslashreplace"), list[Piece]()
        for number, token_id in enumerate(ids, 1):
            if not decoder.getstate()[0]:
                pieces.append({"text": "", "ids": []})
            pieces[-1]["text"] += decoder.decode(self.bytes_of(token_id), final=number == len(ids))
            pieces[-1]["ids"].append(token_id)
        return pieces
