"""A `Chunk` is the part of an input that one worker reads at a time. It can read itself, in any process."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

import msgspec
import numpy as np

from ..storage.downloads import AHEAD_BYTES
from ..storage.network import MAX_REQUESTS, map_for
from .archives import cut_archive, open_members
from .batch import Batch
from .builder import BatchBuilder
from .hashing import random_keys
from .input_file import InputFile, group_sizes
from .readers import READERS, reader_of
from .source import Reading

MANY_FILES = 256
MAX_COUNTED_BYTES = 1 << 33  # whose newlines take a few seconds to count
UNKNOWN_LINES = -(1 << 62)  # which leaves each `line` of a chunk 0
_DENSE_KINDS = ("parquet", "tar", "zip")  # they hold more text than their size says
_turn = threading.Lock()

ReadStep = Callable[[Iterator[Batch]], Iterator[Batch]]
ChunkBytes = Callable[..., int]  # gives the size of a chunk from that of its input


@dataclass(frozen=True, kw_only=True)
class Chunk:
    """This is consecutive documents of one input. Where chunks are cut does not depend on the number of workers."""

    source: str = ""
    split: str = "train"  # or val, for held-out data that is named outright
    reading: Reading
    size: int  # in bytes, as near as can be told without reading it
    size_is_of_text: bool = True  # False where `size` says little about the amount of text, as for a compressed file
    first_file: int = 0  # its place in `Input.file_names`
    lines_before: int | None = 0  # in that file; None if only the chunks before this one can tell
    max_documents: int | None = None  # what the chunks before it have left of the source's limit
    steps: tuple[ReadStep, ...] = ()  # that leave documents out as they are read, such as duplicates

    def read(self) -> Iterator[Batch]:
        """Yield the chunk's documents in order, in batches as `BatchBuilder` makes them."""
        batches = self._read()
        for step in self.steps:
            batches = step(batches)
        return batches

    def _read(self) -> Iterator[Batch]:
        out = BatchBuilder(self.reading, self.max_documents)
        out.file = self.first_file
        for batch in itertools.chain(self.fill(out), out.finish()):
            yield replace(batch, source=self.source, split=self.split)
            if out.wanted == 0:
                return

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        """Put the documents into the builder, and yield the batches that it returns."""
        raise NotImplementedError

    def place(self, file: int, line: int) -> str:
        """Name a document of this chunk for a message, by its columns `file` and `line`."""
        raise NotImplementedError

    def prefetched(self) -> Self:
        """Return the same chunk, for this process to read soon. Any remote bytes are now on their way."""
        return self

    def with_step(self, step: ReadStep) -> Self:
        return replace(self, steps=(*self.steps, step))


@dataclass(frozen=True, kw_only=True)
class FileChunk(Chunk):
    """This is some whole files or members of an archive, or the documents that start in a `part` of one file."""

    files: list[InputFile]
    part: range | None = None
    needed: Sequence[range] = ()  # the bytes that reading the part takes, which are fetched ahead of a remote file

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        batches = self._read_files(out)
        return _in_turns(batches) if len(self.files) > MANY_FILES and not self.files[0].archives else batches

    def _read_files(self, out: BatchBuilder) -> Iterator[Batch]:
        files: Iterable[InputFile] = self.files
        if self.files[0].archives:
            files = open_members(files)
        elif any(file.stamp.is_remote for file in files):
            files = self._fetched_ahead()
        for out.file, file in enumerate(files, self.first_file):
            read = reader_of(file.kind).read
            yield from read(file, out, self.part) if self.part else read(file, out)

    def place(self, file: int, line: int) -> str:
        own = self.files[file - self.first_file]
        if self.lines_before is None and not READERS[own.kind].is_binary and self.part:
            return own.place(self.part.start, line)  # the part's first line is the one after that of its first byte
        return f"{own.path}, line {line:,}"

    def prefetched(self) -> Self:
        first = self._fetching(self.files[0])
        return replace(self, files=[first, *self.files[1:]]) if first.opener else self

    def _fetching(self, file: InputFile) -> InputFile:
        if file.opener or file.archives or not file.stamp.is_remote:
            return file
        return file.fetching(self.needed if self.part else [range(file.size)])

    def _fetched_ahead(self) -> Iterator[InputFile]:
        """Yield the files. While a remote one is read, those after it are on their way."""
        started: collections.deque[InputFile] = collections.deque()
        started_bytes = 0
        for file in self.files:
            started.append(self._fetching(file))
            started_bytes += file.size
            while len(started) > MAX_REQUESTS or started_bytes > AHEAD_BYTES:
                started_bytes -= started[0].size
                yield started.popleft()
        yield from started


