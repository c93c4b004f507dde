"""Plan a run: find each source's inputs, and cut them into chunks."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..storage.locations import Location, is_url
from ..storage.store import Store
from ..storage.threads import thread_map
from . import python_data
from .archives import list_archive
from .chunks import Chunk
from .detection import ARCHIVE_KINDS
from .discovery import Exclusions, find_files
from .fetching import cut_remote
from .files import SKIPPED_KINDS, InputFile, inspect_file
from .filesystem import Stamp, absolute_paths, is_folder, real_path
from .inputs import Input, SourcePlan, patterns_of
from .origins import as_path, relative_names, storable
from .pieces import FilePiece, Piece, cut_file, group_sizes
from .plannable import Plannable
from .spec import DatasetSplit, InputSpec, PythonData, Source
from .summary import DATASET, log_files, refuse_idle_arguments

# Enough chunks to keep many workers busy to the end, each large enough that its work files cost little.
CHUNKS_PER_INPUT = 64
MIN_CHUNK_BYTES = 1 << 18
MAX_CHUNK_BYTES = 1 << 25
COSTLY_CHUNK_BYTES = 1 << 23
MAX_SMALL_CHUNKS = 1 << 16  # bounds the plan where a small sample is drawn from a huge input


def plan_corpus(
    sources: Sequence[Source],
    output_dir: Location,
    *,
    show_progress: bool,
    with_validation: bool = True,
    max_chunk_bytes: int = MAX_CHUNK_BYTES,
    scratch: Store | None = None,
) -> list[SourcePlan]:
    """Find each source's inputs and cut them into chunks. What tokenmill wrote in `output_dir` is never input.

    An iterable is spooled under `scratch`, which is made when its first chunk is asked for, and which all workers
    must see. The caller deletes it. The default is a temporary folder that lasts as long as the plan.
    """
    exclusions = Exclusions(output_dir)
    held_out = [find_files(patterns_of(source.validation), "validation_file", exclusions) for source in sources]
    exclusions = replace(exclusions, held_out=frozenset(real_path(path) for paths in held_out for path in paths))
    plans = []
    for source, validation_paths in zip(sources, held_out, strict=True):
        planner = _Planner(source, show_progress=show_progress, max_chunk_bytes=max_chunk_bytes, scratch=scratch)
        train = planner.plan(source.train, find_files(patterns_of(source.train), "train_file", exclusions))
        validation = Input()
        if with_validation:
            validation = replace(planner, is_validation=True).plan(source.validation, validation_paths)
        plans.append(SourcePlan(source, train, validation))
    if with_validation or not any(held_out):  # or an argument may be meant for files that were not looked at
        refuse_idle_arguments((plan.source.reading, _kinds_of(plan)) for plan in plans)
    return plans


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
    max_chunk_bytes: int
    scratch: Store | None
    is_validation: bool = False

    def plan(self, location: InputSpec | None, paths: list[str]) -> Input:
        """`paths` are the files that the location's patterns have matched."""
        if isinstance(location, DatasetSplit):
            return self._plan_named_dataset(location)
        if isinstance(location, PythonData):
            return self._plan_python_data(location.data)
        return self._plan_files(paths, patterns_of(location))

    def _plan_files(self, paths: list[str], patterns: tuple[str, ...]) -> Input:
        reading = self.source.reading
        each: Any = thread_map if any(map(is_url, paths)) else map
        both_paths = zip(paths, absolute_paths(paths), strict=True)
        on_disk: list[InputFile] = list(each(lambda pair: inspect_file(pair[0], reading, pair[1]), both_paths))
        archives = {file.path: list_archive(file, reading) for file in on_disk if file.kind in ARCHIVE_KINDS}
        files: list[InputFile] = []
        for file in on_disk:
            files += archives[file.path].files() if file.path in archives else [file]
        log_files(self.source.name + " (held out)" * self.is_validation, files, reading)
        chunk_bytes = self._chunk_bytes(sum(file.size for file in files if file.kind not in SKIPPED_KINDS))

        def cut(numbered: tuple[InputFile, int]) -> list[FilePiece]:
            return (cut_remote if numbered[0].stamp.is_remote else cut_file)(*numbered, reading, chunk_bytes)

        stamps = [file.stamp for file in on_disk]
        pieces: list[Piece] = []
        names: list[str] = []
        plain: list[tuple[InputFile, int]] = []
        for file, name in zip(on_disk, _names_of(stamps, patterns), strict=True):
            if archive := archives.get(file.path):
                pieces += archive.cut(len(names), chunk_bytes)
                members = (member for member in archive.files() if member.kind not in SKIPPED_KINDS)
                names += (storable(name + member.path.removeprefix(file.path)) for member in members)
            elif file.kind not in SKIPPED_KINDS:
                plain.append((file, len(names)))
                names.append(storable(name))
        for own in each(cut, plain):
            pieces += own
        pieces.sort(key=lambda piece: piece.file_number)
        kinds = Counter(file.kind for file in files)
        return self._input(pieces, chunk_bytes, stamps=stamps, file_names=names, file_kinds=kinds)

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
        spool = python_data.Spool(data, self.source.reading, self.scratch, self._chunk_bytes)
        chunks = _SpooledChunks(spool, self._chunk([]))
        return Input(chunks, remote=python_data.NAME, file_names=[python_data.FILE_NAME], is_repeatable=False)

    def _dataset_input(self, dataset: Plannable, *, is_stream: bool = False) -> Input:
        needs_download = is_stream or dataset.is_remote
        chunk_bytes = self._chunk_bytes(dataset.size)
        if needs_download:  # a reader that stops early has then fetched little that it does not use
            chunk_bytes = replace(self, max_chunk_bytes=COSTLY_CHUNK_BYTES)._chunk_bytes(dataset.size)
        return self._input(
            dataset.cut(chunk_bytes),
            0 if needs_download else chunk_bytes,
            stamps=dataset.stamps,
            remote=dataset.identity,
            file_names=dataset.file_names,
            is_stream=is_stream,
            needs_download=needs_download,
            size_is_of_text=dataset.size_is_of_text,
        )

    def _input(self, pieces: list[Piece], chunk_bytes: int, **identity: Any) -> Input:
        sizes = [piece.size for piece in pieces]
        chunks = [self._chunk(pieces[start:end]) for start, end in group_sizes(sizes, chunk_bytes)]
        return Input(chunks, sum(sizes), **identity)

    def _chunk(self, pieces: list[Piece]) -> Chunk:
        return Chunk(self.source.name, self.source.reading, tuple(pieces), self.is_validation)

    def _chunk_bytes(self, total: int) -> int:
        wanted = min(max(total // CHUNKS_PER_INPUT, MIN_CHUNK_BYTES), self.max_chunk_bytes)
        return min(max(wanted, total // MAX_SMALL_CHUNKS), MAX_CHUNK_BYTES)


@dataclass(frozen=True)
class _SpooledChunks:
    spool: python_data.Spool
    template: Chunk

    def __iter__(self) -> Iterator[Chunk]:
        return (replace(self.template, pieces=(piece,)) for piece in self.spool)
