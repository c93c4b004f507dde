"""Record where each document came from, in the order in which documents are written.

Parquet cannot be appended to, so each split's rows grow in two plain files, which a stopped run can take up again.
They become origins.parquet at the end.
"""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..corpus.batch import Batch
from ..corpus.inputs import SourcePlan
from ..formats.split import ORIGINS_FILE
from ..formats.writing import GrowingFile
from ..kernels.ragged import Array, Ragged, offsets_of
from ..storage.manifests import SPLITS, TokenManifest
from ..storage.store import Store

ROW = np.dtype([("file", "<i4"), ("line", "<i8"), ("id_bytes", "<i4"), ("id_is_integer", "?")])
ORIGIN_COLUMNS = ("file", "line", "id", "id_is_integer")
NAMES = ["split", "source", "file"]  # the columns that are stored as dictionaries
ROW_GROUP_DOCUMENTS = 1 << 17


class FileTable:
    """This table lists every input's files, so that a number says both a document's source and its file."""

    def __init__(self, plans: list[SourcePlan]) -> None:
        self.sources = [plan.source.name for plan in plans]
        self.has_ids = any(plan.source.reading.id_column for plan in plans)
        self.has_epochs = any((plan.source.epochs or 1) > 1 for plan in plans)
        self.names: list[str] = []
        self.source_numbers: list[int] = []
        self._firsts: dict[tuple[str, str], int] = {}
        self.add(plans)

    def add(self, plans: list[SourcePlan]) -> None:
        """List the files of the same sources' plans. From now on, `number` takes batches of these."""
        for number, plan in enumerate(plans):
            for split, data in zip(SPLITS, (plan.train, plan.validation), strict=True):
                self._firsts[plan.source.name, split] = len(self.names)
                self.names += data.file_names
                self.source_numbers += [number] * len(data.file_names)

    def number(self, batch: Batch) -> Batch:
        """Make `file` a number in this table. All batches get the same columns, so that they can be mixed."""
        batch = batch.with_columns(file=batch["file"] + np.int32(self._firsts[batch.source, batch.split]))
        if self.has_epochs and "epoch" not in batch.columns:
            batch = batch.with_columns(epoch=np.zeros(len(batch), np.int32))
        if self.has_ids and "id" not in batch.columns:
            no_ids = Ragged(np.empty(0, np.uint8), np.zeros(len(batch) + 1, np.int64))
            return batch.with_columns(id=no_ids, id_is_integer=np.zeros(len(batch), np.int16))
        return batch


