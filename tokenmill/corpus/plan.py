"""Plan a run's work units from its arguments."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from ..arguments.checks import as_list
from ..arguments.data import Source, resolve_sources
from ..arguments.scripts import RunArguments, output_folder
from ..errors import TokenmillError
from ..storage.files import fingerprint
from .discovery import Exclusions, find_files
from .files import Stamp, inspect_file, require_unchanged
from .pieces import Piece, cut_file, group_sizes
from .records import Tally
from .units import Unit, read_unit

logger = logging.getLogger(__name__)
# Enough units to keep many workers busy to the end, each large enough that its work files cost little.
UNITS_PER_INPUT = 64
MIN_UNIT_BYTES, MAX_UNIT_BYTES = 1 << 18, 1 << 25
MAX_SMALL_UNITS = 1 << 16  # bounds the plan where a small sample is drawn from a huge input
_READING_FIELDS = {"text_column", "delimiter", "document_separator", "text_encoding", "on_bad_record", "max_documents"}


@dataclass
class Input:
    """A source's training data, or the held-out data that it names outright."""

    all_units: list[Unit] = field(default_factory=list)
    stamps: list[Stamp] = field(default_factory=list)
    remote: Any = None  # identifies what has no stamp
    file_kinds: Counter[str] = field(default_factory=Counter)

    @cached_property
    def units(self) -> list[Unit]:
        """Under max_documents, finding these reads text."""
        wanted = self.all_units and self.all_units[0].source.max_documents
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

    @property
    def reading(self) -> dict[str, Any]:
        """The arguments that decide which documents come out of the inputs."""
        settings = {name: value for name, value in asdict(self.source).items() if name in _READING_FIELDS}
        return settings | {"name": self.source.name, "sample_by": self.source.sample_by or "line"}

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
        where = self.source.dataset_name or ", ".join(
            as_list(self.source.train_file or self.source.validation_file)[:3]
        )
        raise TokenmillError(f"{where} has no documents: {cause}. Check the path, --text_column and --sample_by.")


def require_inputs_unchanged(plans: list[SourcePlan]) -> None:
    for plan in plans:
        for stamp in (*plan.train.stamps, *plan.validation.stamps):
            require_unchanged(stamp)


def plan_corpus(
    arguments: RunArguments, *, with_validation: bool = True, max_unit_bytes: int = MAX_UNIT_BYTES
) -> list[SourcePlan]:
    planner = _Planner(arguments, max_unit_bytes)
    sources = resolve_sources(arguments)
    exclusions = Exclusions(output_folder(arguments))
    held_out = [find_files(as_list(source.validation_file), "validation_file", exclusions) for source in sources]
    exclusions = replace(exclusions, held_out=frozenset(os.path.realpath(path) for paths in held_out for path in paths))
    plans = []
    for source, validation_paths in zip(sources, held_out, strict=True):
        train_paths = find_files(as_list(source.train_file), "train_file", exclusions)
        train = planner.plan(source, train_paths, source.dataset_name and (source.dataset_split or "train"), False)
        validation = (
            planner.plan(source, validation_paths, source.validation_split, True) if with_validation else Input()
        )
        plans.append(SourcePlan(source, train, validation))
    return plans


class _Planner:
    def __init__(self, arguments: RunArguments, max_unit_bytes: int) -> None:
        self._show_progress, self._max_unit_bytes = arguments.show_progress, max_unit_bytes
        self._numbers = itertools.count()

    def plan(self, source: Source, paths: list[str], split: str | None, is_validation: bool) -> Input:
        pieces: list[Piece]
        if split:
            from .hub import open_dataset

            dataset = open_dataset(source, split, show_progress=self._show_progress)
            planned, unit_bytes = Input([], dataset.stamps, dataset.identity), self._unit_bytes(dataset.size)
            pieces = dataset.cut(unit_bytes)
        else:
            files = [inspect_file(path, source) for path in paths]
            planned = Input([], [file.stamp for file in files], None, Counter(file.kind for file in files))
            _log_files(source.name + " (held out)" * is_validation, {file.path: file.kind for file in files})
            files = [file for file in files if file.kind not in ("binary", "empty")]
            unit_bytes = self._unit_bytes(sum(file.stamp.size for file in files))
            pieces = [piece for file in files for piece in cut_file(file, source, unit_bytes)]
        groups = group_sizes([piece.size for piece in pieces], unit_bytes)
        # A unit may travel to another machine, which needs no list of all the files.
        brief = replace(source, train_file=None, validation_file=as_list(source.validation_file)[:1] or None)
        planned.all_units = [Unit(next(self._numbers), brief, tuple(pieces[i:j]), is_validation) for i, j in groups]
        return planned

    def _unit_bytes(self, total: int) -> int:
        wanted = min(max(total // UNITS_PER_INPUT, MIN_UNIT_BYTES), self._max_unit_bytes)
        return min(max(wanted, total // MAX_SMALL_UNITS), MAX_UNIT_BYTES)


def _first_documents(units: list[Unit], wanted: int) -> Iterator[Unit]:
    """Read ahead to where the wanted documents end, so that the units before it can run side by side."""
    for unit in units:
        limited, tally = replace(unit, max_documents=wanted), Tally()
        if unit is not units[-1]:
            for _ in read_unit(limited, tally):
                pass
        yield limited
        if (wanted := wanted - tally.documents) == 0:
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
