"""Token files become a dataset for a training loop. Only `collate` imports torch, and nothing imports numba."""

import math
import numbers
import operator
import os
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import xxhash

from ..errors import TokenmillError
from ..storage.locations import shown
from ..storage.manifests import SPLITS
from .bin import IGNORED
from .reading import open_token_folder
from .split import TokenSplit

DEFAULT_SEQ_LEN = 2048
MAX_MAPPED_IN_BLEND = 48  # shards of all folders together, which hold two to four file descriptors each
Location = str | os.PathLike[str]
Row = dict[str, np.ndarray]


class TokenDataset:
    """This dataset gives a split's tokens as windows of `seq_len`, for a Trainer, a DataLoader or your own loop.

        data = TokenDataset("output/demo", seq_len=2048)         # or {"web": 0.7, "code": 0.3}, by weight
        data[0]                                                  # int64 input_ids, labels and position_ids
        data.batch(step, 64, rank=rank, world_size=world_size)   # this rank's rows of that step's batch
        Trainer(model, arguments, train_dataset=data, data_collator=data.collate)

    `position_ids` restart at each document and at the window's start, which tells transformers to keep documents
    apart. `labels` are the ids, unshifted, with -100 on a document's first token and where the loss mask is 0.
    Tokens after the last whole window are left out.

    Packed files give their rows, padded to `seq_len` with -100 as the label. `seq_len` defaults to their
    `pack_length`, and else to 2048.

    From a URL, each shard is fetched into `cache_dir` when it is first read. Ranks can share that folder.
    """

    def __init__(
        self,
        folder: Location | Mapping[Location, float],
        seq_len: int | None = None,
        split: str = "train",
        seed: int = 0,
        *,
        cache_dir: Location | None = None,
    ) -> None:
        weights = _checked_weights(folder)
        if seq_len is not None:
            _require_whole("seq_len", seq_len, least=1)
        _require_whole("seed", seed, least=0)
        if split not in SPLITS:
            raise TokenmillError(f"split must be 'train' or 'val', not {split!r}.")
        self._seed = int(seed)
        self._splits, self._pad_id = _open_splits(list(weights), split, cache_dir)
        self.seq_len = int(seq_len or max(each.pack_length or 0 for each in self._splits) or DEFAULT_SEQ_LEN)
        for location, each in zip(weights, self._splits, strict=True):
            _require_window(each, self.seq_len, f"The {split} split in {shown(os.fspath(location))}")
            each.max_mapped_shards = min(each.max_mapped_shards, max(MAX_MAPPED_IN_BLEND // len(weights), 1))
        self._windows = [each.num_rows or len(each) // self.seq_len for each in self._splits]
        self._blend = Blend(list(weights.values()))

    def __len__(self) -> int:
        """Count the windows of all folders."""
        return sum(self._windows)

    def __getitem__(self, index: int) -> Row:
        """Return the window that starts at `index * seq_len`, or that row. Several folders go by their blend."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"window {index:,} is out of range: the dataset has {len(self):,}")
        index = int(index) % len(self)
        return self._window(0, index) if len(self._splits) == 1 else self._draw(index)

    def batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> Row:
        """Return this rank's consecutive rows of a step's global batch of `batch_size` windows, as 2-D arrays.

        The global batch depends on the step and the seed alone, so a job resumes at any step, on any number of ranks.
        Steps never end: each epoch of a folder has each of its windows once, in a new order.
        """
        _require_whole("step", step, least=0)
        _require_whole("batch_size", batch_size, least=1)
        _require_whole("world_size", world_size, least=1)
        _require_whole("rank", rank, least=0)
        if rank >= world_size:
            raise TokenmillError(f"rank must be under world_size, which is {world_size}, not {rank}.")
        if batch_size % world_size:
            raise TokenmillError(
                f"batch_size is the global batch, and {batch_size} does not divide between {world_size} ranks. "
                "Pass a multiple of world_size."
            )
        own = int(batch_size // world_size)
        first = int(step) * int(batch_size) + int(rank) * own
        rows = list(map(self._draw, range(first, first + own)))
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    @staticmethod
    def collate(rows: Sequence[Row]) -> dict[str, Any]:
        """Stack windows into torch tensors, as a Trainer's `data_collator` or a DataLoader's `collate_fn`.

        The batch has no attention mask. The collator that a Trainer makes from a tokenizer adds one of ones, and
        transformers then lets the documents of a window see each other.
        """
        import torch

        return {name: torch.from_numpy(np.stack([row[name] for row in rows])) for name in rows[0]}

    def __repr__(self) -> str:
        return f"TokenDataset({len(self):,} windows of {self.seq_len:,} tokens)"

    def _draw(self, position: int) -> Row:
        folder, drawn = self._blend.locate(position)
        epoch, place = divmod(drawn, self._windows[folder])
        return self._window(folder, permuted(place, self._windows[folder], f"{self._seed} {folder} {epoch}"))

    def _window(self, folder: int, number: int) -> Row:
        split = self._splits[folder]
        tokens = split.row(number) if split.pack_length else slice(number * self.seq_len, (number + 1) * self.seq_len)
        size = tokens.stop - tokens.start
        ids, starts = split.window(tokens.start, size)
        mask = split.loss_mask
        labels = ids.copy() if mask is None else np.where(mask[tokens], ids, IGNORED)
        labels[starts] = IGNORED
        if size < self.seq_len:  # the padding counts as one more document
            ids = np.append(ids, np.full(self.seq_len - size, self._pad_id))
            labels = np.append(labels, np.full(self.seq_len - size, IGNORED))
            starts = np.append(starts, size)
        last_start = np.zeros(self.seq_len, np.int64)
        last_start[starts] = starts
        position_ids = np.arange(self.seq_len) - np.maximum.accumulate(last_start)
        return {"input_ids": ids, "labels": labels, "position_ids": position_ids}


def _checked_weights(folder: object) -> Mapping[Location, float]:
    weights = {folder: 1} if isinstance(folder, str | os.PathLike) else folder
    if not isinstance(weights, Mapping) or not weights:
        raise TokenmillError(f"TokenDataset takes a folder, or {{folder: weight, ...}}; not {folder!r:.60}.")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 < float(weight) < math.inf:
            raise TokenmillError(f"The weight of {name} must be a number above 0, not {weight!r}.")
    return {name: float(weight) for name, weight in weights.items()}


def _require_whole(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise TokenmillError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _open_splits(locations: list[Location], split: str, cache_dir: Location | None) -> tuple[list[TokenSplit], int]:
    """Return each folder's split, and the id to pad with."""
    splits = []
    first = None
    for location in locations:
        with open_token_folder(location, cache_dir) as stored:
            splits.append(stored.split(split))
        first = first or stored
        if stored.manifest.tokenizer_sha256 != first.manifest.tokenizer_sha256:
            raise TokenmillError(
                f"{first.folder} and {stored.folder} come from different tokenizers, so their ids cannot be mixed. "
                "Encode both with the same one."
            )
    return splits, stored.manifest.packing.pad_id if stored.manifest.packing else stored.manifest.eos_id or 0


def _require_window(split: TokenSplit, seq_len: int, name: str) -> None:
    if split.pack_length and split.pack_length > seq_len:
        raise TokenmillError(
            f"{name} is packed into rows of up to {split.pack_length:,} tokens, which do not fit a seq_len of "
            f"{seq_len:,}. Leave seq_len out, or encode with --pack_length {seq_len}."
        )
    if len(split) < seq_len and not split.num_rows:
        raise TokenmillError(
            f"{name} has {len(split):,} tokens, which is less than one window of {seq_len:,}. "
            "Encode more text, or lower seq_len."
        )


# Seeded orders that can be looked into at any place, with no table and no state.


ROUNDS = 8


def permuted(index: int, count: int, key: str) -> int:
    """Return item number `index` in the order of `range(count)` that `key` picks.

    It is a Feistel network over the next power of four, applied again while the result is out of range.
    """
    half_bits = max((count - 1).bit_length() + 1, 4) // 2
    mask = (1 << half_bits) - 1
    seed = xxhash.xxh3_64_intdigest(key.encode())
    while True:
        left, right = divmod(index, mask + 1)
        for number in range(ROUNDS):
            scrambled = xxhash.xxh3_64_intdigest((right << 8 | number).to_bytes(8, "little"), seed)
            left, right = right, left ^ (scrambled & mask)
        index = left << half_bits | right
        if index < count:
            return index


class Blend:
    """A blend interleaves streams by weight, so that every stretch has each stream's share to within a few items."""

    def __init__(self, weights: Sequence[float]) -> None:
        exact = list(map(Fraction, weights))
        # Each stream's share of what the streams before it have left.
        self._shares = [(weight / sum(exact[place:])).as_integer_ratio() for place, weight in enumerate(exact)]

    def locate(self, position: int) -> tuple[int, int]:
        """Return the stream that has this position, and how many items that stream has given before it."""
        for stream, (numerator, denominator) in enumerate(self._shares):
            before = position * numerator // denominator
            if (position + 1) * numerator // denominator > before:
                return stream, before
            position -= before
        raise AssertionError("the last stream takes all that is left")
