"""Extend, prune or partly replace a model's tokenizer, so that the model keeps most of its embeddings.

Leaf pruning (arXiv 2512.03989) drops the least used token that no other is made from, and repeats.
Each use of a dropped token counts from then on as one use of each of its two parts. A text whose tokens all stay is cut
as before, since every merge that it needs stays too.
"""

import heapq
import itertools
import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from pathlib import Path

import msgspec

from ..arguments.new_tokenizer import Vocabulary
from ..errors import TokenmillError
from ..storage.locations import Location
from ..storage.store import Store
from ..tokenizer.files import NEW_TOKENS_FILE, OLD_IDS_FILE, Json
from ..tokenizer.recognise import missing_bytes
from .base import Base, Change
from .building import Merges
from .merging import CutWords, Mixture

Pair = tuple[str, str]


class Pruner:
    """This ranks a BPE model's tokens. The `named` ones stay, as does what they are made from."""

    def __init__(self, model: Json, named: Iterable[str]) -> None:
        self._vocab: dict[str, int] = model["vocab"]
        self._ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
        self._parts = _parts_of_tokens(self._ranks)
        self.fixed: set[str] = set()
        waiting = list(named)
        while waiting:
            token = waiting.pop()
            if token not in self.fixed:
                self.fixed.add(token)
                waiting += self._parts.get(token, ())

    def least_useful(self, uses_by_id: list[int], how_many: int) -> list[str]:
        """Return the tokens to drop, in order. Of equally used ones, the one that was learned last goes first."""
        uses = {token: uses_by_id[token_id] for token, token_id in self._vocab.items()}
        needed_by = Counter(itertools.chain.from_iterable(self._parts.values()))

        def entry(token: str) -> tuple[int, int, int, str]:
            rank = self._ranks[self._parts[token]] if token in self._parts else len(self._ranks)
            return uses[token], -rank, -self._vocab[token], token

        # Only a token that is made from another adds to its uses, so a leaf's entry never goes stale.
        leaves = [entry(token) for token in self._vocab if not needed_by[token] and token not in self.fixed]
        heapq.heapify(leaves)
        removed: list[str] = []
        while len(removed) < how_many:
            token = heapq.heappop(leaves)[-1]
            removed.append(token)
            for part in self._parts.get(token, ()):
                uses[part] += uses[token]
                needed_by[part] -= 1
                if not needed_by[part] and part not in self.fixed:
                    heapq.heappush(leaves, entry(part))
        return removed


def without(model: Json, removed: Collection[str]) -> Json:
    """Return the model without these tokens and the merges that make or use them. The others keep their ids."""
    gone = set(removed)
    return model | {
        "vocab": {token: token_id for token, token_id in model["vocab"].items() if token not in gone},
        "merges": [[left, right] for left, right in model["merges"] if gone.isdisjoint((left, right, left + right))],
    }


def _parts_of_tokens(ranks: Mapping[Pair, int]) -> dict[str, Pair]:
    """Return the two tokens that each is made from.

    A vocabulary that came from tiktoken lists every way to halve a token. Only one of them ever runs: a span that no
    merge crosses is always cut the same way, so it is the last merge on the token's own bytes.
    """
    listed = defaultdict(list)
    for left, right in ranks:
        listed[left + right].append((left, right))
    return {token: (len(pairs) > 1 and _last_merge(token, ranks)) or pairs[0] for token, pairs in listed.items()}


def _last_merge(token: str, ranks: Mapping[Pair, int]) -> Pair | None:
    """Return the last merge on a token's own bytes, or None if the merges do not reach it."""
    parts = list(token)
    while len(parts) > 2:
        found = [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]
        if not found:
            return None
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    left, right = parts
    return (left, right) if (left, right) in ranks else None


logger = logging.getLogger(__name__)


class Adaptation(Base):
    """Each subclass keeps most of the base's tokens, and writes down how the new ids stand to the old ones."""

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

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        """Also leave out of the special tokens those that the base has added already."""
        new = [token for token in vocabulary.special_tokens if token not in self.added_tokens]
        for token in self.tokenizer.vocab.keys() & new:
            raise TokenmillError(
                f"The special token {token!r} is an ordinary token of {self.name}, and would share its id. "
                f"Choose one that is no word, such as '<|{token}|>'."
            )
        return msgspec.structs.replace(super().complete(vocabulary), special_tokens=new)

    @cached_property
    def _pruner(self) -> Pruner:
        characters = [] if self.tokenizer.is_byte_level else map(chr, range(0x80))  # which as bytes would never merge
        return Pruner(self.model, self._named_tokens() | self.model["vocab"].keys() & {*self.alphabet, *characters})

    def _uses(self, words: Mixture) -> list[int]:
        return CutWords(words.counted, self.model, is_byte_level=self.tokenizer.is_byte_level).uses()

    def _save_with_merges(
        self, model: Json, merges: Merges, new_ids: dict[str, int], vocabulary: Vocabulary, folder: Path
    ) -> int:
        """Also write new_tokens.json, which spells each new token in the base's ids."""
        base = self.tokenizer

        def spell(token: str) -> list[int]:
            if token in vocabulary.special_tokens:
                return base.encode(token)
            return [old.id for old in base.reference.model.tokenize(token)]

        spellings = {new_id: spell(token) for token, new_id in new_ids.items()}
        new_tokens = {"format_version": 1, "base_vocab_size": base.vocab_size, "new_tokens": spellings}
        Store(folder).write_json(NEW_TOKENS_FILE, new_tokens)
        grown = model | {"vocab": model["vocab"] | new_ids, "merges": model["merges"] + merges}
        return self._save_model(grown, vocabulary, folder)


