"""Make a new model from a base: extend it, prune it, replace some of its tokens, or train it anew in its pipeline.

Leaf pruning (arXiv 2512.03989) drops the least used token that no other is made from, and repeats.
Each use of a dropped token counts from then on as one use of each of its two parts. A text whose tokens all stay is cut
as before, since every merge that it needs stays too.
"""

import functools
import heapq
import itertools
import logging
import operator
from collections import Counter
from collections.abc import Collection, Sequence

import msgspec
import numpy as np

from ..arguments.checks import require
from ..arguments.new_tokenizer import Vocabulary
from ..errors import TokenmillError
from ..tokenizer.files import NEW_TOKENS_FILE, OLD_IDS_FILE, Json
from . import TrainSpec
from .base_tokenizer import Base
from .building import Learned
from .merging import Merges, Mixture, continue_merges, cut_words, frequent_characters

logger = logging.getLogger(__name__)
_SIZES = "--vocab_size and --sweep_vocab_sizes"


def fit_to_base(vocabulary: Vocabulary, base: Base, replace_tokens: int | None) -> Vocabulary:
    """Fill in what the base decides, and check that this vocabulary can be made from it."""
    old = base.tokenizer
    size = vocabulary.vocab_size
    special = [token for token in vocabulary.special_tokens if token not in base.added_tokens]
    for token in special:
        require(
            token not in old.vocab,
            f"The special token {token!r} is an ordinary token of {base.name}, and would share its id. "
            f"Choose one that is no word, such as '<|{token}|>'.",
        )
    for role, token in vocabulary.roles.items():
        require(
            token in old.vocab or token in special,
            f"--{role} {token!r} is not in the vocabulary of {base.name}. Pass one that is, or add it with "
            "--extend_tokenizer and --special_tokens.",
        )
    if base.argument == "pipeline_from":
        special = [token for token in old.special_tokens if token not in base.alphabet]
        given = {*base.added_tokens, *base.alphabet}
        if ordinary := base.named_tokens() - given:
            raise TokenmillError(
                f"{min(ordinary)!r} has a role or a fixed place in {base.name}, but is no added token, so a new "
                "vocabulary may lack it. Make it an added token there, or choose another."
            )
        _require_room(size, len(given), base)
    elif base.argument == "prune_tokenizer":
        require(
            size < len(old.vocab),
            f"--vocab_size {size:,} removes none of the {len(old.vocab):,} tokens of {base.name}. "
            "Pass the smaller size that you want, or add tokens with --extend_tokenizer.",
        )
        _require_room(size, len(base.fixed_tokens), base)
    elif replace_tokens:
        size = old.vocab_size
        most = len(old.vocab) - len(base.fixed_tokens)
        require(
            replace_tokens >= len(special),
            "Each new special token takes one of the ids of --replace_tokens. Raise that.",
        )
        require(
            replace_tokens <= most,
            f"--replace_tokens {replace_tokens:,} is too many for {base.name}, whose bytes and added tokens must "
            f"stay. Pass at most {most:,}.",
        )
    else:
        least = old.vocab_size + len(special)
        require(
            not size or size >= max(least, old.vocab_size + 1),
            f"A vocabulary of {size:,} adds nothing to the {least:,} ids of {base.name} and new special tokens. "
            f"{_SIZES} count the old ids too, so raise them.",
        )
        size = size or least  # with no size, only special tokens are added
    return msgspec.structs.replace(vocabulary, vocab_size=size, special_tokens=special)


def _require_room(size: int, least: int, base: Base) -> None:
    require(
        size >= least,
        f"A vocabulary of {size:,} is too small for the bytes and added tokens of {base.name}, which must stay. "
        f"Pass at least {least:,} in {_SIZES}.",
    )


def adapt(base: Base, words: Mixture, spec: TrainSpec, shows_bar: bool) -> list[Learned]:
    """Return a model for each of `spec.vocabularies`."""
    sizes = [each.vocab_size for each in spec.vocabularies]
    special = spec.vocabulary.special_tokens
    grow = functools.partial(_grow, base, words, spec.vocabulary, shows_bar)
    if base.argument == "pipeline_from":  # of a model over characters, since a byte-level one trains as usual
        tokens = dict.fromkeys([*base.alphabet, *base.added_tokens])
        model = base.model | {"vocab": {token: token_id for token_id, token in enumerate(tokens)}, "merges": []}
        grown = grow(model, [size - len(tokens) for size in sizes])
        return [retrained(base, each, *new) for each, new in zip(spec.vocabularies, grown, strict=True)]
    if base.argument == "prune_tokenizer":
        surplus = [len(base.tokenizer.vocab) - size for size in sizes]
        removed = _least_useful(base, words, max(surplus))
        return [_pruned(base, removed[:count]) for count in surplus]
    if not spec.replace_tokens:
        grown = grow(base.model, [size - base.tokenizer.vocab_size - len(special) for size in sizes])
        return [extended(base, special, *new) for new in grown]
    removed = _least_useful(base, words, spec.replace_tokens)
    while True:
        ((characters, merges),) = grow(_without(base.model, removed), [len(removed) - len(special)])
        filled = len(special) + len(characters) + len(merges)
        if filled == len(removed):
            break
        # No id may stay empty. Tokens that come back change how words are cut, so the merges are learned again.
        removed = removed[:filled]
    if filled < spec.replace_tokens:
        logger.warning(
            f"The corpus gives only {filled} new tokens, not the {spec.replace_tokens} of --replace_tokens, "
            "so only that many are replaced. Add text, or lower --min_frequency."
        )
    return [extended(base, special, characters, merges, removed)]


