"""Describe a byte-level vocabulary: the printable character that stands for each byte, and what training is to fill."""

from ..storage.fingerprints import Spec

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


MAX_VOCAB_SIZE = 1 << 24
# For each role, the special tokens that take it when nothing else says, the first choice first.
USUAL_NAMES = {
    "eos_token": ("<|endoftext|>", "<|eos|>", "</s>", "<eos>"),
    "bos_token": ("<|startoftext|>", "<|bos|>", "<s>", "<bos>"),
    "pad_token": ("<pad>", "<|pad|>"),
    "unk_token": ("<unk>", "<|unk|>"),
    "mask_token": ("<mask>", "<|mask|>"),
}


class Vocabulary(Spec, frozen=True, kw_only=True):
    """This holds everything about a tokenizer that does not come from the corpus."""

    vocab_size: int
    min_frequency: int
    special_tokens: list[str]  # reserved ones included
    roles: dict[str, str]
    pre_tokenizer: str | None  # None beside a split_pattern
    split_pattern: str | None
    individual_digits: bool
    normalizer: str | None
    add_prefix_space: bool
    max_token_length: int | None
    model_max_length: int | None
    superword_fraction: float | None
    digits_from_right: bool = False
    multiline_superwords: bool = False

    @property
    def word_vocab_size(self) -> int:
        """Return the ids before the first superword."""
        return self.vocab_size - round((self.superword_fraction or 0) * self.vocab_size)
