"""Plan what `datasets` gives: a `dataset_name` on the Hub, in a folder or saved with `save_to_disk`, or a `Dataset`.

`datasets` resolves the name to its files and settings. Our own readers read the files where they give the documents
that `load_dataset` would, so a worker needs neither the Hub's API nor an Arrow copy. Any other file is iterated from
`load_dataset`. What cannot be read a file at a time, such as a slice of a split, the library prepares in its cache.
That `Dataset`, like a user's own, is read in ranges of rows where it lies.
"""

import bz2
import contextlib
import functools
import io
import logging
import lzma
import os
import tempfile
import types
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import datasets
import pyarrow as pa
import pyarrow.dataset
import pyarrow.parquet as pq
import xxhash
from datasets.data_files import DataFilesDict, DataFilesList
from datasets.table import MemoryMappedTable
from huggingface_hub import constants, hf_hub_download, try_to_load_from_cache
from msgspec import structs

from ..errors import TokenmillError
from ..storage.downloads import cut_evenly
from ..storage.fingerprints import fingerprint
from ..storage.network import BadReplyError, thread_map, with_retries
from .batch import Batch
from .builder import BatchBuilder
from .chunks import Chunk, ChunkBytes
from .compression import SUFFIXES, compression_of, decompressed
from .detection import ARCHIVE_KINDS, identify, refuse_pointer, split_suffixes
from .extraction import Extractor
from .hub_listing import (
    OUT_OF_REACH,
    DataFile,
    DatasetListing,
    cache_of,
    explained,
    hub_id_of,
    library_settings,
    list_dataset,
    require_split,
    split_names,
)
from .input_file import HEAD_BYTES, SEARCH_BYTES, InputFile, Stamp, stamp_file
from .inputs import Input
from .readers import reader_of
from .readers.arrow import require_end_mark
from .readers.parquet import joined, row_groups
from .readers.tables import TableReader
from .source import DatasetSplit, FileType, Reading

logger = logging.getLogger(__name__)
DOWNLOADS_AT_ONCE = 8
BATCH_ROWS = 1000
LOADERS = ("parquet", "json", "text", "csv", "arrow", "webdataset", "xml")  # each file stands alone
_KINDS = {"parquet": "parquet", "arrow": "arrow", "json": "jsonl", "text": "text"}  # our reader for each loader
_LINE_SUFFIXES = {"json": (".jsonl", ".ndjson"), "text": (".txt",)}  # of files that can be read from the middle


def plan_dataset(
    spec: DatasetSplit, reading: Reading, chunk_bytes: ChunkBytes, flag: str, *, show_progress: bool
) -> Input:
    """Plan one split of a dataset. `flag` is the argument that named the split."""
    name = os.path.expanduser(spec.name)
    if os.path.isfile(name):
        raise TokenmillError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    is_sliced = "[" in spec.split
    if is_sliced and spec.streaming:
        raise TokenmillError(f"--streaming cannot take a slice, as in {spec.split}. Pass --max_documents instead.")
    in_rows = functools.partial(_plan_rows, reading=reading, chunk_bytes=chunk_bytes, where=_title_of(spec))
    with explained(spec), library_settings(show_progress=show_progress):
        if any(os.path.isfile(os.path.join(name, marker)) for marker in ("state.json", "dataset_dict.json")):
            dataset = _load_saved(name, spec, flag)
            return in_rows(
                dataset, stamps=[_checked_stamp(file["filename"]) for file in dataset.cache_files], identity=spec.split
            )
        if (listing := list_dataset(spec, flag)) is None:
            dataset, folder = _load_cached(spec)
            return in_rows(dataset, stamps=[], identity=[spec.split, folder])
        is_plain = not any("::" in file.path for file in listing.all_files)
        skips_files = listing.options.get("on_bad_files", "error") != "error"
        if listing.loader in LOADERS and is_plain and not is_sliced and not skips_files:
            return _plan_files(spec, reading, listing, chunk_bytes)
        return in_rows(_prepare(spec, reading, listing), stamps=listing.stamps, identity=listing.identity)


