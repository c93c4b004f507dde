"""Token files become a dataset for a training loop. Only `collate` imports torch, and nothing imports numba."""

import itertools
import math
import numbers
import operator
import os
import sys
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np

from ..errors import TokenmillError
from ..storage.locations import shown
from ..storage.manifests import SPLITS, TokenManifest
from .reading import open_token_folder
from .shard import IGNORED
from .split import Origin, TokenSplit
from .windows import Blend, Blocks, ScatteredWindows, Windows, permuted

DEFAULT_SEQ_LEN = 2048
MAX_MAPPED_IN_BLEND = 48  # shards of all folders together, which hold two to four file descriptors each
Location = str | os.PathLike[str]
Weights = Mapping[Any, float]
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

    `weights` mixes the sources of one folder, or a list of folders: {"web": 0.7, "code": 0.3}. One that it does not
    name is left out. With [(0, early), (2e9, late)], each mixture holds from that many tokens on, and each source goes
    on where it stopped.

    From a URL, each shard is fetched into `cache_dir` when it is first read. Ranks can share that folder.
    """

    def __init__(
        self,
        folder: Location | Sequence[Location] | Weights,
        seq_len: int | None = None,
        split: str = "train",
        seed: int = 0,
        *,
        weights: Weights | Sequence[tuple[float, Weights]] | None = None,
        cache_dir: Location | None = None,
    ) -> None:
        if seq_len is not None:
            _require_whole("seq_len", seq_len, least=1)
        _require_whole("seed", seed, least=0)
        if split not in SPLITS:
            raise TokenmillError(f"split must be 'train' or 'val', not {split!r}.")
        self._seed = int(seed)
        streams, self._pad_id = _open_streams(folder, split, cache_dir, by_source=weights is not None)
        self._names = list(streams)
        self._streams = list(streams.values())
        self.seq_len = int(seq_len or max(each.split.pack_length or 0 for each in self._streams) or DEFAULT_SEQ_LEN)
        if weights is None:
            by_size = {name: each.count(self.seq_len) or 1 for name, each in streams.items()}
            weights = folder if isinstance(folder, Mapping) else by_size
        phases = _checked_schedule(weights, self._names)
        self._counts = [0] * len(streams)
        for place, (name, each) in enumerate(streams.items()):
            if any(phase[place] for _, phase in phases):
                _require_window(each, self.seq_len, f"The {split} split of {shown(name)}")
                self._counts[place] = each.count(self.seq_len)
        self._blend = Blend([(math.ceil(tokens / self.seq_len), phase) for tokens, phase in phases])

    def __len__(self) -> int:
        """Count the windows of all folders or sources that have a weight."""
        return sum(self._counts)

    def __getitem__(self, index: int) -> Row:
        """Return the window that starts at `index * seq_len`, or that row. A mixture goes by its blend."""
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"window {index:,} is out of range: the dataset has {len(self):,}")
        index = int(index) % len(self)
        return self._window(*((0, index) if len(self._streams) == 1 else self._draw(index)))

    def batch(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> Row:
        """Return this rank's consecutive rows of a step's global batch of `batch_size` windows, as 2-D arrays.

        The global batch depends on the step and the seed alone, so a job resumes at any step, on any number of ranks.
        Steps never end: each epoch of a source has each of its windows once, in a new order.
        """
        rows = [self._window(*drawn) for drawn in self._drawn(step, batch_size, rank, world_size)]
        return {name: np.stack([row[name] for row in rows]) for name in rows[0]}

    def origins(self, step: int, batch_size: int, rank: int = 0, world_size: int = 1) -> list[list[Origin]]:
        """Return for each row of that `batch` the origins of its documents, in their order."""
        rows = []
        for stream, number in self._drawn(step, batch_size, rank, world_size):
            split = self._streams[stream].split
            slices = self._streams[stream].slices(number, self.seq_len)
            spans = (
                range(split.locate(each.start).document, split.locate(each.stop - 1).document + 1) for each in slices
            )
            rows.append([split.origin(document) for span in spans for document in span])
        return rows

    def epochs(self, tokens: float) -> dict[str, float]:
        """Return how many times a run of that many tokens goes through each source or folder."""
        if not isinstance(tokens, numbers.Real) or not 0 <= float(tokens) < math.inf:
            raise TokenmillError(f"tokens must be a number of at least 0, not {tokens!r}.")
        drawn = self._blend.counts(math.ceil(tokens / self.seq_len))
        return {name: own / (count or 1) for name, own, count in zip(self._names, drawn, self._counts, strict=True)}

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

    def _drawn(self, step: int, batch_size: int, rank: int, world_size: int) -> list[tuple[int, int]]:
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
        return list(map(self._draw, range(first, first + own)))

    def _draw(self, position: int) -> tuple[int, int]:
        """Return the stream that has this position in the run, and the number of its window there."""
        stream, drawn = self._blend.locate(position)
        epoch, place = divmod(drawn, self._counts[stream])
        return stream, permuted(place, self._counts[stream], f"{self._seed} {stream} {epoch}")

    def _window(self, stream: int, number: int) -> Row:
        split = self._streams[stream].split
        mask = split.loss_mask
        pieces = []
        size = 0
        for tokens in self._streams[stream].slices(number, self.seq_len):
            ids, starts = split.window(tokens.start, tokens.stop - tokens.start)
            pieces.append((ids, ids if mask is None else np.where(mask[tokens], ids, IGNORED), starts + size))
            size += len(ids)
        ids, labels, starts = map(np.concatenate, zip(*pieces, strict=True))
        labels[starts] = IGNORED
        if size < self.seq_len:  # the padding counts as one more document
            ids = np.append(ids, np.full(self.seq_len - size, self._pad_id))
            labels = np.append(labels, np.full(self.seq_len - size, IGNORED))
            starts = np.append(starts, size)
        last_start = np.zeros(self.seq_len, np.int64)
        last_start[starts] = starts
        position_ids = np.arange(self.seq_len) - np.maximum.accumulate(last_start)
        return {"input_ids": ids, "labels": labels, "position_ids": position_ids}


def _checked_schedule(weights: Any, names: list[str]) -> list[tuple[float, list[float]]]:
    """Return each phase's first token, and its weight for each of `names`."""
    phases = [(0, weights)] if isinstance(weights, Mapping) else weights
    try:
        starts = [float(start) for start, _ in phases]
        mixtures = [{os.fspath(name): weight for name, weight in mixture.items()} for _, mixture in phases]
    except (TypeError, ValueError, AttributeError, OverflowError):
        raise TokenmillError(
            f"weights must be {{name: weight, ...}} or [(tokens, {{name: weight, ...}}), ...]; not {weights!r:.60}."
        ) from None
    if starts[:1] != [0] or not all(early < late < math.inf for early, late in itertools.pairwise(starts)):
        raise TokenmillError(f"The token counts in weights must start at 0 and rise, not {starts}.")
    for mixture in mixtures:
        for name, weight in mixture.items():
            if name not in names:
                raise TokenmillError(
                    f"weights names {shown(name)}, which is not one of {', '.join(map(shown, names))}."
                )
            if not isinstance(weight, numbers.Real) or not 0 <= cast(float, weight) <= sys.float_info.max:
                raise TokenmillError(f"The weight of {shown(name)} must be a number of at least 0, not {weight!r}.")
        if not any(mixture.values()):
            raise TokenmillError("Each mixture needs a weight above 0.")
    return [(start, [float(each.get(name, 0)) for name in names]) for start, each in zip(starts, mixtures, strict=True)]


