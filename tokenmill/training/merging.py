"""Word counts into merges: from the bytes up, or on top of merges that exist."""

from collections.abc import Iterable

import numpy as np
from tqdm import tqdm

from ..kernels.count import WordCounts
from ..kernels.encode import WordEncoder
from ..kernels.merge import BYTE_TOKENS, learn_merges
from ..kernels.pair_index import Words, lay_out
from ..kernels.ragged import Ragged
from ..tokenizer.alphabet import BYTE_OF, SYMBOLS
from ..tokenizer.bpe import word_model
from ..tokenizer.building import Merges
from ..tokenizer.files import Json
from ..tokenizer.vocabulary import Vocabulary
from .mixing import Mixture

NO_LIMIT = 1 << 62
BATCH_BYTES = 1 << 22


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
    words: Mixture,
    model: Json,
    added_tokens: Iterable[str],
    how_many: int,
    vocabulary: Vocabulary,
    *,
    show_progress: bool,
) -> Merges:
    """Up to `how_many` more merges for a BPE model, whose vocab holds every id in use.

    Words are first cut as that model cuts them, so each new token is what its own bytes encode to. A pair is
    passed over if its text has an id already, as a special token or as one that no merge makes.
    """
    tokens = {token_id: token for token, token_id in model["vocab"].items()}
    taken = {*model["vocab"], *("".join(SYMBOLS[byte] for byte in token.encode()) for token in added_tokens)}
    first_id = max(tokens) + 1
    longest = vocabulary.max_token_length or NO_LIMIT

    def approve(left: int, right: int, new: int) -> bool:
        tokens[new] = tokens[left] + tokens[right]
        return tokens[new] not in taken and len(tokens[new]) <= longest

    ids = _encode(words.counted.words, model)
    has_pairs = ids.lengths > 1
    spelled = WordCounts(ids.take(has_pairs), words.counted.counts[has_pairs])
    del ids
    how_many = min(how_many, len(spelled.words.values))
    laid_out = lay_out(spelled, np.arange(first_id), first_id + how_many)
    del spelled
    with _bar(how_many, show_progress) as bar:
        pairs = learn_merges(laid_out, words.min_count, NO_LIMIT, bar.update, first_id=first_id, approve=approve)
    return [(tokens[left], tokens[right]) for left, right in pairs.tolist()]


def count_uses(counted: WordCounts, model: Json) -> list[int]:
    """How often a BPE model uses each id on the text that these words came from."""
    ids = _encode(counted.words, model)
    uses = np.zeros(max(model["vocab"].values()) + 1, np.int64)
    np.add.at(uses, ids.values, np.repeat(counted.counts, ids.lengths))
    return uses.tolist()


def _encode(words: Ragged, model: Json) -> Ragged:
    merges, whole_words = word_model(model)
    encoder = WordEncoder(merges, np.dtype(np.uint32), whole_words, slot_bits=16)
    batches = list(words.batches(BATCH_BYTES)) or [words]
    return Ragged.join([encoder.encode(batch, np.arange(len(batch) + 1)) for batch in batches])