def _plan_files(spec: DatasetSplit, reading: Reading, listing: DatasetListing, chunk_bytes: ChunkBytes) -> Input:
    """Cut the files by their sizes alone, since there may be thousands, of which a budget needs few."""
    files = [file for part in split_names(spec.split) for file in listing.files[part]]
    loader = listing.loader
    reading = structs.replace(reading, missing_is_null=True)
    expansion = 1.0  # bytes of text in a stored byte
    least_bytes = 0
    if loader == "parquet":
        most = max(file.size for file in files)
        typical = next(file for file in files if file.size >= most / 2)
        unfiltered = structs.replace(reading, filters=None)  # which may rule out this very file
        sizes = [group.size for group in row_groups(_opened(spec, typical, "parquet"), unfiltered)]
        expansion = max(sum(sizes), 1) / typical.size
        least_bytes = max(sizes, default=0)
    total = round(sum(file.size for file in files) * expansion)
    needs_download = spec.streaming or any(file.is_remote for file in files)
    wanted = max(chunk_bytes(total, needs_download), least_bytes)
    chunks: list[Chunk] = []
    for number, file in enumerate(files):
        size = round(file.size * expansion)
        name = file.name.lower()
        can_cut = not listing.options and (loader == "parquet" or name.endswith(_LINE_SUFFIXES.get(loader, ())))
        count = max(round(size / wanted), 1) if can_cut else 1
        chunks += (
            DatasetChunk(
                reading=reading,
                size=size // count,
                size_is_of_text=loader == "parquet" or not name.endswith((*SUFFIXES, ".zip")),
                first_file=number,
                lines_before=None if part.start and loader != "parquet" else 0,
                spec=spec,
                loader=loader,
                options=listing.options,
                file=file,
                part=part,
            )
            for part in cut_evenly(range(file.size), count)
        )
    return Input(
        chunks=chunks,
        size=sum(chunk.size for chunk in chunks),
        stamps=listing.stamps,
        remote=listing.identity,
        file_names=[file.name for file in files],
        is_stream=spec.streaming,
        needs_download=needs_download,
        size_is_of_text=loader == "parquet",
    )


@dataclass(frozen=True, kw_only=True)
class DatasetChunk(Chunk):
    """This is the row groups or lines that start in a `part` of one of a dataset's files."""

    spec: DatasetSplit
    loader: str
    options: dict[str, Any]  # for the loader, from the dataset's card
    file: DataFile
    part: range

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        with explained(self.spec):
            file = self._for_our_reader()
            if file is None:
                yield from self._iterate(out)
            elif file.kind != "empty":
                is_whole = len(self.part) == self.file.size
                yield from reader_of(file.kind).read(file, out, *[self.part] * (not is_whole))

    def place(self, file: int, line: int) -> str:
        after = f" after byte {self.part.start:,}" * (self.lines_before is None)
        return f"{_title_of(self.spec)}, {self.file.name}, line {line:,}{after}"

    def _for_our_reader(self) -> InputFile | None:
        """Return the file with its bytes on their way, or None if our reader might not give the library's rows."""
        kind = _KINDS.get(self.loader)
        if kind is None or self.options or split_suffixes(self.file.name)[0] in (".zip", ".tar", ".lz4", ".7z", ".rar"):
            return None
        file = _opened(self.spec, self.file, kind)
        if kind == "parquet":  # a download has all columns, so that it serves any later run
            groups = [group for group in row_groups(file, self.reading, self.part) if group.needed]
            ranges = (each for group in groups for each in (group.needed if self.spec.streaming else [group.stored]))
            return _opened(self.spec, self.file, kind, joined(ranges))
        if len(self.part) < self.file.size:
            return _opened(self.spec, self.file, kind, [range(self.part.start, self.part.stop + 2 * SEARCH_BYTES)])
        with file.open() as stream:
            head = stream.read(HEAD_BYTES)
        identify(file, head, Reading(file_type=cast(FileType, kind), sample_by="line"))
        is_indented_object = file.kind == "json" and not file.head().lstrip().startswith(b"[")
        return None if is_indented_object or file.kind in ARCHIVE_KINDS else file

    def _iterate(self, out: BatchBuilder) -> Iterator[Batch]:
        path = self.file.path if self.spec.streaming else _download(self.file)
        if self.file.stamp and not self.file.is_remote:
            _checked_stamp(path)
        files = DataFilesDict(train=DataFilesList([path], [()]))
        options = self.options | _careful_options(self.loader, self.reading)
        with library_settings(), tempfile.TemporaryDirectory() as cache:  # it leaves a lock file there
            dataset = datasets.load_dataset(
                self.loader, data_files=files, split="train", streaming=True, cache_dir=cache, **options
            )
        row = 0
        for table in dataset.with_format("arrow").iter(BATCH_ROWS):  # whose types may differ from one to the next
            reader = TableReader(table.schema, self.reading, f"{_title_of(self.spec)}, {self.file.name}")
            row = yield from reader.read([table], out, row)


def _opened(spec: DatasetSplit, file: DataFile, kind: str, expected: Iterable[range] = ()) -> InputFile:
    """Describe a file for our readers. If it is remote, the `expected` ranges are now on their way."""
    stamp = file.stamp or Stamp(file.path, file.size, 0, "")
    downloaded = try_to_load_from_cache(**file.on_hub) if file.on_hub else None
    if isinstance(downloaded, str) and os.path.getsize(downloaded) == file.size:
        stamp, _ = stamp_file(downloaded)
    opened = InputFile(f"{_title_of(spec)}, {file.name}", stamp, file.size, kind=kind, layout="any_line")
    keep_in = None if spec.streaming or file.stamp else (cache_of(spec) / "files").path  # only what cannot change
    return opened.fetching(expected, keep_in) if stamp.is_remote else opened


