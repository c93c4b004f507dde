"""Find a text in token files, by spelling their ids out as bytes."""

import os
import re
from collections.abc import Iterator

import numpy as np

from ..formats.bin import DamagedFileError
from ..formats.documents import read_documents
from ..formats.reading import TokenFolder
from ..kernels.decode import Spellings
from ..tokenizer.backend import Backend


def find_text(text: str, stored: TokenFolder, split: str, tokenizer: Backend) -> Iterator[tuple[int, int]]:
    """Yield the number of each document that holds the text, and the token in it at which the text first starts."""
    tokens = [_spelling(tokenizer, token_id) for token_id in range(tokenizer.vocab_size)]
    spellings = Spellings(tokens)
    lengths = np.array(list(map(len, tokens)))
    normalizer = tokenizer.reference.normalizer if tokenizer.is_byte_level else None
    wanted = os.fsencode(text).decode(errors="replace")
    needle = (normalizer.normalize_str(wanted) if normalizer else wanted).encode()
    first = 0
    for shard in stored.shards(split):
        for documents in read_documents(stored.kind, shard, range(shard.num_documents)):
            if not 0 <= documents.values.min(initial=0) <= documents.values.max(initial=0) < len(tokens):
                raise DamagedFileError(shard.folder, shard.name, "has an id outside the vocabulary")
            spelled = spellings.decode(documents)
            haystack = spelled.values.tobytes()
            ends = spelled.offsets[1:]
            at = 0
            while (at := haystack.find(needle, at)) >= 0:
                row = int(ends.searchsorted(at, "right"))
                if at + len(needle) <= ends[row]:
                    yield (
                        first + row,
                        int(lengths[documents[row]].cumsum().searchsorted(at - spelled.offsets[row], "right")),
                    )
                at = int(ends[row])
            first += len(documents)


def _spelling(tokenizer: Backend, token_id: int) -> bytes:
    token = tokenizer.token_bytes(token_id)
    if tokenizer.is_byte_level:
        return token
    byte = re.fullmatch(rb"<0x([0-9A-F]{2})>", token)  # as SentencePiece writes a byte, and then a space
    return bytes([int(byte[1], 16)]) if byte else token.replace("▁".encode(), b" ")
