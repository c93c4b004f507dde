"""Plan a run: find each source's inputs, and cut them into work units."""

import logging
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import Setting, TokenmillError
from ..storage.folder import Folder
from ..storage.locations import Location as Place
from ..storage.locations import is_url, shown
from ..storage.remote.overlap import for_each, side_by_side
from ..storage.spec import fingerprint
from . import python_data
from .archives import list_archive
from .batch import Tally
from .detection import ARCHIVE_KINDS
from .discovery import Exclusions, find_files
from .fetching import cut_remote
from .files import SKIPPED_KINDS, InputFile, inspect_file
from .filesystem import Stamp, absolute_paths, is_folder, real_path, require_local_unchanged, require_unchanged
from .origins import as_path, relative_names, storable
from .pieces import FilePiece, Piece, cut_file, group_sizes
from .plannable import Plannable
from .spec import DatasetSplit, Files, Location, PythonData, Source
from .summary import DATASET, log_files, refuse_idle_arguments
from .units import Unit, read_unit

logger = logging.getLogger(__name__)
# Enough units to keep many workers busy to the end, each large enough that its work files cost little.
UNITS_PER_INPUT = 64
MIN_UNIT_BYTES = 1 << 18
MAX_UNIT_BYTES = 1 << 25
COSTLY_UNIT_BYTES = 1 << 23
MAX_SMALL_UNITS = 1 << 16  # bounds the plan where a small sample is drawn from a huge input


@dataclass
class Input:
    """A source's training data, or the held-out data that it names outright."""

    planned: Iterable[Unit] = field(default_factory=list)  # before max_documents
    size: int = 0  # of all those units; 0 where it is unknown
    stamps: list[Stamp] = field(default_factory=list)
    remote: Any = None  # identifies what has no stamp
    file_names: list[str] = field(default_factory=list)  # what a batch's `file` column points to; never absolute
    file_kinds: Counter[str] = field(default_factory=Counter)
    is_repeatable: bool = True  # False for an iterable: nothing tells whether another run would get the same data
    is_stream: bool = False  # a streamed `dataset_name`
    is_costly: bool = False  # that, or one that must be downloaded: under a budget, it is never read whole
    size_is_of_text: bool = False

    @cached_property
    def units(self) -> Iterable[Unit]:
        """In order, as often as wanted. A list, unless the input is not repeatable: then there may be no end.

        Under max_documents, finding them reads text.
        """
        return list(_first_documents(self.planned)) if isinstance(self.planned, list) else self.planned

    def estimate_text_bytes(self, measure: Callable[[Unit], int]) -> int:
        """From its size, and unless that says enough, from what `measure` finds in its first unit."""
        first = next(iter(self.units), None)
        if first is None or (self.size_is_of_text and not first.reading.filters):
            return self.size
        return measure(first) * self.size // max(first.size, 1)

    @property
    def key_stamps(self) -> list[Stamp]:
        return [stamp.for_key() for stamp in self.stamps]

    @cached_property
    def identity(self) -> str:
        """Differs whenever the data does, if the input is repeatable."""
        return fingerprint([self.key_stamps, self.remote])

    @property
    def marks(self) -> list[str]:
        """Tell later whether an input was among these, under whatever path."""
        if self.remote is not None:
            return [self.identity[:16]]
        return sorted({f"{stamp.digest}:{stamp.size}" for stamp in self.stamps})


@dataclass
class SourcePlan:
    source: Source
    train: Input
    validation: Input

    def describe(self, tally: Tally) -> dict[str, Any]:
        """What was read, skipped and repaired, for a manifest. Skips and repairs are logged too."""
        name = self.source.name
        if tally.skipped_empty:
            logger.info("%s: skipped %s empty or blank document(s).", name, f"{tally.skipped_empty:,}")
        if tally.skipped_bad_records:
            count = f"{tally.skipped_bad_records:,}"
            logger.warning("%s: skipped %s bad record(s). The first: %s.", name, count, tally.first_bad_record)
        if tally.repaired_documents:
            message = "%s: repaired invalid text in %s document(s), by --encoding_errors %s."
            logger.warning(message, name, f"{tally.repaired_documents:,}", self.source.reading.encoding_errors)
        kinds = self.train.file_kinds + self.validation.file_kinds
        skipped = {
            "empty_documents": tally.skipped_empty,
            "bad_records": tally.skipped_bad_records,
            "binary_files": kinds["binary"],
            "empty_files": kinds["empty"],
        }
        if self.source.reading.filters:
            skipped["filtered"] = tally.skipped_filtered
            logger.info("%s: --filters left out %s record(s).", name, f"{tally.skipped_filtered:,}")
        if kinds["link"]:
            skipped["links"] = kinds["link"]
        return {
            "files": {kind: count for kind, count in sorted(kinds.items()) if kind not in SKIPPED_KINDS},
            "skipped": skipped,
            "repaired_documents": tally.repaired_documents,
        }

    def require_documents(self, tally: Tally) -> None:
        if tally.documents:
            return
        if tally.skipped_filtered and not tally.skipped_bad_records:
            count = f"{tally.skipped_filtered:,}"
            raise TokenmillError(f"{self.source.name} has no documents: --filters left out {count}. Loosen them.")
        if tally.skipped_bad_records:
            cause = f"all {tally.skipped_bad_records:,} records are bad (the first: {tally.first_bad_record})"
        else:
            cause = "it is empty, blank or binary throughout"
        location = self.source.train or self.source.validation
        if isinstance(location, PythonData):
            raise TokenmillError(f"{python_data.NAME} has no documents: {cause}. A generator can be used only once.")
        where = location.name if isinstance(location, DatasetSplit) else ", ".join(map(shown, _patterns(location)[:3]))
        raise TokenmillError(
            f"{where} has no documents: {cause}",
            "Check that it is the right input",
            Setting("text_column", clause="with another field"),
            Setting("sample_by", clause="if it is plain text"),
        )


