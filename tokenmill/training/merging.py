"""Word counts into merges: from the bytes up, or on top of merges that exist."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from ..kernels.count import WordCounts
from ..kernels.merge import BYTE_TOKENS, learn_merges
from ..kernels.pair_index import Words, lay_out
from ..tokenizer.alphabet import BYTE_OF, SYMBOLS
from ..tokenizer.building import Merges
from ..tokenizer.files import Json
from ..tokenizer.vocabulary import Vocabulary

NO_LIMIT = 1 << 62


def _bar(total: int, shown: bool) -> tqdm:
    return tqdm(desc="Merging", total=total, unit=" merges", disable=not shown, mininterval=0.5)


def spell_words(counted: WordCounts, vocabulary: Vocabulary) -> Words:
    # Special tokens only shift every id by the same amount, so the kernels leave them out.
    wanted = vocabulary.word_vocab_size - len(vocabulary.special_tokens)
    return lay_out(counted, np.argsort(list(BYTE_OF.values())), min(wanted, BYTE_TOKENS + len(counted.words.values)))


def merge_words(words: Words, min_count: int, vocabulary: Vocabulary, *, show_progress: bool) -> Merges:
    with _bar(len(words.token_bytes) - BYTE_TOKENS, show_progress) as bar:
        pairs = learn_merges(words, min_count, vocabulary.max_token_length or NO_LIMIT, bar.update)
    tokens = list(BYTE_OF)
    merges = []
    for left, right in pairs.tolist():
        merges.append((tokens[left], tokens[right]))
        tokens.append(tokens[left] + tokens[right])
    return merges


def continue_merges(
    cut: WordCounts,
    min_count: int,
    model: Json,
    *,
    added_tokens: Iterable[str],
    how_many: int,
    vocabulary: Vocabulary,
    show_progress: bool,
) -> Merges:
    """Up to `how_many` more merges for a BPE model, whose vocab holds every id in use.

    `cut` has the words as that model's ids, so each new token is what its own bytes encode to. A pair is passed over
    if its text has an id already, as a special token or as one that no merge makes.
    """
    tokens = {token_id: token for token, token_id in model["vocab"].items()}
    taken = {*model["vocab"], *("".join(SYMBOLS[byte] for byte in token.encode()) for token in added_tokens)}
    first_id = max(tokens) + 1
    longest = vocabulary.max_token_length or NO_LIMIT

    def approve(left: int, right: int, new: int) -> bool:
        tokens[new] = tokens[left] + tokens[right]
        return tokens[new] not in taken and len(tokens[new]) <= longest

    has_pairs = cut.words.lengths > 1
    spelled = WordCounts(cut.words.take(has_pairs), cut.counts[has_pairs])
    del cut
    how_many = min(how_many, len(spelled.words.values))
    laid_out = lay_out(spelled, np.arange(first_id), first_id + how_many)
    del spelled
    with _bar(how_many, show_progress) as bar:
        pairs = learn_merges(laid_out, min_count, NO_LIMIT, bar.update, first_id=first_id, approve=approve)
    return [(tokens[left], tokens[right]) for left, right in pairs.tolist()]