class Extension(Adaptation):
    """New tokens get new ids after the base's: any special ones, and then the learned ones."""

    flag = "--extend_tokenizer"
    verb = "extended"

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        """A size of 0 stands for the base's ids and the new special tokens, with none to learn."""
        vocabulary = super().complete(vocabulary)
        least = self.tokenizer.vocab_size + len(vocabulary.special_tokens)
        if vocabulary.vocab_size and vocabulary.vocab_size < max(least, self.tokenizer.vocab_size + 1):
            raise TokenmillError(
                f"A vocabulary of {vocabulary.vocab_size:,} adds nothing to the {least:,} ids of {self.name} and "
                "new special tokens. --vocab_size and --sweep_vocab_sizes count the old ids too, so raise them."
            )
        return msgspec.structs.replace(vocabulary, vocab_size=vocabulary.vocab_size or least)

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        taken = self.tokenizer.vocab_size + len(vocabularies[0].special_tokens)
        wanted = {each.vocab_size: each.vocab_size - taken for each in vocabularies}
        return self._grown(words, self.model, wanted, vocabularies[0], show_progress)

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        tokens = [*vocabulary.special_tokens, *change.new_tokens]
        new_ids = {token: new_id for new_id, token in enumerate(tokens, self.tokenizer.vocab_size)}
        return self._save_with_merges(self.model, change.merges, new_ids, vocabulary, folder)


class Pruning(Adaptation):
    """The least useful tokens go, and the others close ranks in their old order."""

    flag = "--prune_tokenizer"
    verb = "pruned"

    def complete(self, vocabulary: Vocabulary) -> Vocabulary:
        size = super().complete(vocabulary).vocab_size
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
        removed = self._pruner.least_useful(self._uses(words), max(surplus.values()))
        return {size: Change([], removed[:count]) for size, count in surplus.items()}

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        pruned = without(self.model, change.removed)
        kept = sorted(pruned["vocab"], key=pruned["vocab"].get)
        old_ids = [pruned["vocab"][token] for token in kept]
        mapping = {"format_version": 1, "base_vocab_size": self.tokenizer.vocab_size, "old_ids": old_ids}
        Store(folder).write_json(OLD_IDS_FILE, mapping)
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
        vocabulary = super().complete(vocabulary)
        if self._how_many < len(vocabulary.special_tokens):
            raise TokenmillError("Each new special token takes one of the ids of --replace_tokens. Raise that.")
        most = len(self.tokenizer.vocab) - len(self._pruner.fixed)
        if self._how_many > most:
            raise TokenmillError(
                f"--replace_tokens {self._how_many:,} is too many for {self.name}, whose bytes and added tokens must "
                f"stay. Pass at most {most:,}."
            )
        return msgspec.structs.replace(vocabulary, vocab_size=self.tokenizer.vocab_size)

    def learn(self, words: Mixture, vocabularies: list[Vocabulary], *, show_progress: bool) -> dict[int, Change]:
        (vocabulary,) = vocabularies
        size = vocabulary.vocab_size
        special = len(vocabulary.special_tokens)
        removed = self._pruner.least_useful(self._uses(words), self._how_many)
        while True:
            wanted = {size: len(removed) - special}
            change = self._grown(words, without(self.model, removed), wanted, vocabulary, show_progress)[size]
            if len(change.new_tokens) == wanted[size]:
                break
            # No id may stay empty. Tokens that come back change how words are cut, so the merges are learned again.
            removed = removed[: special + len(change.new_tokens)]
        if len(removed) < self._how_many:
            logger.warning(
                "The corpus gives only %d new tokens, not the %d of --replace_tokens, so only that many are replaced. "
                "Add text, or lower --min_frequency.",
                len(removed),
                self._how_many,
            )
        return {size: change._replace(removed=removed)}

    def save(self, change: Change, vocabulary: Vocabulary, folder: Path) -> int:
        freed = {token: self.tokenizer.vocab[token] for token in change.removed}
        learned = [*vocabulary.special_tokens, *change.new_tokens]
        # A token that is learned again gets its own id back, and so its embedding.
        spare_ids = iter(sorted(freed[token] for token in freed.keys() - set(learned)))
        new_ids = {token: freed[token] if token in freed else next(spare_ids) for token in learned}
        return self._save_with_merges(without(self.model, change.removed), change.merges, new_ids, vocabulary, folder)
