"""Resume a run whose ids go straight to the staged files: after each unit, note how far everything has come."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from ..storage.folder import Folder
from ..storage.manifests import SPLITS
from ..storage.output import CHECKPOINT_FILE, Output
from ..storage.work import read_sealed, write_sealed
from .select import Selected
from .shards import Positions, StreamWriter
from .spec import EncodeSpec

logger = logging.getLogger(__name__)


class Checkpoint(msgspec.Struct):
    units: int  # that are wholly written
    selected: dict[str, Selected]  # by source
    written: Positions


@dataclass(frozen=True)
class Staged:
    """The output so far, and a writer that stands at its end."""

    checkpoint: Checkpoint
    writer: StreamWriter
    path: Path
    key: str

    def note_unit(self) -> None:
        """One more unit is written."""
        self.checkpoint.units += 1
        self.checkpoint.written = self.writer.positions()
        write_sealed(self.path, self.checkpoint, self.key)


@contextlib.contextmanager
def resume(output: Output, key: str, spec: EncodeSpec, sources: list[str]) -> Iterator[Staged]:
    """What a stopped run with the same key had staged, or else nothing."""
    staging = Folder(output.staging)
    path = output.staging / CHECKPOINT_FILE
    checkpoint = read_sealed(path, Checkpoint, key)
    if checkpoint:
        with StreamWriter(spec, staging) as writer:
            if writer.resume(checkpoint.written):
                logger.info("Resuming: %s work unit(s) are already written.", f"{checkpoint.units:,}")
                yield Staged(checkpoint, writer, path, key)
                return
        logger.warning("What the stopped run had written is damaged, so it is written again.")
    elif path.exists():
        logger.info("Discarding unfinished work that is damaged, or from other inputs or arguments.")
    output.clear_staging()
    start = Checkpoint(0, selected={name: Selected() for name in sources}, written={split: [] for split in SPLITS})
    with StreamWriter(spec, staging) as writer:
        yield Staged(start, writer, path, key)
