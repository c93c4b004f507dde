"""What is passed as `dataset=`: tell what it is, and spool an iterable to disk so that it can be read again.

A `datasets.Dataset` needs no spooling: see `arrow_dataset`.
"""

import functools
import math
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from ..errors import Setting, TokenmillError
from ..storage.store import Store, unique_name
from . import records
from .extraction import Extractor
from .fields import UnreadableError, value_name
from .records import (
    LEFT_OUT,
    REPAIR_REMEDY,
    BadRecord,
    Document,
    Id,
    Record,
    Repaired,
    repair,
    to_utf8,
    too_large,
)
from .spec import Reading

NAME = "dataset="  # in messages
FILE_NAME = "dataset"  # as a document's origin
_KINDS = "a datasets.Dataset, an IterableDataset or an iterable of str"


def is_instance(data: object, module: str, class_name: str) -> bool:
    """`isinstance`, without importing a library that the user has not."""
    return isinstance(data, getattr(sys.modules.get(module), class_name, ()))


def require_documents_in(data: Any) -> None:
    """Refuse what would iterate as something other than documents: letters, keys or column names."""
    if isinstance(data, str | bytes | os.PathLike):
        remedy = "For files pass train_file, for a Hub dataset dataset_name, and for one document [text]"
    elif is_instance(data, "datasets", "DatasetDict") or is_instance(data, "datasets", "IterableDatasetDict"):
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


class _Bad(msgspec.Struct, tag=True):
    problem: str
    remedy: str | Setting = "Mend it"


class _Marked(msgspec.Struct, tag=True):
    """A document of which more than its text is known."""

    text: bytes
    id: bytes
    id_is_integer: bool
    is_repaired: bool
    is_left_out: bool

    @classmethod
    def of(cls, text: bytes, document_id: Id) -> "_Marked":
        return cls(
            text=bytes(text),
            id=b"%d" % document_id if isinstance(document_id, int) else document_id,
            id_is_integer=isinstance(document_id, int),
            is_repaired=isinstance(text, Repaired),
            is_left_out=text is LEFT_OUT,
        )

    def document(self, line: int) -> Document:
        text = Repaired(self.text) if self.is_repaired else self.text
        return Document(LEFT_OUT if self.is_left_out else text, line, int(self.id) if self.id_is_integer else self.id)


_Item = bytes | _Bad | _Marked


@dataclass(frozen=True)
class SpooledPiece:
    """Consecutive items of an iterable, in a scratch file."""

    folder: Store
    name: str
    size: int
    first_item: int
    size_is_of_text = True
    file_number = 0
    counts_from_its_start = False

    def read(self, reading: Reading) -> Iterator[Record]:
        items = msgspec.msgpack.decode(self.folder.read_bytes(self.name), type=list[_Item])
        for number, item in enumerate(items, self.first_item):
            if isinstance(item, _Bad):
                yield BadRecord(functools.partial(_place, number), item.problem, item.remedy)
            else:
                yield item.document(number + 1) if isinstance(item, _Marked) else Document(item, number + 1)


def _place(number: int) -> str:
    return f"{NAME}, item {number + 1:,}"


class Spool:
    """An iterable as pieces. It is iterated once, and no further than anyone has asked, so it may be endless.

    `piece_bytes` gives the size of the next piece from the size of all before it.
    """

    def __init__(self, data: Any, reading: Reading, scratch: Store | None, piece_bytes: Callable[[int], int]) -> None:
        if is_instance(data, "datasets", "IterableDataset"):
            data = data.with_format(None)
        self._data = data
        self._items: Iterator[Any] | None = None
        self._reading = reading
        self._extractor = Extractor(reading)
        self._folder = (scratch or Store(Path(tempfile.gettempdir()))) / f"spool-{unique_name()}"
        if scratch is None:
            weakref.finalize(self, self._folder.clear)
        self._piece_bytes = piece_bytes
        self._pieces: list[SpooledPiece] = []
        self._item_count = 0
        self._total_bytes = 0
        self._documents_left = reading.max_documents or math.inf
        self._is_finished = False
        self._failure: BaseException | None = None

    def __iter__(self) -> Iterator[SpooledPiece]:
        number = 0
        while number < len(self._pieces) or self._spool_piece():
            yield self._pieces[number]
            number += 1

    def _spool_piece(self) -> bool:
        """False if nothing is left."""
        if self._failure:  # a generator that has raised looks like one that has ended
            raise self._failure
        try:
            items, size = self._take_items()
            if items:
                name = f"{len(self._pieces)}.msgpack"
                self._folder.write_bytes(name, msgspec.msgpack.encode(items))
                self._pieces.append(SpooledPiece(self._folder, name, size, self._item_count - len(items)))
                self._total_bytes += size
        except BaseException as error:
            self._failure = error
            raise
        return bool(items)

    def _take_items(self) -> tuple[list[_Item], int]:
        if self._items is None:
            self._items = iter(self._data)
        items: list[_Item] = []
        size = 0
        wanted_bytes = self._piece_bytes(self._total_bytes)
        while size < wanted_bytes and self._documents_left and not self._is_finished:
            try:
                value = next(self._items)
            except StopIteration:
                self._is_finished = True
                break
            try:
                text, document_id = _take(value, self._extractor)
            except UnreadableError as error:
                items.append(_Bad(*error.args))
                size += len(error.args[0])
                self._is_finished = self._reading.on_bad_record == "error"
            else:
                if len(text) > records.MAX_DOCUMENT_BYTES:
                    raise too_large(_place(self._item_count))
                is_plain = type(text) is bytes and document_id == b""
                items.append(text if is_plain else _Marked.of(text, document_id))
                size += len(text) + 1
                if self._reading.max_documents and text.decode().strip():
                    self._documents_left -= 1
            self._item_count += 1
        return items, size


def _take(item: Any, extractor: Extractor) -> tuple[bytes, Id]:
    """The text and the id of an item, which is a text or a record."""
    reading = extractor.reading
    if not isinstance(item, str) and is_instance(item, "pyarrow", "Scalar"):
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
    return to_utf8(item, reading.encoding_errors) if isinstance(item, str) else _checked(bytes(item), reading), b""


def _is_missing(value: Any) -> bool:
    """None, or what pandas puts in its place."""
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"


def _checked(text: bytes, reading: Reading) -> bytes:
    try:
        text.decode()
    except UnicodeDecodeError:
        if reading.encoding_errors == "strict":
            raise UnreadableError("not valid UTF-8", REPAIR_REMEDY) from None
        return repair(text, reading.encoding_errors)
    return text
