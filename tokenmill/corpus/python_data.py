"""Plan what is passed as `dataset=`. An iterable is spooled to disk, so that it can be read again."""

import functools
import itertools
import math
import os
import sys
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import msgspec
import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Array, Ragged
from ..storage.store import Store, unique_name
from . import builder
from .batch import Batch, Tally
from .builder import BatchBuilder, Id, to_utf8, too_large
from .chunks import Chunk, ChunkBytes
from .extraction import Extractor
from .fields import UnreadableError, value_name
from .inputs import Input, LazyChunks
from .source import Reading

NAME = "dataset="  # in messages
FILE_NAME = "dataset"  # as a document's origin
_KINDS = "a datasets.Dataset, an IterableDataset or an iterable of str"


def _is_instance(data: object, module: str, class_name: str) -> bool:
    """Do as `isinstance` does, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), class_name, ()))


def require_documents_in(data: Any) -> None:
    """Refuse what would iterate as something other than documents: letters, keys or column names."""
    if isinstance(data, str | bytes | os.PathLike):
        remedy = "For files pass train_file, for a Hub dataset dataset_name, and for one document [text]"
    elif _is_instance(data, "datasets", "DatasetDict") or _is_instance(data, "datasets", "IterableDatasetDict"):
        remedy = f"Pass one of its splits ({', '.join(map(str, data))}), as in dataset=data[{next(iter(data), '')!r}]"
    elif isinstance(data, Mapping):
        remedy = 'Pass its texts, as in dataset=data["text"] or dataset=data.values()'
    elif hasattr(data, "columns"):
        remedy = 'Pass its column of text, as in dataset=data["text"]'
    elif isinstance(data, set | frozenset):
        remedy = "A set's order changes from run to run, so pass sorted(data)"
    elif callable(data) and not isinstance(data, Iterable):
        remedy = "Call it, and pass what it returns"
    elif not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
        remedy = "Pass the documents themselves"
    else:
        return
    raise TokenmillError(f"{NAME} takes {_KINDS}, not this {type(data).__name__}. {remedy}.")


def plan_python_data(data: Any, reading: Reading, chunk_bytes: ChunkBytes, scratch: Store | None) -> Input:
    """Plan a `Dataset` or an iterable. Without `scratch`, a temporary folder holds the spooled items."""
    # A transform makes its texts as they are asked for, so such a dataset is only an iterable.
    if _is_instance(data, "datasets", "Dataset") and data.format["type"] != "custom":
        from .hub_plan import plan_given_dataset  # `datasets` is slow to import

        return replace(plan_given_dataset(data, reading, chunk_bytes, NAME), file_names=[FILE_NAME])
    if _is_instance(data, "datasets", "IterableDataset"):
        data = data.with_format(None)
    folder = (scratch or Store(Path(tempfile.gettempdir()))) / f"spool-{unique_name()}"
    coming = _spool(data, reading, folder, chunk_bytes)
    spooled: list[Chunk | BaseException] = []

    def chunks() -> Iterator[Chunk]:
        """The iterable is gone through once, and no further than anyone has asked, so it may be endless."""
        for number in itertools.count():
            if number == len(spooled):
                try:
                    spooled.append(next(coming))
                except StopIteration:
                    return
                except BaseException as error:  # kept, since a generator that has raised looks like one that has ended
                    spooled.append(error)
            if isinstance(chunk := spooled[number], BaseException):
                raise chunk
            yield chunk

    if scratch is None:
        weakref.finalize(chunks, folder.clear)
    return Input(LazyChunks(chunks), remote=NAME, file_names=[FILE_NAME], is_repeatable=False)


def _spool(data: Any, reading: Reading, folder: Store, chunk_bytes: ChunkBytes) -> Iterator[Chunk]:
    out = BatchBuilder(reading, reading.max_documents)
    extractor = Extractor(reading)
    held: list[Batch] = []
    total = 0
    size = 0
    wanted = chunk_bytes(total)
    left = reading.max_documents or math.inf
    for number, item in enumerate(data, 1):
        try:
            text, document_id = _take(item, extractor)
        except UnreadableError as error:
            held += out.reject(functools.partial(_place, number), *error.args)
            continue
        if len(text or b"") > builder.MAX_DOCUMENT_BYTES:
            raise too_large(_place(number))
        held += out.add(text, number, document_id)
        size += len(text or b"") + 1
        if reading.max_documents and text and text.decode().strip() and not (left := left - 1):
            break
        if size >= wanted:
            yield SpooledChunk.of([*held, *out.finish()], reading, folder)
            held = []
            total += size
            size = 0
            wanted = chunk_bytes(total)
    if held := [*held, *out.finish()]:
        yield SpooledChunk.of(held, reading, folder)


def _place(number: int) -> str:
    return f"{NAME}, item {number:,}"


@dataclass(frozen=True, kw_only=True)
class SpooledChunk(Chunk):
    """These are batches that were read once, and are kept in a scratch file."""

    folder: Store
    name: str

    @classmethod
    def of(cls, batches: list[Batch], reading: Reading, folder: Store) -> Self:
        """Write the batches to a new file in the folder."""
        name = unique_name()
        stored = [(batch.tally, {key: _arrays(column) for key, column in batch.columns.items()}) for batch in batches]
        folder.write_bytes(name, msgspec.msgpack.encode(stored))
        return cls(reading=reading, size=sum(len(batch["text"].values) for batch in batches), folder=folder, name=name)

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        layout = list[tuple[Tally, dict[str, list[tuple[str, bytes]]]]]
        for tally, stored in msgspec.msgpack.decode(self.folder.read_bytes(self.name), type=layout):
            arrays = {key: [np.frombuffer(data, dtype).copy() for dtype, data in each] for key, each in stored.items()}
            yield Batch({key: Ragged(*each) if len(each) > 1 else each[0] for key, each in arrays.items()}, tally)

    def place(self, file: int, line: int) -> str:
        return _place(line)


def _arrays(column: Array | Ragged) -> list[tuple[str, memoryview]]:
    arrays = [column.values, column.offsets] if isinstance(column, Ragged) else [column]
    return [(array.dtype.str, array.data) for array in arrays]


def _take(item: Any, extractor: Extractor) -> tuple[bytes | None, Id]:
    """Return the text and the id of an item, which is a text or a record."""
    reading = extractor.reading
    if not isinstance(item, str) and _is_instance(item, "pyarrow", "Scalar"):
        item = item.as_py()
    if isinstance(item, Mapping):
        return extractor.take({key: None if _is_missing(value) else value for key, value in item.items()})
    if reading.is_conversations and not _is_missing(item):
        remedy = f'Give a dict for each conversation, as in {{"{reading.text_column}": ...}}'
        raise UnreadableError(f"the item is {value_name(item)}, not a dict", remedy)
    if not isinstance(item, str | bytes):
        if _is_missing(item):
            return b"", b""
        raise UnreadableError(f"the item is {value_name(item)}, not a str", "Give one str for each document")
    if not extractor.is_text_only:
        remedy = "Give a dict for each document, or leave out text_template, filters and id_column"
        raise UnreadableError("the item is text, which has no fields", remedy)
    text = item if isinstance(item, str) else item.decode(errors="surrogateescape")
    return to_utf8(text, reading.encoding_errors), b""


def _is_missing(value: Any) -> bool:
    """Say whether a value is None, or what pandas puts in its place."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"
