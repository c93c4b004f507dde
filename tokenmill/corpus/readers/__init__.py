"""Each kind of file has a reader's module, which the table here registers.

A reader's module has `read(file, out)`, a generator that puts the documents of an `InputFile` into the `BatchBuilder`
`out`, and yields the batches that this returns. If a file can be read from the middle, the module also has
`cut(file, reading, size)`, which returns `Part`s. Its `read` then takes one part's range as a third argument.
"""

import functools
import importlib
from typing import Any, NamedTuple

Part = tuple[range, int, list[range]]  # a byte range, the amount of text in it, and the bytes that reading it takes
RECORD_ARGUMENTS = ("messages_column", "prompt_column", "text_template", "text_column", "filters", "id_column")


class Reader(NamedTuple):
    """This is one kind of file."""

    module_name: str
    suffixes: tuple[str, ...] = ()
    arguments: tuple[str, ...] = RECORD_ARGUMENTS  # the reading arguments that act on it
    is_binary: bool = False  # or else `InputFile.text` gives it as UTF-8


READERS = {
    "text": Reader("text", (".txt",), ("sample_by", "document_separator")),
    "jsonl": Reader("json", (".json", ".jsonl", ".ndjson", ".jsonlines")),
    "json": Reader("json", (), (*RECORD_ARGUMENTS, "json_field")),
    "csv": Reader("csv", (".csv",), (*RECORD_ARGUMENTS, "delimiter", "quoting")),
    "tsv": Reader("csv", (".tsv",), (*RECORD_ARGUMENTS, "delimiter", "quoting")),
    "parquet": Reader("parquet", (".parquet", ".pq"), is_binary=True),
    "arrow": Reader("arrow", (".arrow", ".feather"), is_binary=True),
}
KIND_BY_SUFFIX = {suffix: kind for kind, reader in READERS.items() for suffix in reader.suffixes}


@functools.cache
def reader_of(kind: str) -> Any:
    """Return the module that reads a kind of file. It is imported on first use, since pyarrow is slow to import."""
    return importlib.import_module(f"{__name__}.{READERS[kind].module_name}")