def _require_whole(name: str, value: object, *, least: int) -> None:
    if not isinstance(value, numbers.Integral) or int(value) < least:
        raise TokenmillError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def _open_streams(
    folder: Any, split: str, cache_dir: Location | None, *, by_source: bool
) -> tuple[dict[str, Windows], int]:
    """Return the windows of each folder, or of each source of a single folder; and the id to pad with."""
    is_single = isinstance(folder, str | os.PathLike)
    locations = [folder] if is_single else folder
    if not isinstance(locations, Mapping | Sequence) or not locations:
        raise TokenmillError(
            f"TokenDataset takes a folder, a list of them, or {{folder: weight, ...}}; not {folder!r:.60}."
        )
    streams = {}
    first = None
    for location in locations:
        with open_token_folder(location, cache_dir) as stored:
            tokens = stored.split(split)
        tokens.max_mapped_shards = min(tokens.max_mapped_shards, max(MAX_MAPPED_IN_BLEND // len(locations), 1))
        streams[os.fspath(location)] = Windows(tokens, 0, len(tokens))
        first = first or stored
        if stored.manifest.tokenizer_sha256 != first.manifest.tokenizer_sha256:
            raise TokenmillError(
                f"{first.folder} and {stored.folder} come from different tokenizers, so their ids cannot be mixed. "
                "Encode both with the same one."
            )
    manifest = stored.manifest
    pad_id = manifest.packing.pad_id if manifest.packing else manifest.eos_id or 0
    return (_by_source(tokens, manifest, split) if is_single and by_source else streams), pad_id


def _by_source(tokens: TokenSplit, manifest: TokenManifest, split: str) -> dict[str, Windows]:
    sizes = {name: getattr(source, split).tokens for name, source in manifest.sources.items()}
    if len(sizes) > 1 and manifest.packing:
        raise TokenmillError(
            "A packed row holds documents of several sources, so weights cannot tell them apart. "
            "Encode each source into a folder of its own, and pass the list of folders."
        )
    if len(sizes) > 1 and (manifest.shuffle_seed is not None or manifest.appended_after):
        blocks = Blocks(tokens, len(sizes))
        return {name: ScatteredWindows(blocks, number, size) for number, (name, size) in enumerate(sizes.items())}
    starts = itertools.accumulate(sizes.values(), initial=0)
    return {name: Windows(tokens, start, size) for start, (name, size) in zip(starts, sizes.items(), strict=False)}


def _require_window(windows: Windows, seq_len: int, name: str) -> None:
    split = windows.split
    if split.pack_length and split.pack_length > seq_len:
        raise TokenmillError(
            f"{name} is packed into rows of up to {split.pack_length:,} tokens, which do not fit a seq_len of "
            f"{seq_len:,}. Leave seq_len out, or encode with --pack_length {seq_len}."
        )
    if not windows.count(seq_len):
        raise TokenmillError(
            f"{name} has {windows.tokens:,} tokens, which is less than one window of {seq_len:,}. "
            "Encode more text, or lower seq_len."
        )
