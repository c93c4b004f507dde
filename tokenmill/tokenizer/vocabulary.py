"""Describe a tokenizer before it is trained."""

from ..storage.spec import Spec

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
