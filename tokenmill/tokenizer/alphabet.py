"""The printable character that stands for each byte in a byte-level vocabulary."""

import numpy as np

from ..kernels.ragged import Array, Ragged, offsets_of

_KEPT = [*range(ord("!"), ord("~") + 1), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _KEPT]

# In order of code point, which is the order of their ids in a trained vocabulary.
BYTE_OF = {chr(byte): byte for byte in _KEPT} | {chr(0x100 + i): byte for i, byte in enumerate(_MOVED)}
SYMBOLS = sorted(BYTE_OF, key=BYTE_OF.__getitem__)  # indexed by byte
NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # how a SentencePiece vocabulary writes each byte


def to_bytes(token: str) -> bytes | None:
    """The bytes that a token spells ("Ġcat" -> b" cat"), or None if it has a character that is no byte."""
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return None


def spelled_bytes(tokens: list[str]) -> tuple[Ragged, Array]:
    """`to_bytes` for a whole vocabulary: the bytes of the tokens that spell some, and which tokens those are."""
    no_byte = 256
    byte_of_code = np.full(max(map(ord, BYTE_OF)) + 2, no_byte, np.uint16)
    byte_of_code[list(map(ord, BYTE_OF))] = list(BYTE_OF.values())
    values = byte_of_code.take(np.frombuffer("".join(tokens).encode("utf-32-le"), "<u4"), mode="clip")
    spelled = Ragged(values.astype(np.uint8), offsets_of(np.fromiter(map(len, tokens), np.int64, len(tokens))))
    is_spelled = spelled.lengths > 0
    is_spelled[spelled.offsets.searchsorted(np.flatnonzero(values == no_byte), "right") - 1] = False
    return spelled.take(is_spelled), is_spelled
