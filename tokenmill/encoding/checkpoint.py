"""Resume a run whose ids go straight to the staged files: after each unit, note how far everything has come."""

import contextlib
import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..storage.folder import Folder
from ..storage.manifests import SPLITS
from ..storage.output import CHECKPOINT_FILE, Output
from ..storage.work import read_sealed, write_sealed
from .origins import Extent, OriginWriter
from .select import Selected
from .shards import Positions, StreamWriter
from .spec import EncodeSpec
from .stream import LineCounters

logger = logging.getLogger(__name__)


class Checkpoint(msgspec.Struct):
    units: int  # that are wholly written
    selected: dict[str, Selected]  # by source
    lines: LineCounters
    shards: Positions
    origins: dict[str, Extent]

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
    path: Path
    key: str

    def note_unit(self) -> None:
        """One more unit is written."""
        self.so_far.units += 1
        self.so_far.shards = self.shards.positions()
        self.so_far.origins = self.origins.extents()
        write_sealed(self.path, self.so_far, self.key)


@contextlib.contextmanager
def resume(output: Output, key: str, spec: EncodeSpec, sources: Iterable[str]) -> Iterator[Staged]:
    """What a stopped run with the same key had staged, or else nothing."""
    staging = Folder(output.staging)
    path = output.staging / CHECKPOINT_FILE
    checkpoint = read_sealed(path, Checkpoint, key)
    if checkpoint:
        with StreamWriter(spec, staging) as shards, OriginWriter(staging, checkpoint.origins) as origins:
            if shards.resume(checkpoint.shards) and origins.extents() == checkpoint.origins:
                logger.info("Resuming: %s work unit(s) are already written.", f"{checkpoint.units:,}")
                yield Staged(checkpoint, shards, origins, path, key)
                return
        logger.warning("What the stopped run had written is damaged, so it is written again.")
    elif path.exists():
        logger.info("Discarding unfinished work that is damaged, or from other inputs or arguments.")
    output.clear_staging()
    with StreamWriter(spec, staging) as shards, OriginWriter(staging, {}) as origins:
        yield Staged(Checkpoint.start(sources), shards, origins, path, key)
