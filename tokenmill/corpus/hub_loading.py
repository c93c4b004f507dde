"""The calls to `datasets.load_dataset`, for a dataset on the Hub, in a folder, or saved with `save_to_disk`."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import datasets
import pyarrow.dataset
from datasets.data_files import DataFilesDict, DataFilesList

from ..errors import TokenmillError
from ..storage.spec import fingerprint
from .arrow_dataset import BATCH_ROWS
from .compression import compression_of, has_padding_between_streams
from .filesystem import Stamp, open_file, stamp_file
from .hub_errors import explained
from .readers.arrow import RowGroup, require_end_mark, row_groups_of
from .readers.tables import TableReader
from .selection import Selection
from .spec import DatasetSplit, Reading
from .stand_ins import refuse_pointer

_read_through: set[Stamp] = set()  # the compressed files that this process has found whole


@dataclass(frozen=True)
class Loaded:
    dataset: Any  # a Dataset or an IterableDataset
    stamps: list[Stamp]  # of its local files
    identity: Any  # of the rest: addresses, which hold the Hub's commit
    row_groups: list[list[RowGroup]] | None = None  # of each file, where Parquet on disk is read with no Arrow copy


def load(spec: DatasetSplit, reading: Reading, *, show_progress: bool, flag: str) -> Loaded:
    """`flag` is the argument that named the split."""
    name = os.path.expanduser(spec.name)
    if os.path.isfile(name):
        raise TokenmillError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    is_saved = any(os.path.isfile(os.path.join(name, marker)) for marker in ("state.json", "dataset_dict.json"))
    with explained(spec), _library_settings(show_progress):
        return _load_saved(name, spec, flag) if is_saved else _load_named(name, spec, reading, flag)


def _load_saved(folder: str, spec: DatasetSplit, flag: str) -> Loaded:
    given = {"dataset_config_name": spec.config_name, "dataset_revision": spec.revision, "data_files": spec.data_files}
    for name, value in given.items():
        if value:
            raise TokenmillError(f"--{name} does not apply to {folder}, which save_to_disk wrote. Leave it out.")
    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {"train": saved, str(saved.split or "train"): saved}
    _require_split(spec.split, list(splits), spec, flag)
    dataset = splits[spec.split]
    return Loaded(dataset, [_checked_stamp(file["filename"]) for file in dataset.cache_files], spec.split)


def _load_named(name: str, spec: DatasetSplit, reading: Reading, flag: str) -> Loaded:
    options: dict[str, Any] = {"name": spec.config_name, "revision": spec.revision, "cache_dir": spec.cache_dir}
    if spec.data_files:
        options["data_files"] = {_split_names(spec.data_files_split)[0]: list(spec.data_files)}
    builder = datasets.load_dataset_builder(name, **options)
    if builder.name == "pandas":
        raise TokenmillError(f"--dataset_name {name} would load pickles, which can run code. Convert them to Parquet.")
    if not builder.config.data_files:  # the Hub is out of reach, and this is the copy in the cache
        dataset = datasets.load_dataset(name, split=spec.split, streaming=spec.streaming, **options)
        return Loaded(dataset, [], [spec.split, builder.cache_dir])
    parts = _split_names(spec.split)
    for part in parts:
        _require_split(part, list(builder.config.data_files), spec, flag)

    # Naming the files keeps load_dataset from fetching the other splits too.
    files = DataFilesDict({part: builder.config.data_files[part] for part in parts})
    options["data_files"] = files
    paths = [str(path) for listed in files.values() for path in listed]
    stamps = [_checked_stamp(path) for path in paths if "://" not in path]
    remote = [[list(listed), listed.origin_metadata] for listed in files.values() if "://" in listed[0]]
    loaded = Loaded(None, stamps, [spec.split, builder.name, builder.config.name, remote])
    if stamps:  # the library's cache would go by modification times alone
        options["description"] = fingerprint(stamps)

    if builder.name == "csv":  # or NA would be no text, and 007 a number
        selection = Selection(reading)
        as_text = [*selection.text_fields, *filter(None, [reading.id_column])]
        options |= {"converters": dict.fromkeys(as_text, str), "keep_default_na": False}
        if compared := selection.flags.keys() - as_text:  # an empty cell must not make text of a column of numbers
            options["na_values"] = {field: [""] for field in sorted(compared)}
        else:
            options["na_filter"] = False
    elif builder.name == "parquet":
        features = builder.info.features or datasets.load_dataset(name, streaming=True, **options)[parts[-1]].features
        options["columns"] = TableReader(features.arrow_schema, reading, name).column_names
        options["fragment_scan_options"] = pyarrow.dataset.ParquetFragmentScanOptions(page_checksum_verification=True)
        is_whole_split = parts == [spec.split]  # only a prepared dataset can be sliced, as in train[:10%]
        is_plain = all(path.endswith(".parquet") for path in paths) and builder.config.on_bad_files == "error"
        if is_whole_split and is_plain and not spec.streaming:
            # The library would convert every file to Arrow first. Streaming from the downloaded files needs no copy.
            local_paths = _download(paths, spec.cache_dir)
            row_groups = [row_groups_of(path, reading) for path in local_paths]
            dataset = datasets.load_dataset(
                "parquet",
                data_files=DataFilesDict(train=DataFilesList(local_paths, files[spec.split].origin_metadata)),
                split="train",
                streaming=True,
                features=features,
                columns=options["columns"],
                filters=builder.config.filters,
                fragment_scan_options=options["fragment_scan_options"],
                batch_size=BATCH_ROWS,
                cache_dir=spec.cache_dir,
            )
            return replace(loaded, dataset=dataset, row_groups=row_groups)
    return replace(loaded, dataset=datasets.load_dataset(name, split=spec.split, streaming=spec.streaming, **options))


def _download(paths: list[str], cache_dir: str | None) -> list[str]:
    """Where each file is on this machine, after fetching those that are not, as `load_dataset` would."""
    config = datasets.DownloadConfig(cache_dir=cache_dir and os.path.join(cache_dir, "downloads"), use_etag=False)
    downloads = datasets.DownloadManager(download_config=config, record_checksums=False)
    return [str(path) for path in downloads.download(paths)]


def _checked_stamp(path: str) -> Stamp:
    """Stamp a local file, and refuse it if the library would take it for data, or read only part of it."""
    stamp, head = stamp_file(path)
    refuse_pointer(path, head)
    require_end_mark(path, head, stamp.size)
    compression = compression_of(head)
    if compression in ("xz", "bz2") and stamp not in _read_through:
        with open_file(path) as stored:
            if has_padding_between_streams(stored, compression, path):
                raise TokenmillError(f"load_dataset would read only the start of {path}. Pass it as --train_file.")
        _read_through.add(stamp)
    return stamp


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
