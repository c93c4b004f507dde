"""A new vocabulary in another tokenizer's pipeline, as from transformers' `train_new_from_iterator`."""

from pathlib import Path

import msgspec

from ..errors import TokenmillError
from ..tokenizer.alphabet import BYTE_OF
from ..tokenizer.files import Json
from ..tokenizer.vocabulary import Vocabulary
from .base import Base, Change


class Retraining(Base):
    """Ids go to the special tokens, the 256 bytes, the merges and the other added tokens, in that order."""

    flag = "--pipeline_from"
    verb = "trained anew"

    @property
    def pipeline(self) -> Json:
        """As in transformers, an added token's text in the corpus is ordinary text."""
        config = super().pipeline
        return config | {"added_tokens": [], "model": config["model"] | {"vocab": {}, "merges": []}}

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        given = {*self.added_tokens, *BYTE_OF}
        if ordinary := sorted(self._named_tokens() - given):
            raise TokenmillError(
                f"{ordinary[0]!r} has a role or a fixed place in {self.name}, but is no added token, so a new "
                "vocabulary may lack it. Make it an added token there, or choose another."
            )
        if vocabulary.vocab_size < len(given):
            raise TokenmillError(
                f"A vocabulary of {vocabulary.vocab_size:,} is too small for the added tokens of {self.name} and the "
                f"256 bytes. Pass at least {len(given):,} in --vocab_size and --sweep_vocab_sizes."
            )
        special_tokens = [token for token in self.tokenizer.special_tokens if token not in BYTE_OF]
        return msgspec.structs.replace(vocabulary, special_tokens=special_tokens)

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        """The last merges make way for the added tokens that are not special."""
        special = set(vocabulary.special_tokens)
        tokens = {*self.added_tokens, *BYTE_OF}
        merges = []
        for left, right in change.merges:
            if left + right in special:
                raise TokenmillError(
                    f"The special token {left + right!r} of {self.name} collides with a token learned from the corpus, "
                    "and would share its id. Take its text out of the corpus, or rename it."
                )
            tokens.add(left + right)
            if len(tokens) > vocabulary.vocab_size:
                break
            merges.append((left, right))
        learned = [left + right for left, right in merges]
        in_order = dict.fromkeys([*vocabulary.special_tokens, *BYTE_OF, *learned, *self.added_tokens])
        vocab = {token: token_id for token_id, token in enumerate(in_order)}
        return self._save_model(self.model | {"vocab": vocab, "merges": merges}, vocabulary, folder)