def require_inputs_unchanged(plans: list[SourcePlan]) -> None:
    stamps = [stamp for plan in plans for stamp in (*plan.train.stamps, *plan.validation.stamps)]
    for stamp in stamps:
        require_local_unchanged(stamp)
    for_each(require_unchanged, (stamp for stamp in stamps if stamp.is_remote))


def plan_corpus(
    sources: Sequence[Source],
    output_dir: Place,
    *,
    show_progress: bool,
    with_validation: bool = True,
    max_unit_bytes: int = MAX_UNIT_BYTES,
    scratch: Folder | None = None,
) -> list[SourcePlan]:
    """Find each source's inputs and cut them into units. What tokenmill wrote in `output_dir` is never input.

    An iterable is spooled under `scratch`, which is made when its first unit is asked for, and which all workers
    must see. The caller deletes it. The default is a temporary folder that lasts as long as the plan.
    """
    exclusions = Exclusions(output_dir)
    held_out = [find_files(_patterns(source.validation), "validation_file", exclusions) for source in sources]
    exclusions = replace(exclusions, held_out=frozenset(real_path(path) for paths in held_out for path in paths))
    plans = []
    for source, validation_paths in zip(sources, held_out, strict=True):
        planner = _Planner(source, show_progress=show_progress, max_unit_bytes=max_unit_bytes, scratch=scratch)
        train = planner.plan(source.train, find_files(_patterns(source.train), "train_file", exclusions))
        validation = Input()
        if with_validation:
            validation = replace(planner, is_validation=True).plan(source.validation, validation_paths)
        plans.append(SourcePlan(source, train, validation))
    if with_validation or not any(held_out):  # or an argument may be meant for files that were not looked at
        refuse_idle_arguments((plan.source.reading, _kinds_of(plan)) for plan in plans)
    return plans


def _patterns(location: Location | None) -> tuple[str, ...]:
    return location.patterns if isinstance(location, Files) else ()


def _names_of(stamps: list[Stamp], patterns: tuple[str, ...]) -> list[str]:
    """For origins. A store's files are named as they would be on a disk."""
    folders = absolute_paths([path for path in map(os.path.expanduser, patterns) if is_folder(path)])
    paths = [as_path(stamp.path) if stamp.is_remote else stamp.path for stamp in stamps]
    named = {as_path(pattern) for pattern in patterns if is_url(pattern)}.difference(paths)
    folders += [folder for folder in named if any(path.startswith(folder + os.sep) for path in paths)]
    return relative_names(paths, folders)


def _kinds_of(plan: SourcePlan) -> set[str]:
    kinds = {*plan.train.file_kinds, *plan.validation.file_kinds}
    if isinstance(plan.source.train, DatasetSplit | PythonData):
        kinds.add(DATASET)
    return kinds


