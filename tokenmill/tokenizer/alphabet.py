"""A byte-level vocabulary writes each byte as a printable character, and this module maps between the two."""

_KEPT = [*range(ord("!"), ord("~") + 1), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_MOVED = [byte for byte in range(256) if byte not in _KEPT]

# In order of code point, which is the order of their ids in a trained vocabulary.
BYTE_OF = {chr(byte): byte for byte in _KEPT} | {chr(0x100 + i): byte for i, byte in enumerate(_MOVED)}
SYMBOLS = sorted(BYTE_OF, key=BYTE_OF.__getitem__)  # indexed by byte
NEVER_IN_UTF8 = frozenset([0xC0, 0xC1, *range(0xF5, 0x100)])
FALLBACK_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]  # how a SentencePiece vocabulary writes each byte
SPACE_MARK = "\u2581"  # and each space


def to_bytes(token: str) -> bytes | None:
    """Return the bytes that a token spells ("Ġcat" -> b" cat"), or None if it has a character that is no byte."""
    try:
        return bytes(map(BYTE_OF.__getitem__, token))
    except KeyError:
        return None
