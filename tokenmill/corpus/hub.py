"""Datasets from `datasets.load_dataset`: on the Hub, in a folder, or saved with `save_to_disk`."""

import contextlib
import os
import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import datasets
from datasets.data_files import DataFilesDict

from ..errors import TokenmillError
from ..kernels.ragged import Ragged
from ..storage.spec import fingerprint
from .arrow_dataset import BATCH_ROWS, row_ranges, texts_in
from .filesystem import Stamp, stamp_file
from .pieces import Piece
from .readers.columns import checked_records, column_texts, find_column
from .records import Record
from .spec import DatasetSplit, Reading

_NOMINAL_SHARD_BYTES = 1 << 30  # a stream does not tell its size; this keeps each shard a unit of its own


@dataclass(frozen=True)
class DatasetPiece:
    """Some rows of a prepared dataset, or one shard of a stream."""

    spec: DatasetSplit
    version: str  # so that another machine can tell that it has opened the same data
    size: int
    rows: range | None = None
    shard: int = 0

    @property
    def size_is_of_text(self) -> bool:
        return self.rows is not None

    def read(self, reading: Reading) -> Iterator[Record]:
        where = _where(self.spec)
        dataset = _reopened(self.spec, reading, self.version)
        with _explained(self.spec):
            if self.rows:
                path = find_column(dataset.data.schema, reading.text_column, where)
                texts = texts_in(dataset, path, self.rows)
                yield from checked_records(texts, where, self.rows.start, reading.encoding_errors)
            else:
                where += f", shard {self.shard + 1}"
                shard = dataset.shard(dataset.num_shards, self.shard)
                texts = _streamed_texts(shard, reading.text_column, where)
                yield from checked_records(texts, where, 0, reading.encoding_errors)


def _streamed_texts(dataset: Any, column: str, where: str) -> Iterator[Ragged]:
    for table in dataset.with_format("arrow").iter(BATCH_ROWS):
        yield from column_texts([table], find_column(table.schema, column, where))


def _where(spec: DatasetSplit) -> str:
    return f"{spec.name} ({spec.split})"


