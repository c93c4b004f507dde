"""Plan a run's work units from its arguments."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from ..storage.spec import fingerprint
from .batch import Tally
from .discovery import Exclusions, find_files
from .files import Stamp, inspect_file, require_unchanged
from .pieces import Piece, cut_file, group_sizes
from .spec import DatasetSplit, Files, Location, Source
from .units import Unit, read_unit

logger = logging.getLogger(__name__)
# Enough units to keep many workers busy to the end, each large enough that its work files cost little.
UNITS_PER_INPUT = 64
MIN_UNIT_BYTES, MAX_UNIT_BYTES = 1 << 18, 1 << 25
MAX_SMALL_UNITS = 1 << 16  # bounds the plan where a small sample is drawn from a huge input


@dataclass
class Input:
    """A source's training data, or the held-out data that it names outright."""

    all_units: list[Unit] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)
    remote: Any = None  # identifies what has no stamp
    is_repeatable: bool = True
    is_stream: bool = False
    file_kinds: Counter[str] = field(default_factory=Counter)

    @cached_property
    def units(self) -> list[Unit]:
        """Under max_documents, finding these reads text."""
        wanted = self.all_units and self.all_units[0].reading.max_documents
        return list(_first_documents(self.all_units, wanted)) if wanted else self.all_units

    @property
    def size(self) -> int:
        return sum(unit.size for unit in self.all_units)

    @property
    def identity(self) -> list[Any]:
        return [self.stamps, self.remote]

    @property
    def marks(self) -> list[str]:
        """Tell later whether an input was among these, under whatever path."""
        if self.remote is not None:
            return [fingerprint(self.identity)[:16]]
        return sorted({f"{stamp.digest}:{stamp.size}" for stamp in self.stamps})


@dataclass
class SourcePlan:
    source: Source
    train: Input
    validation: Input

    def describe(self, tally: Tally) -> dict[str, Any]:
        """What was read and skipped, for a manifest. Skips are logged too."""
        kinds = self.train.file_kinds + self.validation.file_kinds
        if tally.skipped_empty:
            logger.info("%s: skipped %s empty or blank document(s).", self.source.name, f"{tally.skipped_empty:,}")
        if tally.skipped_bad_records:
            count = f"{tally.skipped_bad_records:,}"
            logger.warning(
                "%s: skipped %s bad record(s). The first: %s.", self.source.name, count, tally.first_bad_record
            )
        return {
            "files": {kind: count for kind, count in sorted(kinds.items()) if kind not in ("binary", "empty")},
            "skipped": {
                "empty_documents": tally.skipped_empty,
                "bad_records": tally.skipped_bad_records,
                "binary_files": kinds["binary"],
                "empty_files": kinds["empty"],
            },
        }

    def require_documents(self, tally: Tally) -> None:
        if tally.documents:
            return
        if tally.skipped_bad_records:
            cause = f"all {tally.skipped_bad_records:,} records are bad (the first: {tally.first_bad_record})"
        else:
            cause = "it is empty, blank or binary throughout"
        location = self.source.train or self.source.validation
        where = location.name if isinstance(location, DatasetSplit) else ", ".join(_patterns(location)[:3])
        raise TokenmillError(f"{where} has no documents: {cause}. Check the path, --text_column and --sample_by.")


def require_inputs_unchanged(plans: list[SourcePlan]) -> None:
    for plan in plans:
        for stamp in (*plan.train.stamps, *plan.validation.stamps):
            require_unchanged(stamp)


