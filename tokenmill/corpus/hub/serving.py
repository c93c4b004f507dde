"""Have `load_dataset` stream bytes that we hold, through an fsspec file system that lives in this process."""

import contextlib
import io
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import datasets
import fsspec
from datasets.data_files import DataFilesDict, DataFilesList

from ...storage.store import unique_name
from .library import library_settings

PROTOCOL = "tokenmill"


class Served(NamedTuple):
    name: str  # the library goes by its suffixes
    size: int
    open: Callable[[], IO[bytes]]

    @classmethod
    def of(cls, data: bytes, name: str) -> "Served":
        return cls(name, len(data), lambda: io.BytesIO(data))


_served: dict[str, Served] = {}


class _ServedFiles(fsspec.AbstractFileSystem):
    protocol = PROTOCOL

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        return {"name": path, "type": "file", "size": self._find(path).size}

    def _open(self, path: str, **options: Any) -> IO[bytes]:
        return self._find(path).open()

    def _find(self, path: str) -> Served:
        if served := _served.get(self._strip_protocol(path)):
            return served
        raise FileNotFoundError(path)


fsspec.register_implementation(PROTOCOL, _ServedFiles, clobber=True)


@contextlib.contextmanager
def streamed(loader: str, file: Served, options: dict[str, Any]) -> Iterator[Any]:
    """An `IterableDataset` of the file, for use within the block."""
    suffixes = [suffix for suffix in PurePosixPath(file.name).suffixes[-2:] if re.fullmatch(r"\.\w+", suffix)]
    path = unique_name() + "".join(suffixes)
    files = DataFilesDict(train=DataFilesList([f"{PROTOCOL}://{path}"], [()]))
    _served[path] = file
    try:
        with library_settings(), tempfile.TemporaryDirectory() as cache:  # it leaves a lock file there
            dataset = datasets.load_dataset(
                loader, data_files=files, split="train", streaming=True, cache_dir=cache, **options
            )
        yield dataset
    finally:
        del _served[path]