@dataclass(frozen=True)
class OpenDataset:
    dataset: Any
    spec: DatasetSplit
    size: int
    stamps: list[Stamp]  # of its local files
    identity: Any  # of the rest: addresses, which hold the Hub's commit

    @property
    def version(self) -> str:
        return fingerprint([self.stamps, self.identity])

    def cut(self, piece_bytes: int) -> list[Piece]:
        version = self.version
        if isinstance(self.dataset, datasets.IterableDataset):
            shards = range(self.dataset.num_shards)
            return [DatasetPiece(self.spec, version, _NOMINAL_SHARD_BYTES, shard=shard) for shard in shards]
        total = len(self.dataset)
        ranges = row_ranges(total, self.size, piece_bytes)
        return [DatasetPiece(self.spec, version, self.size * len(rows) // total, rows) for rows in ranges]


_opened: dict[tuple[DatasetSplit, Reading], tuple[str, Any]] = {}  # in this process: the latest version of each
_opening = threading.Lock()


def _reopened(spec: DatasetSplit, reading: Reading, wanted_version: str) -> Any:
    with _opening:
        if (spec, reading) not in _opened or _opened[spec, reading][0] != wanted_version:
            open_dataset(spec, reading, show_progress=False)
        version, dataset = _opened[spec, reading]
    if version != wanted_version:
        raise TokenmillError(
            f"{_where(spec)} changed during the run, or differs between machines. Pass --dataset_revision."
        )
    return dataset


def open_dataset(
    spec: DatasetSplit, reading: Reading, *, show_progress: bool, flag: str = "dataset_split"
) -> OpenDataset:
    """`flag` is the argument that named the split."""
    name = os.path.expanduser(spec.name)
    if os.path.isfile(name):
        raise TokenmillError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    is_saved = any(os.path.isfile(os.path.join(name, marker)) for marker in ("state.json", "dataset_dict.json"))
    with _explained(spec), _library_settings(show_progress):
        dataset, stamps, identity = _load_saved(name, spec, flag) if is_saved else _load(name, spec, reading, flag)
        if isinstance(dataset, datasets.IterableDataset):
            size = dataset.num_shards * _NOMINAL_SHARD_BYTES
        else:
            column = find_column(dataset.features.arrow_schema, reading.text_column, _where(spec))[0]
            dataset = dataset.select_columns(column).with_format("arrow")
            size = dataset.data.nbytes
    opened = OpenDataset(dataset, spec, size, stamps, identity)
    _opened[spec, reading] = opened.version, dataset
    return opened


def _load_saved(folder: str, spec: DatasetSplit, flag: str) -> tuple[Any, list[Stamp], Any]:
    split = spec.split
    given = {"dataset_config_name": spec.config_name, "dataset_revision": spec.revision, "data_files": spec.data_files}
    for name, value in given.items():
        if value:
            raise TokenmillError(f"--{name} does not apply to {folder}, which save_to_disk wrote. Leave it out.")
    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {"train": saved, str(saved.split or "train"): saved}
    _require_split(split, list(splits), spec, flag)
    return splits[split], [stamp_file(file["filename"])[0] for file in splits[split].cache_files], split


def _load(name: str, spec: DatasetSplit, reading: Reading, flag: str) -> tuple[Any, list[Stamp], Any]:
    split = spec.split
    options: dict[str, Any] = {
        "name": spec.config_name,
        "revision": spec.revision,
        "cache_dir": spec.cache_dir,
    }
    if spec.data_files:
        options["data_files"] = {_split_names(spec.data_files_split)[0]: list(spec.data_files)}
    builder = datasets.load_dataset_builder(name, **options)
    if builder.name == "pandas":
        raise TokenmillError(f"--dataset_name {name} would load pickles, which can run code. Convert them to Parquet.")
    if not builder.config.data_files:  # the Hub is out of reach, and this is the copy in the cache
        dataset = datasets.load_dataset(name, split=split, streaming=spec.streaming, **options)
        return dataset, [], [split, builder.cache_dir]
    for part in _split_names(split):
        _require_split(part, list(builder.config.data_files), spec, flag)
    # Naming the files keeps load_dataset from fetching the other splits too.
    files = options["data_files"] = DataFilesDict(
        {part: builder.config.data_files[part] for part in _split_names(split)}
    )
    paths = [str(path) for listed in files.values() for path in listed]
    stamps = [stamp_file(path)[0] for path in paths if "://" not in path]
    remote = [[list(listed), listed.origin_metadata] for listed in files.values() if "://" in listed[0]]
    if stamps:  # the library's cache would go by modification times alone
        options["description"] = fingerprint(stamps)
    if builder.name == "parquet":
        features = builder.info.features or datasets.load_dataset(name, streaming=True, **options)[part].features
        options["columns"] = find_column(features.arrow_schema, reading.text_column, name)[:1]
    elif builder.name == "csv":  # or NA would be no text, and 007 a number
        options |= {"converters": {reading.text_column: str}, "na_filter": False}
    dataset = datasets.load_dataset(name, split=split, streaming=spec.streaming, **options)
    return dataset, stamps, [split, builder.name, builder.config.name, remote]


def _split_names(split: str) -> list[str]:
    """The splits that an expression draws on: train[:10%]+test -> train, test."""
    return [re.sub(r"\[.*", "", part).strip() for part in split.split("+")]


def _require_split(split: str, known: list[str], spec: DatasetSplit, flag: str) -> None:
    if split not in known:
        found = ", ".join(map(str, known))
        raise TokenmillError(f'{spec.name} has no split "{split}" (found: {found}). Pass another --{flag}.')


@contextlib.contextmanager
def _library_settings(shown: bool) -> Iterator[None]:
    """No download count, which even a local file would send, and no call to the dataset viewer's host."""
    with contextlib.ExitStack() as stack:
        for name in ("HF_UPDATE_DOWNLOAD_COUNTS", "USE_PARQUET_EXPORT"):
            stack.callback(setattr, datasets.config, name, getattr(datasets.config, name))
            setattr(datasets.config, name, False)
        if not shown and not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


@contextlib.contextmanager
def _explained(spec: DatasetSplit) -> Iterator[None]:
    """The library raises many kinds of error, for the network, the Hub and the data. Each gets one message."""
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:
        raise TokenmillError(f"--dataset_name {spec.name}{_diagnose(error)}") from error


def _diagnose(error: BaseException) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__) is not None:
        chain.append(cause)
    kinds = {kind.__name__ for link in chain for kind in type(link).__mro__}
    said = " ".join(str(chain[-1] if "DatasetGenerationError" in kinds else error).split())[:400].rstrip(".")
    if "GatedRepoError" in kinds or "gated dataset" in said:
        return " is gated. Ask for access on its Hub page, then run `hf auth login`."
    if "RevisionNotFoundError" in kinds:
        return " has no such revision. Check --dataset_revision."
    if kinds & {"RepositoryNotFoundError", "DatasetNotFoundError"}:
        return (
            " was not found: it is no local folder, and no public Hub dataset. Check the name, or run `hf auth login`."
        )
    if (
        kinds & {"ConnectionError", "TransportError", "LocalEntryNotFoundError", "HfHubHTTPError"}
        or "LocalEntry" in said
    ):
        return " is no local folder, and the Hub is unreachable. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
    return (
        f" could not be read: {said}. Check --dataset_config_name and --data_files. "
        "Local files can also go in --train_file, which names the line at fault."
    )