def _checked_stamp(path: str) -> Stamp:
    """Stamp a local file that the library will read. Refuse one that it would take for data, or read only in part."""
    stamp, head = stamp_file(os.path.abspath(path))
    refuse_pointer(path, head)
    require_end_mark(path, head, stamp.size)
    if compression := compression_of(head):
        with open(path, "rb") as stored:
            size = decompressed(stored, compression, path).seek(0, io.SEEK_END)
        if compression in ("xz", "bz2"):  # the standard library stops at padding between streams
            with (lzma if compression == "xz" else bz2).open(path) as theirs:
                if theirs.seek(0, io.SEEK_END) != size:
                    raise TokenmillError(f"load_dataset would read only the start of {path}. Pass it as --train_file.")
    return stamp


def _careful_options(loader: str, reading: Reading) -> dict[str, Any]:
    """Return the options for a loader whose defaults would change the text without a word."""
    if loader == "parquet":
        scan = pyarrow.dataset.ParquetFragmentScanOptions(
            page_checksum_verification=True, pre_buffer=False, use_buffered_stream=True, buffer_size=1 << 20
        )
        return {"fragment_scan_options": scan}
    if loader != "csv":
        return {}
    extractor = Extractor(reading)
    as_text = [*extractor.text_fields, *filter(None, [reading.id_column])]  # or NA would be no text, and 007 a number
    options: dict[str, Any] = {"converters": dict.fromkeys(as_text, str), "keep_default_na": False}
    if compared := extractor.flags.keys() - as_text:  # an empty cell must not make text of a column of numbers
        return options | {"na_values": {field: [""] for field in sorted(compared)}}
    return options | {"na_filter": False}


def _title_of(spec: DatasetSplit) -> str:
    """Name a split for messages and origins. A local dataset goes by its folder's own name."""
    path = os.path.expanduser(spec.name)
    name = os.path.basename(os.path.abspath(path)) if os.path.isdir(path) else spec.name
    return f"{name} ({spec.split})"


def _load_saved(folder: str, spec: DatasetSplit, flag: str) -> Any:
    given = {"dataset_config_name": spec.config_name, "dataset_revision": spec.revision, "data_files": spec.data_files}
    for name, value in given.items():
        if value:
            raise TokenmillError(f"--{name} does not apply to {folder}, which save_to_disk wrote. Leave it out.")
    saved = datasets.load_from_disk(folder)
    splits = saved if isinstance(saved, dict) else {"train": saved, str(saved.split or "train"): saved}
    require_split(spec.split, list(splits), spec, flag)
    return splits[spec.split]


def _prepare(spec: DatasetSplit, reading: Reading, listing: DatasetListing) -> Any:
    """Download the splits whole, and have the library convert them to Arrow."""
    options = listing.options | _careful_options(listing.loader, reading)
    stamps = [(stamp if stamp.is_remote else _checked_stamp(stamp.path)).for_key() for stamp in listing.stamps]
    options["description"] = fingerprint([stamps, listing.identity[1:]])  # its cache goes by times alone
    if listing.loader == "parquet" and "on_bad_files" not in options:
        with _opened(spec, listing.all_files[0], "parquet").open() as first:
            options["columns"] = TableReader(pq.read_schema(first), reading, _title_of(spec)).column_names
    files = DataFilesDict()
    for part, listed in listing.files.items():
        paths = list(thread_map(_download, listed, DOWNLOADS_AT_ONCE))
        files[part] = DataFilesList(paths, [()] * len(paths))
    return datasets.load_dataset(
        listing.loader, data_files=files, split=spec.split, cache_dir=spec.cache_dir, **options
    )


def _download(file: DataFile) -> str:
    """Return where the library finds a file. One from the Hub is then on this machine, with its listed size."""
    if (on_hub := file.on_hub) is None:
        return file.path

    def fetch_whole() -> str:
        path = hf_hub_download(**on_hub)
        if (size := os.path.getsize(path)) != file.size:
            Path(path).resolve().unlink()
            raise BadReplyError(f"{file.name} came with {size:,} bytes, and is listed with {file.size:,}")
        return path

    try:
        return with_retries(fetch_whole)
    except BadReplyError as error:
        raise TokenmillError(f"{on_hub['repo_id']}: {error}. Run the same command again.") from None


