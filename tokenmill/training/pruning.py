"""Leaf pruning (arXiv 2512.03989): drop the least used token that no other is made from, and repeat.

Each use of a dropped token counts from then on as one use of each of its two parts. A text whose tokens all stay is cut
as before, since every merge that it needs stays too.
"""

import heapq
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping

from ..tokenizer.alphabet import BYTE_OF
from ..tokenizer.files import Json

Pair = tuple[str, str]


class Pruner:
    """For a byte-level BPE model. The bytes stay, as do the `named` tokens and what they are made from."""

    def __init__(self, model: Json, named: Iterable[str]) -> None:
        self._vocab: dict[str, int] = model["vocab"]
        self._ranks = {(left, right): rank for rank, (left, right) in enumerate(model["merges"])}
        self._parts = _parts_of_tokens(self._ranks)
        self.fixed: set[str] = set()
        waiting = [*named, *(BYTE_OF.keys() & self._vocab.keys())]
        while waiting:
            token = waiting.pop()
            if token not in self.fixed:
                self.fixed.add(token)
                waiting += self._parts.get(token, ())

    def least_useful(self, uses_by_id: list[int], how_many: int) -> list[str]:
        """In the order in which they go. Of equally used tokens, the one that was learned last goes first."""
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
    """The model without these tokens and the merges that make or use them. The others keep their ids."""
    gone = set(removed)
    return model | {
        "vocab": {token: token_id for token, token_id in model["vocab"].items() if token not in gone},
        "merges": [[left, right] for left, right in model["merges"] if gone.isdisjoint((left, right, left + right))],
    }


def _parts_of_tokens(ranks: Mapping[Pair, int]) -> dict[str, Pair]:
    """The two tokens that each is made from.

    A vocabulary that came from tiktoken lists every way to halve a token. Only one of them ever runs: a span that no
    merge crosses is always cut the same way, so it is the last merge on the token's own bytes.
    """
    listed = defaultdict(list)
    for left, right in ranks:
        listed[left + right].append((left, right))
    return {token: (len(pairs) > 1 and _last_merge(token, ranks)) or pairs[0] for token, pairs in listed.items()}


def _last_merge(token: str, ranks: Mapping[Pair, int]) -> Pair | None:
    """None if the merges do not reach the token."""
    parts = list(token)
    while len(parts) > 2:
        found = [(ranks[pair], at) for at, pair in enumerate(itertools.pairwise(parts)) if pair in ranks]
        if not found:
            return None
        _, at = min(found)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    left, right = parts
    return (left, right) if (left, right) in ranks else None