class OriginWriter:
    """This writer appends each document's origin to the growing files that `open_file` gives it by name."""

    def __init__(self, staging: Store, open_file: Callable[[str], GrowingFile]) -> None:
        self._staging = staging
        self._files = {
            f"{split}.{kind}": open_file(f"{split}.{kind}") for split in SPLITS for kind in ("origins", "ids")
        }

    def record(self, batch: Batch) -> Batch:
        """Return the same batch, without the columns that this has written down."""
        rows = np.zeros(len(batch), ROW)
        rows["file"] = batch["file"]
        rows["line"] = batch["line"]
        if "id" in batch.columns:
            rows["id_bytes"] = batch["id"].lengths
            rows["id_is_integer"] = batch["id_is_integer"]
            self._files[f"{batch.split}.ids"].append(batch["id"].values.data)
        self._files[f"{batch.split}.origins"].append(rows.view(np.uint8).data)
        return batch.without(*ORIGIN_COLUMNS)

    def finish(self, table: FileTable, folder: Store, earlier: TokenManifest) -> dict[str, Array]:
        """Write origins.parquet. Return for each split how many documents each source has added.

        The rows of the `earlier` output in `folder` come first. `id` is a column of integers if every id is one that
        int64 holds, and else of text.
        """
        import pyarrow as pa
        import pyarrow.parquet as pq

        for growing in self._files.values():
            growing.flush()
        source_numbers = np.array(table.source_numbers, np.intp)
        counts = {split: np.zeros(len(table.sources), np.int64) for split in SPLITS}
        groups = (group for split in SPLITS for group in self._groups(split))
        has_integer_ids = table.has_ids and all(itertools.starmap(_are_integers, groups))
        old = pq.ParquetFile(folder.open(ORIGINS_FILE), read_dictionary=NAMES) if earlier.origins else None
        has_integer_ids &= old is None or old.schema_arrow.field("id").type == pa.int64()
        id_type = pa.int64() if has_integer_ids else pa.string()
        text = pa.dictionary(pa.int32(), pa.string())
        fields = {
            "split": text,
            "document": pa.int64(),
            "source": text,
            "file": text,
            "line": pa.int64(),
            "id": id_type,
        }
        schema = pa.schema(fields)
        options = {
            "use_dictionary": NAMES,
            "column_encoding": dict.fromkeys(("document", "line"), "DELTA_BINARY_PACKED"),
            "store_schema": False,  # so that readers see plain text columns
        }
        with (
            (self._staging.path / ORIGINS_FILE).open("wb") as file,
            pq.ParquetWriter(file, schema, **options) as writer,
        ):
            old_groups: Iterator[Any] = (
                (old.read_row_group(number) for number in range(old.num_row_groups)) if old else iter(())
            )
            for split in SPLITS:
                copied = 0
                while copied < earlier.splits[split].num_documents:  # no row group has both splits
                    writer.write_table(group := next(old_groups).cast(schema))
                    copied += len(group)
                for first, (rows, ids) in zip(itertools.count(copied, ROW_GROUP_DOCUMENTS), self._groups(split)):
                    counts[split] += np.bincount(source_numbers[rows["file"]], minlength=len(table.sources))
                    columns = _columns(split, first, rows, table)
                    writer.write_batch(pa.RecordBatch.from_arrays([*columns, _id_array(ids, id_type)], schema=schema))
        if old:
            old.close(force=True)
        return counts

    def _groups(self, split: str) -> Iterator[tuple[Array, Ragged]]:
        """Yield a row group's rows and ids at a time."""
        folder = self._staging.path
        with (folder / f"{split}.origins").open("rb") as origins, (folder / f"{split}.ids").open("rb") as ids:
            while len(rows := np.fromfile(origins, ROW, ROW_GROUP_DOCUMENTS)):
                offsets = offsets_of(rows["id_bytes"])
                yield rows, Ragged(np.frombuffer(ids.read(offsets[-1]), np.uint8), offsets)


def _are_integers(rows: Array, ids: Ragged) -> bool:
    import pyarrow as pa

    if ((rows["id_bytes"] > 0) & ~rows["id_is_integer"]).any():
        return False
    try:
        _id_array(ids, pa.int64())
    except pa.ArrowInvalid:  # one is too large
        return False
    return True


def _columns(split: str, first: int, rows: Array, table: FileTable) -> list[Any]:
    files = np.flatnonzero(np.bincount(rows["file"]))
    places = files.searchsorted(rows["file"])
    sources, source_places = np.unique([table.source_numbers[file] for file in files], return_inverse=True)
    return [
        _dictionary([split], np.zeros(len(rows), np.intp)),
        _integers(np.arange(first, first + len(rows), dtype=np.int64)),
        _dictionary([table.sources[source] for source in sources], source_places[places]),
        _dictionary([table.names[file] for file in files], places),
        _integers(rows["line"].copy(), is_known=rows["line"] > 0),
    ]


def _integers(values: Array, is_known: Array | None = None) -> Any:
    import pyarrow as pa

    validity = None if is_known is None or is_known.all() else pa.py_buffer(np.packbits(is_known, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)])


def _dictionary(texts: list[str], places: Array) -> Any:
    """Return `texts[places]` with each text once in the dictionary. Given one twice, pyarrow writes stray memory."""
    import pyarrow as pa

    numbers: dict[bytes, int] = {}
    renumbered = [numbers.setdefault(text.encode(errors="backslashreplace"), len(numbers)) for text in texts]
    indices = _integers(np.array(renumbered, np.int32)[places])
    return pa.DictionaryArray.from_arrays(indices, _strings(Ragged.from_bytes(list(numbers))))


def _strings(texts: Ragged, validity: Any = None) -> Any:
    import pyarrow as pa

    buffers = [validity, pa.py_buffer(texts.offsets.astype(np.int32)), pa.py_buffer(texts.values)]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _id_array(ids: Ragged, id_type: Any) -> Any:
    """Make the column of ids, in which an empty one is null."""
    import pyarrow as pa

    strings = _strings(ids, pa.py_buffer(np.packbits(ids.lengths > 0, bitorder="little")))
    return strings if id_type == pa.string() else strings.cast(id_type)
