"""A `Chunk` is the part of an input that one worker reads at a time. It can read itself, in any process."""

import collections
import itertools
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import msgspec
import numpy as np
from msgspec import structs

from ..storage.downloads import AHEAD_BYTES, MIN_SPAN_BYTES, fetch_ranges
from ..storage.network import MAX_REQUESTS, thread_map
from . import builder
from .batch import Batch
from .builder import BatchBuilder
from .hashing import random_keys
from .input_file import HEAD_BYTES, SEARCH_BYTES, InputFile, group_sizes, read_stamped, unchanged
from .readers import READERS, reader_of
from .source import Reading

MANY_FILES = 256
MAX_COUNTED_BYTES = 1 << 33  # whose newlines take a few seconds to count
UNKNOWN_LINES = -(1 << 62)  # which leaves each `line` of a chunk 0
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
    """This is some whole files, or the documents that start in a `part` of one file's bytes."""

    files: tuple[InputFile, ...]
    part: range | None = None
    stored: tuple[range, ...] = ()  # the bytes of a remote file that reading the part takes

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        batches = self._read_files(out)
        return _in_turns(batches) if len(self.files) > MANY_FILES else batches

    def _read_files(self, out: BatchBuilder) -> Iterator[Batch]:
        files = self._fetched_ahead() if any(file.stamp.is_remote for file in self.files) else self.files
        for out.file, file in enumerate(files, self.first_file):
            read = reader_of(file.kind).read
            is_small = file.size <= min(HEAD_BYTES, builder.BATCH_BYTES) and not (self.part or file.stamp.is_remote)
            if is_small and file.is_seekable and not READERS[file.kind].is_binary:
                yield from read(structs.replace(file, content=read_stamped(file.stamp)), out)
                continue
            with unchanged(file.stamp):
                yield from read(file, out, self.part) if self.part else read(file, out)

    def place(self, file: int, line: int) -> str:
        own = self.files[file - self.first_file]
        if self.lines_before is None and not READERS[own.kind].is_binary and self.part:
            return own.place(self.part.start, line)  # the part's first line is the one after that of its first byte
        return f"{own.path}, line {line:,}"

    def prefetched(self) -> Self:
        return replace(self, files=(self._fetching(self.files[0]), *self.files[1:]))

    def _fetching(self, file: InputFile) -> InputFile:
        if file.ranges or file.opener or not file.stamp.is_remote:
            return file
        expected = self.stored if self.part else [range(file.size)]
        return structs.replace(file, ranges=fetch_ranges(file.stamp.path, file.size, expected))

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


def cut_files(files: dict[int, InputFile], reading: Reading, size: int) -> list[FileChunk]:
    """Make chunks of about `size` bytes of files, by their numbers: parts of large files, and runs of small ones."""
    large = [number for number, file in files.items() if file.size > size and file.is_seekable]
    each: Any = thread_map if any(files[number].stamp.is_remote for number in large) else map
    chunks = [
        chunk for own in each(lambda number: _cut_file(files[number], number, reading, size), large) for chunk in own
    ]
    whole = sorted(files.keys() - {chunk.first_file for chunk in chunks})
    for _, neighbours in itertools.groupby(enumerate(whole), lambda pair: pair[1] - pair[0]):
        numbers = [number for _, number in neighbours]
        for start, end in group_sizes([files[number].size for number in numbers], size):
            run = tuple(files[number] for number in numbers[start:end])
            chunks.append(
                FileChunk(
                    reading=reading,
                    size=sum(file.size for file in run),
                    size_is_of_text=all(file.is_seekable and file.kind != "parquet" for file in run),
                    first_file=numbers[start],
                    files=run,
                )
            )
    return sorted(chunks, key=lambda chunk: chunk.first_file)


def _cut_file(file: InputFile, number: int, reading: Reading, size: int) -> list[FileChunk]:
    """Cut a file into chunks of about `size` bytes, or into none if it must be read from its start."""
    cut = getattr(reader_of(file.kind), "cut", None)
    if cut is None:
        return []
    opened = structs.replace(file, ranges=fetch_ranges(file.stamp.path, file.size)) if file.stamp.is_remote else file
    sizes = dict(cut(opened, reading, size))
    stored: list[list[range]] = [[range(part.start, part.stop + 2 * SEARCH_BYTES)] for part in sizes]
    if file.kind == "parquet" and file.stamp.is_remote:
        footer = range(max(file.size - MIN_SPAN_BYTES, 0), file.size)
        needed = reader_of("parquet").stored_ranges(opened, reading, list(sizes), all_columns=False)
        stored = [[footer, *ranges] for ranges in needed]
    return [
        FileChunk(
            reading=reading,
            size=sizes[part],
            first_file=number,
            lines_before=None if part.start and file.kind != "parquet" else 0,
            files=(file,),
            part=part,
            stored=tuple(ranges),
        )
        for part, ranges in zip(sizes, stored, strict=True)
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
    """Makes the `line` column count from the start of the file. Give it all batches of one input, in order.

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