def _grow(
    base: Base, words: Mixture, vocabulary: Vocabulary, shows_bar: bool, model: Json, counts: list[int]
) -> list[tuple[list[str], Merges]]:
    """Return for each of `counts` up to that many new tokens for a model.

    They are the characters that it spelled in bytes, and then merges. Counts with the same characters share a run.
    """
    is_byte_level = base.tokenizer.is_byte_level
    missing = [] if is_byte_level else frequent_characters(words, model["vocab"])
    first_id = max(model["vocab"].values()) + 1
    runs: dict[int, Merges] = {}
    grown = {}
    for count in sorted(counts, reverse=True):
        characters = missing[: (count + 1) // 2]  # so that a script of thousands leaves room for merges
        how_many = count - len(characters)
        if len(characters) not in runs:
            start = model | {"vocab": model["vocab"] | {each: i for i, each in enumerate(characters, first_id)}}
            runs[len(characters)] = continue_merges(
                words,
                start,
                how_many,
                vocabulary,
                shows_bar,
                added_tokens=base.added_tokens,
                is_byte_level=is_byte_level,
            )
        grown[count] = characters, runs[len(characters)][:how_many]
    return [grown[count] for count in counts]


def extended(
    base: Base, special: list[str], characters: list[str], merges: Merges, removed: Sequence[str] = ()
) -> Learned:
    """Return the base's model with new tokens, which take the ids of the `removed` ones, or else follow the old ids.

    new_tokens.json spells each of them in the base's ids.
    """
    old = base.tokenizer
    tokens = [*special, *characters, *(left + right for left, right in merges)]
    freed = {token: old.vocab[token] for token in removed}
    spare = itertools.chain(sorted(map(freed.__getitem__, freed.keys() - set(tokens))), itertools.count(old.vocab_size))
    # A token that is learned again gets its own id back, and so its embedding.
    new_ids = {token: freed[token] if token in freed else next(spare) for token in tokens}
    spellings = {
        new_id: old.encode(token) if token in special else [each.id for each in old.reference.model.tokenize(token)]
        for token, new_id in new_ids.items()
    }
    model = _without(base.model, removed)
    model |= {"vocab": model["vocab"] | new_ids, "merges": model["merges"] + merges}
    return model, {NEW_TOKENS_FILE: {"format_version": 1, "base_vocab_size": old.vocab_size, "new_tokens": spellings}}


def _pruned(base: Base, removed: list[str]) -> Learned:
    """Return the base's model without some tokens. The others close ranks, and old_ids.json says where each was."""
    model = _without(base.model, removed)
    kept = dict(sorted(model["vocab"].items(), key=operator.itemgetter(1)))
    old_ids = {"format_version": 1, "base_vocab_size": base.tokenizer.vocab_size, "old_ids": list(kept.values())}
    return model | {"vocab": {token: new_id for new_id, token in enumerate(kept)}}, {OLD_IDS_FILE: old_ids}


def retrained(base: Base, vocabulary: Vocabulary, characters: list[str], merges: Merges) -> Learned:
    """Return a new model for the base's pipeline, as transformers' `train_new_from_iterator` makes one.

    Ids go to the special tokens, the alphabet, the learned tokens and the other added ones, in that order. The last
    merges make way for those added tokens.
    """
    tokens = {*base.added_tokens, *base.alphabet, *characters}
    special = set(vocabulary.special_tokens)
    kept = []
    for left, right in merges:
        if left + right in special:
            raise TokenmillError(
                f"The special token {left + right!r} of {base.name} collides with a token learned from the corpus, "
                "and would share its id. Take its text out of the corpus, or rename it."
            )
        tokens.add(left + right)
        if len(tokens) > vocabulary.vocab_size:
            break
        kept.append((left, right))
    learned = [*characters, *(left + right for left, right in kept)]
    in_order = dict.fromkeys([*vocabulary.special_tokens, *base.alphabet, *learned, *base.added_tokens])
    return base.model | {"vocab": {token: token_id for token_id, token in enumerate(in_order)}, "merges": kept}, {}


def _least_useful(base: Base, words: Mixture, how_many: int) -> list[str]:
    """Return the tokens to drop, in order. Of equally used ones, the one that was learned last goes first."""
    vocab, parts, fixed = base.model["vocab"], base.parts, base.fixed_tokens
    ids, counts = cut_words(words.counted, base.model, base.tokenizer.is_byte_level)
    uses_by_id = np.zeros(base.tokenizer.vocab_size, np.int64)
    np.add.at(uses_by_id, ids.values, np.repeat(counts, ids.lengths))
    uses = {token: int(uses_by_id[token_id]) for token, token_id in vocab.items()}
    needed_by = Counter(itertools.chain.from_iterable(parts.values()))

    def entry(token: str) -> tuple[int, int, int, str]:
        rank = base.ranks[parts[token]] if token in parts else len(base.ranks)
        return uses[token], -rank, -vocab[token], token

    # Only a token that is made from another adds to its uses, so a leaf's entry never goes stale.
    leaves = [entry(token) for token in vocab if not needed_by[token] and token not in fixed]
    heapq.heapify(leaves)
    removed: list[str] = []
    while len(removed) < how_many:
        token = heapq.heappop(leaves)[-1]
        removed.append(token)
        for part in parts.get(token, ()):
            uses[part] += uses[token]
            needed_by[part] -= 1
            if not needed_by[part] and part not in fixed:
                heapq.heappush(leaves, entry(part))
    return removed


def _without(model: Json, removed: Collection[str]) -> Json:
    """Return the model without these tokens and the merges that make or use them. The others keep their ids."""
    gone = set(removed)
    return model | {
        "vocab": {token: token_id for token, token_id in model["vocab"].items() if token not in gone},
        "merges": [[left, right] for left, right in model["merges"] if gone.isdisjoint((left, right, left + right))],
    }