@dataclass(frozen=True)
class _Planner:
    """Plans one of a source's two inputs."""

    source: Source
    show_progress: bool
    max_unit_bytes: int
    scratch: Folder | None
    is_validation: bool = False

    def plan(self, location: Location | None, paths: list[str]) -> Input:
        """`paths` are the files that the location's patterns have matched."""
        if isinstance(location, DatasetSplit):
            return self._plan_named_dataset(location)
        if isinstance(location, PythonData):
            return self._plan_python_data(location.data)
        return self._plan_files(paths, _patterns(location))

    def _plan_files(self, paths: list[str], patterns: tuple[str, ...]) -> Input:
        reading = self.source.reading
        each: Any = side_by_side if any(map(is_url, paths)) else map
        both_paths = zip(paths, absolute_paths(paths), strict=True)
        on_disk: list[InputFile] = list(each(lambda pair: inspect_file(pair[0], reading, pair[1]), both_paths))
        archives = {file.path: list_archive(file, reading) for file in on_disk if file.kind in ARCHIVE_KINDS}
        files: list[InputFile] = []
        for file in on_disk:
            files += archives[file.path].files() if file.path in archives else [file]
        log_files(self.source.name + " (held out)" * self.is_validation, files, reading)
        unit_bytes = self._unit_bytes(sum(file.size for file in files if file.kind not in SKIPPED_KINDS))

        def cut(numbered: tuple[InputFile, int]) -> list[FilePiece]:
            return (cut_remote if numbered[0].stamp.is_remote else cut_file)(*numbered, reading, unit_bytes)

        stamps = [file.stamp for file in on_disk]
        pieces: list[Piece] = []
        names: list[str] = []
        plain: list[tuple[InputFile, int]] = []
        for file, name in zip(on_disk, _names_of(stamps, patterns), strict=True):
            if archive := archives.get(file.path):
                pieces += archive.cut(len(names), unit_bytes)
                members = (member for member in archive.files() if member.kind not in SKIPPED_KINDS)
                names += (storable(name + member.path.removeprefix(file.path)) for member in members)
            elif file.kind not in SKIPPED_KINDS:
                plain.append((file, len(names)))
                names.append(storable(name))
        for own in each(cut, plain):
            pieces += own
        pieces.sort(key=lambda piece: piece.file_number)
        kinds = Counter(file.kind for file in files)
        return self._input(pieces, unit_bytes, stamps=stamps, file_names=names, file_kinds=kinds)

    def _plan_named_dataset(self, location: DatasetSplit) -> Input:
        from .hub import open_dataset  # `datasets` is slow to import

        flag = "validation_split" if self.is_validation else "dataset_split"
        dataset = open_dataset(location, self.source.reading, show_progress=self.show_progress, flag=flag)
        return self._dataset_input(dataset, is_stream=location.streaming)

    def _plan_python_data(self, data: Any) -> Input:
        # A transform makes its texts as they are asked for, so such a dataset is only an iterable.
        if python_data.is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
            from .arrow_dataset import given_dataset

            return self._dataset_input(given_dataset(data, self.source.reading))
        spool = python_data.Spool(data, self.source.reading, self.scratch, self._unit_bytes)
        units = _SpooledUnits(spool, self._unit([]))
        return Input(units, remote=python_data.NAME, file_names=[python_data.FILE_NAME], is_repeatable=False)

    def _dataset_input(self, dataset: Plannable, *, is_stream: bool = False) -> Input:
        is_costly = is_stream or dataset.is_remote
        unit_bytes = self._unit_bytes(dataset.size)
        if is_costly:  # a reader that stops early has then fetched little that it does not use
            unit_bytes = replace(self, max_unit_bytes=COSTLY_UNIT_BYTES)._unit_bytes(dataset.size)
        return self._input(
            dataset.cut(unit_bytes),
            0 if is_costly else unit_bytes,
            stamps=dataset.stamps,
            remote=dataset.identity,
            file_names=dataset.file_names,
            is_stream=is_stream,
            is_costly=is_costly,
            size_is_of_text=dataset.size_is_of_text,
        )

    def _input(self, pieces: list[Piece], unit_bytes: int, **identity: Any) -> Input:
        sizes = [piece.size for piece in pieces]
        units = [self._unit(pieces[start:end]) for start, end in group_sizes(sizes, unit_bytes)]
        return Input(units, sum(sizes), **identity)

    def _unit(self, pieces: list[Piece]) -> Unit:
        return Unit(self.source.name, self.source.reading, tuple(pieces), self.is_validation)

    def _unit_bytes(self, total: int) -> int:
        wanted = min(max(total // UNITS_PER_INPUT, MIN_UNIT_BYTES), self.max_unit_bytes)
        return min(max(wanted, total // MAX_SMALL_UNITS), MAX_UNIT_BYTES)


@dataclass(frozen=True)
class _SpooledUnits:
    spool: python_data.Spool
    template: Unit

    def __iter__(self) -> Iterator[Unit]:
        return (replace(self.template, pieces=(piece,)) for piece in self.spool)


def _first_documents(units: list[Unit]) -> Iterator[Unit]:
    """Read ahead to where `max_documents` ends, so that the units before that can run side by side."""
    wanted = units[0].reading.max_documents if units else None
    if wanted is None:
        yield from units
        return
    for unit in units:
        limited = replace(unit, max_documents=wanted)
        yield limited
        if unit is not units[-1]:
            wanted -= sum(map(len, read_unit(limited)))
        if not wanted:
            return
