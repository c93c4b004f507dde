"""Three ways to adapt a model's tokenizer to a corpus, each of which lets the model keep most of its embeddings."""

import logging
from functools import cached_property
from pathlib import Path

import msgspec

from ..errors import TokenmillError
from ..storage.locations import Location
from ..storage.store import Store
from ..tokenizer.building import Merges
from ..tokenizer.files import Json
from ..tokenizer.names import BASE_FILE, NEW_TOKENS_FILE, OLD_IDS_FILE, TOKENIZER_FILE
from ..tokenizer.recognise import missing_bytes
from ..tokenizer.vocabulary import Vocabulary
from .base import Base, Change
from .cutting import CutWords
from .merging import continue_merges
from .mixing import Mixture
from .pruning import Pruner, without

logger = logging.getLogger(__name__)


class Adaptation(Base):
    def __init__(self, name: str, roles: dict[str, str], output_dir: Location, *, cache_dir: str | None) -> None:
        super().__init__(name, roles, output_dir, cache_dir=cache_dir)
        if missing := missing_bytes(self.tokenizer.config):
            logger.info(
                "%s has no token for %d byte(s) that text can hold, such as 0x%02X. The new tokenizer will drop them "
                "as it does.",
                name,
                len(missing),
                missing[0],
            )

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        """The change for each vocabulary size. The largest comes first in `vocabularies`."""
        raise NotImplementedError

    @cached_property
    def _pruner(self) -> Pruner:
        return Pruner(self.model, self._named_tokens())

    def _save_with_merges(
        self, model: Json, merges: Merges, new_ids: dict[str, int], vocabulary: Vocabulary, folder: Path
    ) -> int:
        """Also write new_tokens.json, which spells each new token in the base's ids."""
        base = self.tokenizer
        spellings = {
            new_id: [old.id for old in base.reference.model.tokenize(token)] for token, new_id in new_ids.items()
        }
        new_tokens = {"format_version": 1, "base_vocab_size": base.vocab_size, "new_tokens": spellings}
        Store(folder).write_json(NEW_TOKENS_FILE, new_tokens)
        grown = model | {"vocab": model["vocab"] | new_ids, "merges": model["merges"] + merges}
        return self._save_model(grown, vocabulary, folder)

    def _save_base(self, folder: Path) -> None:
        """For validation, which shows what each source has gained or lost."""
        (folder / BASE_FILE).parent.mkdir()
        (folder / BASE_FILE).write_bytes(self.tokenizer.files.contents[TOKENIZER_FILE])


class Extension(Adaptation):
    """New tokens get new ids, after the base's."""

    flag = "--extend_tokenizer"
    verb = "extended"

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        if vocabulary.vocab_size <= self.tokenizer.vocab_size:
            raise TokenmillError(
                f"A vocabulary of {vocabulary.vocab_size:,} adds nothing to the {self.tokenizer.vocab_size:,} ids of "
                f"{self.name}. --vocab_size and --sweep_vocab_sizes count the old ids too, so raise them."
            )
        return vocabulary

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        wanted = {each.vocab_size: each.vocab_size - self.tokenizer.vocab_size for each in vocabularies}
        merges = continue_merges(
            CutWords(words.counted, self.model).cut,
            words.min_count,
            self.model,
            added_tokens=self.added_tokens,
            how_many=max(wanted.values()),
            vocabulary=vocabularies[0],
            show_progress=show_progress,
        )
        return {size: Change(merges[:count]) for size, count in wanted.items()}

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        new_ids = {
            left + right: new_id for new_id, (left, right) in enumerate(change.merges, self.tokenizer.vocab_size)
        }
        return self._save_with_merges(self.model, change.merges, new_ids, vocabulary, folder)


class Pruning(Adaptation):
    """The least useful tokens go, and the others close ranks in their old order."""

    flag = "--prune_tokenizer"
    verb = "pruned"

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        size = vocabulary.vocab_size
        if size >= len(self.tokenizer.vocab):
            raise TokenmillError(
                f"--vocab_size {size:,} removes none of the {len(self.tokenizer.vocab):,} tokens of {self.name}. "
                "Pass the smaller size that you want, or add tokens with --extend_tokenizer."
            )
        fixed = len(self._pruner.fixed)
        if size < fixed:
            raise TokenmillError(
                f"A vocabulary of {size:,} is too small for the bytes and added tokens of {self.name}, which must "
                f"stay. Pass at least {fixed:,} in --vocab_size and --sweep_vocab_sizes."
            )
        return vocabulary

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        surplus = {each.vocab_size: len(self.tokenizer.vocab) - each.vocab_size for each in vocabularies}
        removed = self._pruner.least_useful(CutWords(words.counted, self.model).uses(), max(surplus.values()))
        return {size: Change([], removed[:count]) for size, count in surplus.items()}

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        pruned = without(self.model, change.removed)
        kept = sorted(pruned["vocab"], key=pruned["vocab"].get)
        old_ids = [pruned["vocab"][token] for token in kept]
        mapping = {"format_version": 1, "base_vocab_size": self.tokenizer.vocab_size, "old_ids": old_ids}
        Store(folder).write_json(OLD_IDS_FILE, mapping)
        self._save_base(folder)
        vocab = {token: new_id for new_id, token in enumerate(kept)}
        return self._save_model(pruned | {"vocab": vocab}, vocabulary, folder)


class Replacement(Adaptation):
    """The least useful tokens go, and new ones take their ids."""

    flag = "--extend_tokenizer"
    verb = "given new tokens"

    def __init__(
        self, name: str, roles: dict[str, str], output_dir: Location, *, cache_dir: str | None, how_many: int
    ) -> None:
        super().__init__(name, roles, output_dir, cache_dir=cache_dir)
        self._how_many = how_many

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        most = len(self.tokenizer.vocab) - len(self._pruner.fixed)
        if self._how_many > most:
            raise TokenmillError(
                f"--replace_tokens {self._how_many:,} is too many for {self.name}, whose bytes and added tokens must "
                f"stay. Pass at most {most:,}."
            )
        return msgspec.structs.replace(vocabulary, vocab_size=self.tokenizer.vocab_size)

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        (vocabulary,) = vocabularies
        cut_words = CutWords(words.counted, self.model)
        removed = self._pruner.least_useful(cut_words.uses(), self._how_many)
        while True:
            pruned = without(self.model, removed)
            merges = continue_merges(
                cut_words.recut(pruned, removed),
                words.min_count,
                pruned,
                added_tokens=self.added_tokens,
                how_many=len(removed),
                vocabulary=vocabulary,
                show_progress=show_progress,
            )
            if len(merges) == len(removed):
                break
            # No id may stay empty. Tokens that come back change how words are cut, so the merges are learned again.
            removed = removed[: len(merges)]
        if len(removed) < self._how_many:
            logger.warning(
                "The corpus gives only %d new tokens, not the %d of --replace_tokens, so only that many are replaced. "
                "Add text, or lower --min_frequency.",
                len(removed),
                self._how_many,
            )
        return {vocabulary.vocab_size: Change(merges, removed)}

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        freed = {token: self.tokenizer.vocab[token] for token in change.removed}
        learned = [left + right for left, right in change.merges]
        # A token that is learned again gets its own id back, and so its embedding.
        spare_ids = iter(sorted(freed[token] for token in freed.keys() - set(learned)))
        new_ids = {token: freed[token] if token in freed else next(spare_ids) for token in learned}
        self._save_base(folder)
        return self._save_with_merges(without(self.model, change.removed), change.merges, new_ids, vocabulary, folder)