def cut_files(files: list[InputFile], reading: Reading, size: int) -> list[FileChunk]:
    """Make chunks of about `size` bytes: parts of large files, and runs of small ones or of an archive's members."""
    large = [number for number, file in enumerate(files) if file.size > size and file.is_seekable and not file.archives]
    each = map_for(files[number].stamp.path for number in large)
    parts = dict(zip(large, each(lambda number: _cut_file(files[number], number, reading, size), large), strict=True))
    chunks: list[FileChunk] = []
    # Each file that is cut, and each archive, breaks the run of its neighbours.
    keys = [number if parts.get(number) else file.archives[:1] for number, file in enumerate(files)]
    first = 0
    for _, neighbours in itertools.groupby(keys):
        end = first + len(list(neighbours))
        chunks += parts.get(first) or _runs_of(files[first:end], first, reading, size)
        first = end
    return chunks


def _runs_of(files: list[InputFile], number: int, reading: Reading, size: int) -> Iterator[FileChunk]:
    """Yield chunks of whole files, which are numbered from `number`. They all lie in one archive, or in none."""
    if files[0].archives:
        runs = [
            ([entry for entry, _ in run], [file for _, own in run for file in own]) for run in cut_archive(files, size)
        ]
    else:
        runs = [(files[start:end],) * 2 for start, end in group_sizes([file.size for file in files], size)]
    for stored, own in runs:
        yield FileChunk(
            reading=reading,
            size=sum(file.size for file in stored),
            size_is_of_text=all(file.is_seekable and file.kind not in _DENSE_KINDS for file in stored),
            first_file=number,
            files=own,
        )
        number += len(own)


def _cut_file(file: InputFile, number: int, reading: Reading, size: int) -> list[FileChunk]:
    """Cut a file into chunks of about `size` bytes, or into none if it must be read from its start."""
    cut = getattr(reader_of(file.kind), "cut", None)
    return [
        FileChunk(
            reading=reading,
            size=text_bytes,
            first_file=number,
            lines_before=None if part.start and file.kind != "parquet" else 0,
            files=[file],
            part=part,
            needed=needed,
        )
        for part, text_bytes, needed in (cut(file, reading, size) if cut else ())
    ]


def _in_turns(batches: Iterator[Batch]) -> Iterator[Batch]:
    """Threads that read small files side by side pass the GIL to and fro at every system call, so they take turns."""
    while True:
        with _turn:
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


class LineCounter(msgspec.Struct):
    """This makes the `line` column count from the start of the file. Give it all batches of one input, in order.

    A chunk that starts inside a file counts from its own start, and its last tally says how many lines it passed.
    """

    before: int = 0  # the lines of the file before the current chunk
    passed: int = 0  # and up to its end

    def start(self, chunk: Chunk) -> None:
        """Call this before each chunk's batches."""
        self.before = self.passed = self.passed if chunk.lines_before is None else chunk.lines_before

    def apply(self, batch: Batch) -> Batch:
        self.passed += batch.tally.lines
        return batch.with_columns(line=np.maximum(batch["line"] + self.before, 0)) if self.before else batch


def spread_chunks(chunks: list[Chunk], count: int, seed: int) -> dict[int, Chunk]:
    """Choose `count` chunks, evenly spread from a seeded start. Return them by their numbers.

    One that starts inside a file has lost the chunks that tell its lines. In a local file that has a document on each
    line they are counted, as far as `MAX_COUNTED_BYTES`; otherwise they are unknown.
    """
    offset = int(random_keys(seed, "chunks", 0, 1)[0]) % max(len(chunks), 1)
    chosen = {
        number: chunks[number] for number in sorted({(each * len(chunks) + offset) // count for each in range(count)})
    }
    counted: dict[int, tuple[int, int]] = {}  # for each file, an offset and the lines before it
    room = MAX_COUNTED_BYTES
    for number, chunk in chosen.items():
        if chunk.lines_before is not None:
            continue
        lines = UNKNOWN_LINES
        if isinstance(chunk, FileChunk) and chunk.part and not (file := chunk.files[0]).stamp.is_remote:
            start, before = counted.get(chunk.first_file, (0, 0))
            has_lines = file.kind == "jsonl" or (file.kind == "text" and file.layout == "line")
            if has_lines and chunk.part.start - start <= room:
                room -= chunk.part.start - start
                before += sum(
                    int(np.count_nonzero(np.frombuffer(block, np.uint8) == 10))
                    for block in file.text(start, chunk.part.start)
                )
                counted[chunk.first_file] = chunk.part.start, before
                lines = before + 1
        chosen[number] = replace(chunk, lines_before=lines)
    return chosen
