"""Check origins.parquet against the origins that reading the corpus again gives."""

from typing import Any

import numpy as np

from ..corpus.hashing import hash_documents
from ..corpus.inputs import SourcePlan, input_digests
from ..encoding.origin_writer import FileTable
from ..formats.reading import TokenFolder
from ..kernels.ragged import Array, Ragged
from ..storage.manifests import SPLITS
from .hashes import Records
from .report import CheckFailedError, verify

ROWS_AT_ONCE = 1 << 16


def has_same_inputs(stored: TokenFolder, plans: list[SourcePlan], files: FileTable) -> bool:
    """Say whether the corpus lies in the files that were encoded. Stored otherwise, it has other origins."""
    manifest = stored.manifest
    if not manifest.settings:  # that release did not record them
        return len(plans) == len(manifest.sources) and stored.split("train").origin(0).file in files.names
    recorded = manifest.read_inputs(stored.folder) or {}
    now = input_digests(plans)
    return all(
        name in recorded and digest.partition("/")[0] == recorded[name].partition("/")[0]
        for name, digest in now.items()
    )


def check_origins(stored: TokenFolder, expected: dict[str, Records], files: FileTable) -> str:
    """Compare the rows of each split that is `expected`. Ids are compared where `id_column` was given."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    manifest = stored.manifest
    assert manifest.origins
    name = manifest.origins.path
    counts = [manifest.splits[split].num_documents for split in SPLITS]
    sources = list(manifest.sources) if len(manifest.sources) == 1 else files.sources
    numbers = {
        (sources[source], file): number
        for number, (source, file) in enumerate(zip(files.source_numbers, files.names, strict=True))
    }
    # Two inputs of a source may each have a file of one name.
    same_as = np.array(
        [numbers[sources[source], file] for source, file in zip(files.source_numbers, files.names, strict=True)]
    )
    try:
        with stored.folder.open(name) as file:
            parquet = pq.ParquetFile(file, read_dictionary=["split", "source", "file"])
            verify(
                parquet.metadata.num_rows == sum(counts),
                f"{name} has {parquet.metadata.num_rows:,} rows for {sum(counts):,} documents",
            )
            row = 0
            for batch in parquet.iter_batches(ROWS_AT_ONCE, use_threads=False):
                for split, first, count in zip(SPLITS, (0, counts[0]), counts, strict=True):
                    start, stop = max(row, first), min(row + len(batch), first + count)
                    if start < stop and split in expected:
                        records = expected[split].read(start - first, stop - start)
                        wrong = _wrong_rows(
                            batch[start - row : stop - row],
                            records,
                            split,
                            start - first,
                            numbers,
                            same_as,
                            files.has_ids,
                        )
                        verify(
                            not wrong.any(),
                            f"{name} has a wrong origin for {split} document {start - first + int(wrong.argmax()):,}",
                        )
                row += len(batch)
    except (OSError, KeyError, AttributeError, TypeError, pa.ArrowException) as error:
        raise CheckFailedError(f"{name} is missing or damaged ({str(error)[:80]})") from None
    return f"every document has its own source, file and line{', and its id' * files.has_ids}"


def _wrong_rows(
    rows: Any,
    records: Array,
    split: str,
    first: int,
    numbers: dict[tuple[str, str], int],
    same_as: Array,
    has_ids: bool,
) -> Array:
    names = {key: [*rows[key].dictionary.to_pylist(), None] for key in ("split", "source", "file")}
    places = {key: _integers(rows[key].indices, null=len(listed) - 1) for key, listed in names.items()}
    pairs, pair_of = np.unique(places["source"] * len(names["file"]) + places["file"], return_inverse=True)
    named = (divmod(pair, len(names["file"])) for pair in pairs.tolist())
    files = np.array([numbers.get((names["source"][source], names["file"][file]), -1) for source, file in named])
    wrong = np.array([each != split for each in names["split"]])[places["split"]]
    wrong |= files[pair_of] != same_as[records["file"]]
    wrong |= _integers(rows["document"], null=-1) != np.arange(first, first + len(rows))
    wrong |= _integers(rows["line"], null=0) != records["line"]
    if has_ids:
        ids = Ragged.from_bytes([b"" if each is None else str(each).encode() for each in rows["id"].to_pylist()])
        wrong |= hash_documents(ids, 0) != records["id_hash"]
    return wrong


def _integers(array: Any, *, null: int) -> Array:
    """Go by the buffers, because pyarrow's own conversion to NumPy imports pandas."""
    validity, data = array.buffers()
    rows = slice(array.offset, array.offset + len(array))
    values = np.frombuffer(data, str(array.type), rows.stop)[rows].astype(np.int64)
    if array.null_count:
        values[np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[rows] == 0] = null
    return values
