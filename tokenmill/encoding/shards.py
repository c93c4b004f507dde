"""Cut a split into shards, and write them."""

import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..executors.base import Advance, Task
from ..formats import FORMATS
from ..formats.bare import BinFormat, Shard
from ..formats.writing import write_shard
from ..kernels.ragged import Ragged
from ..storage.files import sync
from .delimiters import Delimiters
from .stretches import Stretch, cut_into


class ShardPlan(NamedTuple):
    split: str
    number: int | None  # None where the split is one file
    stretches: list[Stretch]


def plan_shards(
    split: str, stretches: list[Stretch], kind: BinFormat, shard_tokens: int | None, delimiters: int
) -> list[ShardPlan]:
    """A shard ends with the document that brings it to `shard_tokens`. An empty split has no files."""
    limit = shard_tokens or kind.max_shard_tokens
    groups = cut_into(stretches, limit, delimiters)
    if limit and kind.avoids_small_last_shard and len(groups) > 1:
        last_tokens = sum(stretch.tokens(delimiters) for stretch in groups[-1])
        groups[-2:] = [groups[-2] + groups[-1]] if last_tokens < limit // 2 else groups[-2:]
    return [ShardPlan(split, number if limit else None, group) for number, group in enumerate(groups)]


@dataclass(frozen=True)
class WriteShard(Task):
    staging: Path
    scratch: Path
    format: str
    dtype: str
    delimiters: Delimiters
    tokenizer_name: str
    has_spare_cores: bool

    def __call__(self, plan: ShardPlan, advance: Advance) -> dict[str, Any]:
        tokens = sum(stretch.tokens(self.delimiters.count) for stretch in plan.stretches)
        return self.write(plan.split, plan.number, plan.stretches, tokens, advance)

    def write(
        self, split: str, number: int | None, stretches: Iterable[Stretch], tokens: int, advance: Advance
    ) -> dict[str, Any]:
        """Returns the shard's entry in meta.json. Its files enter `staging` only once they are whole."""
        kind, dtype = FORMATS[self.format], np.dtype(self.dtype)

        def batches() -> Iterator[Ragged]:
            for stretch in stretches:
                for spans in stretch.read():
                    documents = self.delimiters.wrap(spans, dtype)
                    yield documents
                    advance(documents.values.nbytes)

        folder, name = Path(tempfile.mkdtemp(dir=self.scratch)), kind.shard_name(split, number)
        entry = write_shard(
            kind,
            Shard(folder / name, dtype, tokens, 0),
            batches(),
            folder,
            self.tokenizer_name,
            hash_aside=self.has_spare_cores and number is None,
        )
        (self.staging / name).parent.mkdir(exist_ok=True)
        for file in (entry, *entry["companions"]):
            sync(folder / file["path"])
            (folder / file["path"]).replace(self.staging / file["path"])
        return entry