def plan_corpus(
    sources: Sequence[Source],
    output_dir: Path,
    *,
    show_progress: bool,
    scratch: Path | None = None,
    with_validation: bool = True,
    max_unit_bytes: int = MAX_UNIT_BYTES,
) -> list[SourcePlan]:
    """Find each source's inputs and cut them into units. What tokenmill wrote in `output_dir` is never input."""
    planner = _Planner(show_progress, max_unit_bytes)
    exclusions = Exclusions(output_dir)
    held_out = [find_files(_patterns(source.validation), "validation_file", exclusions) for source in sources]
    exclusions = replace(exclusions, held_out=frozenset(os.path.realpath(path) for paths in held_out for path in paths))
    plans = []
    for source, validation_paths in zip(sources, held_out, strict=True):
        train_paths = find_files(_patterns(source.train), "train_file", exclusions)
        train = planner.plan(source, train_paths, source.train, False)
        validation = planner.plan(source, validation_paths, source.validation, True) if with_validation else Input()
        plans.append(SourcePlan(source, train, validation))
    return plans


def _patterns(location: Location | None) -> tuple[str, ...]:
    return location.patterns if isinstance(location, Files) else ()


class _Planner:
    def __init__(self, show_progress: bool, max_unit_bytes: int) -> None:
        self._show_progress, self._max_unit_bytes = show_progress, max_unit_bytes
        self._numbers = itertools.count()

    def plan(self, source: Source, paths: list[str], location: Location | None, is_validation: bool) -> Input:
        pieces: list[Piece]
        if isinstance(location, DatasetSplit):
            from .hub import open_dataset

            flag = "validation_split" if is_validation else "dataset_split"
            dataset = open_dataset(location, source.reading, show_progress=self._show_progress, flag=flag)
            planned, unit_bytes = Input([], dataset.stamps, dataset.identity), self._unit_bytes(dataset.size)
            planned.is_stream = location.streaming
            pieces = dataset.cut(unit_bytes)
        else:
            files = [inspect_file(path, source.reading) for path in paths]
            planned = Input([], [file.stamp for file in files], None, file_kinds=Counter(file.kind for file in files))
            _log_files(source.name + " (held out)" * is_validation, {file.path: file.kind for file in files})
            files = [file for file in files if file.kind not in ("binary", "empty")]
            unit_bytes = self._unit_bytes(sum(file.stamp.size for file in files))
            pieces = [piece for file in files for piece in cut_file(file, source.reading, unit_bytes)]
        groups = group_sizes([piece.size for piece in pieces], unit_bytes)
        planned.all_units = [
            Unit(next(self._numbers), source.name, source.reading, tuple(pieces[i:j]), is_validation) for i, j in groups
        ]
        return planned

    def _unit_bytes(self, total: int) -> int:
        wanted = min(max(total // UNITS_PER_INPUT, MIN_UNIT_BYTES), self._max_unit_bytes)
        return min(max(wanted, total // MAX_SMALL_UNITS), MAX_UNIT_BYTES)


def _first_documents(units: list[Unit], wanted: int) -> Iterator[Unit]:
    """Read ahead to where the wanted documents end, so that the units before it can run side by side."""
    for unit in units:
        limited = replace(unit, max_documents=wanted)
        yield limited
        if unit is not units[-1]:
            wanted -= sum(map(len, read_unit(limited)))
        if not wanted:
            return


def _log_files(name: str, kinds: dict[str, str]) -> None:
    by_type: Counter[str] = Counter()
    for path, kind in kinds.items():
        stem, suffix = os.path.splitext(path.lower())
        if kind not in ("binary", "empty"):
            inner = os.path.splitext(stem)[1] if suffix in (".gz", ".zst", ".bz2", ".xz") else ""
            by_type[f"{inner + suffix or 'unsuffixed'} as {kind}"] += 1
    if by_type:
        listing = ", ".join(f"{count:,} {label}" for label, count in by_type.most_common())
        logger.info("%s: reading %s file(s): %s.", name, f"{by_type.total():,}", listing)
    for skipped in ("binary", "empty"):
        if paths := [path for path, kind in kinds.items() if kind == skipped]:
            logger.warning("%s: skipped %s %s file(s), such as %s.", name, f"{len(paths):,}", skipped, paths[0])
