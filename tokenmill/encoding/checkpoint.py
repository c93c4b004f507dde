"""Resume a run whose ids go straight to the staged files: after each chunk, note how far everything has come."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgspec

from ..storage.job import CHECKPOINT_FILE, Job
from ..storage.manifests import SPLITS
from ..storage.store import Store
from ..storage.work import read_sealed, write_sealed
from .origins import Extent, OriginWriter
from .select import Selected
from .shards import Listing, Positions, StreamWriter
from .spec import EncodeSpec
from .stream import LineCounters

logger = logging.getLogger(__name__)


class Checkpoint(msgspec.Struct):
    chunks: int  # that are wholly written
    selected: dict[str, Selected]  # by source
    lines: LineCounters
    shards: Positions
    origins: dict[str, Extent]
    finished_shards: Listing = {}  # the finished shards, where they are uploaded

    @classmethod
    def start(cls, sources: Iterable[str]) -> "Checkpoint":
        selected = {name: Selected() for name in sources}
        return cls(0, selected, lines={}, shards={split: [] for split in SPLITS}, origins={})


@dataclass(frozen=True)
class Staged:
    """The output so far, and writers that stand at its end."""

    so_far: Checkpoint
    shards: StreamWriter
    origins: OriginWriter
    staging: Store
    key: str

    def note_chunk(self) -> None:
        """One more chunk is written."""
        self.so_far.chunks += 1
        self.so_far.shards = self.shards.positions()
        self.so_far.origins = self.origins.extents()
        self.so_far.finished_shards = self.shards.finished_shards()
        write_sealed(self.staging, CHECKPOINT_FILE, self.so_far, self.key)
        self.shards.note_checkpoint()


@contextlib.contextmanager
def resume(output: Job, key: str, spec: EncodeSpec, sources: Iterable[str]) -> Iterator[Staged]:
    """What a stopped run with the same key had staged, or else nothing."""
    staging = output.staging
    checkpoint = read_sealed(staging, CHECKPOINT_FILE, Checkpoint, key)
    if checkpoint:
        with StreamWriter(spec, output) as shards, OriginWriter(staging, checkpoint.origins) as origins:
            if shards.resume(checkpoint.shards, checkpoint.finished_shards) and origins.extents() == checkpoint.origins:
                logger.info("Resuming: %s chunk(s) are already written.", f"{checkpoint.chunks:,}")
                yield Staged(checkpoint, shards, origins, staging, key)
                return
        logger.warning("What the stopped run had written is damaged, so it is written again.")
    elif staging.exists(CHECKPOINT_FILE):
        logger.info("Discarding unfinished work that is damaged, or from other inputs or arguments.")
    output.clear_staging()
    with StreamWriter(spec, output) as shards, OriginWriter(staging, {}) as origins:
        yield Staged(Checkpoint.start(sources), shards, origins, staging, key)