def _load_cached(spec: DatasetSplit) -> tuple[Any, str]:
    """Return the copy that `load_dataset` has left and its folder, if it is of this revision. The library takes any."""
    revision = spec.revision or "main"
    repository = f"datasets/{hub_id_of(spec)}".replace("/", "--")
    reference = Path(constants.HF_HUB_CACHE, repository, "refs", revision)
    commit = reference.read_text().strip() if reference.is_file() else revision
    options = {"name": spec.config_name, "cache_dir": spec.cache_dir}
    with library_settings(HF_HUB_OFFLINE=True), contextlib.suppress(ConnectionError, ValueError):
        builder = datasets.load_dataset_builder(spec.name, **options)
        if builder.hash == commit and not spec.data_files:
            logger.info(OUT_OF_REACH, spec.name, revision)
            return datasets.load_dataset(spec.name, split=spec.split, **options), builder.cache_dir
    raise TokenmillError(
        f"--dataset_name {spec.name} is no local folder, the Hub is unreachable, and its revision {revision} has "
        "not been downloaded with these arguments. Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
    )


@dataclass(frozen=True, kw_only=True)
class RowsChunk(Chunk):
    """This is consecutive rows of a dataset."""

    data: Any  # the dataset, in the Arrow format; or in another process, these rows alone as an Arrow stream
    rows: range
    where: str  # for messages

    def fill(self, out: BatchBuilder) -> Iterator[Batch]:
        tables: Any = pa.ipc.open_stream(self.data) if isinstance(self.data, bytes) else _tables(self.data, self.rows)
        schema = tables.schema if isinstance(self.data, bytes) else self.data.data.schema
        return TableReader(schema, self.reading, self.where).read(tables, out, self.rows.start)

    def place(self, file: int, line: int) -> str:
        return f"{self.where}, row {line:,}"

    def __getstate__(self) -> dict[str, Any]:
        """Another process needs neither the dataset nor its files."""
        if isinstance(self.data, bytes):
            return vars(self)
        stream = io.BytesIO()
        _serialize(_tables(self.data, self.rows), self.data.data.schema, stream)
        return vars(self) | {"data": stream.getvalue()}


def _tables(dataset: Any, rows: range) -> Iterator[pa.Table]:
    """Yield some rows of a dataset that has the Arrow format."""
    for start in rows[::BATCH_ROWS]:
        table = dataset[start : min(start + BATCH_ROWS, rows.stop)]
        is_scattered = table.column(0).num_chunks > 2  # a filter or a shuffle gives a chunk for each row
        yield table.combine_chunks() if is_scattered else table


def _serialize(tables: Iterable[pa.Table], schema: pa.Schema, sink: Any) -> None:
    """Write tables as an Arrow stream. Of a slice, this writes only its own rows, where pickle would write all."""
    with pa.ipc.new_stream(sink, schema) as writer:
        for table in tables:
            writer.write_table(table)


def _plan_rows(
    dataset: Any, reading: Reading, chunk_bytes: ChunkBytes, where: str, stamps: list[Stamp], identity: Any
) -> Input:
    """Cut a dataset into ranges of rows. `where` is for messages, and is its documents' origin."""
    dataset = _needed_columns(dataset, reading, where)
    total = len(dataset)
    size = dataset.data.nbytes * total // max(dataset.data.num_rows, 1)
    step = max(total * chunk_bytes(size) // max(size, 1), 1)
    ranges = (range(start, min(start + step, total)) for start in range(0, total, step))
    chunks = [
        RowsChunk(reading=reading, size=size * len(rows) // total, data=dataset, rows=rows, where=where)
        for rows in ranges
    ]
    return Input(chunks, size, stamps, remote=identity, file_names=[where])


def plan_given_dataset(dataset: Any, reading: Reading, chunk_bytes: ChunkBytes, where: str) -> Input:
    """Plan a user's dataset with its filter, selection or shuffle, and without its format."""
    stamps = []
    # The library's own fingerprint is not enough: a `map` that is run again keeps it, whatever comes out.
    blocks = [block for row in getattr(dataset.data, "blocks", [[dataset.data]]) for block in row]
    if all(isinstance(block, MemoryMappedTable) for block in blocks):
        stamps = [stamp_file(os.path.abspath(path))[0] for path in dict.fromkeys(block.path for block in blocks)]
        contents = dataset._fingerprint
    else:
        table = _needed_columns(dataset, reading, where).data.table
        digest = xxhash.xxh3_128()
        _serialize([table], table.schema, types.SimpleNamespace(write=digest.update, closed=False))
        contents = digest.hexdigest()
    rows = dataset._indices  # that a filter, a selection or a shuffle has chosen
    chosen = None if rows is None else xxhash.xxh3_128_hexdigest(rows.column(0).to_numpy().astype("int64").data)
    return _plan_rows(dataset, reading, chunk_bytes, where, stamps, [where, contents, chosen])


def _needed_columns(dataset: Any, reading: Reading, where: str) -> Any:
    return dataset.with_format("arrow").select_columns(TableReader(dataset.data.schema, reading, where).column_names)
