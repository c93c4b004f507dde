"""Encode Python strings or an Arrow array on all cores, into an Arrow array, for `Tokenizer.encode_batch`."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import TokenmillError
from ..kernels.ragged import Array, Ragged, offsets_of
from ..kernels.utf8 import invalid_rows
from .reference import utf8_of

BATCH_BYTES = 1 << 19  # what a thread takes at a time; its text, words and ids then stay in the processor's cache
MIN_BATCH_BYTES = 1 << 16  # less is not worth starting a thread for


def encode_in_threads(texts: Any, encode: Callable[[Ragged], Ragged], threads: int) -> pa.Array:
    """Encode strings or an Arrow array into a list array of int32, the type that `datasets` and torch take ids in."""
    is_arrow = isinstance(texts, pa.Array | pa.ChunkedArray)
    texts = _arrow_strings(texts) if is_arrow else _listed(texts)
    sizes = _arrow_sizes(texts) if is_arrow else _string_sizes(texts)
    ends = np.cumsum(sizes)
    total = int(ends[-1]) if len(ends) else 0
    batch_bytes = min(max(total // (2 * threads), MIN_BATCH_BYTES), BATCH_BYTES)
    cuts = np.unique([0, *ends.searchsorted(np.arange(batch_bytes, total, batch_bytes)), len(texts)]).tolist()

    def encode_rows(start: int, stop: int) -> Ragged:
        some = texts[start:stop]
        return encode(_from_arrow(some, start) if is_arrow else _rows_of(_to_arrow(some, start)))

    if threads == 1 or len(cuts) <= 2:
        return _list_array(map(encode_rows, cuts[:-1], cuts[1:]), capacity=total // 2)
    with ThreadPoolExecutor(threads) as pool:  # one that outlived the call would not survive a fork
        return _list_array(pool.map(encode_rows, cuts[:-1], cuts[1:]), capacity=total // 2)


def _listed(texts: Any) -> list[Any]:
    if isinstance(texts, str | bytes | dict | pa.Table | pa.RecordBatch) or not isinstance(texts, Iterable):
        raise TokenmillError(
            f"encode_batch takes a list of str or an Arrow array, not {type(texts).__name__}. "
            "Pass one column of texts, or call encode for one text."
        )
    return texts if isinstance(texts, list) else list(texts)


def _string_sizes(texts: list[Any]) -> Array:
    with _naming_the_row(texts, 0):
        return np.fromiter(map(str.__len__, texts), np.int64, len(texts))


def _to_arrow(texts: list[str], first_row: int) -> pa.Array:
    with _naming_the_row(texts, first_row):
        return pa.array(texts, pa.large_string())


@contextlib.contextmanager
def _naming_the_row(texts: list[Any], first_row: int) -> Iterator[None]:
    """Turn a failure into the message for the first text that is no str, or has a lone surrogate."""
    try:
        yield
    except (TypeError, UnicodeEncodeError):
        for row, text in enumerate(texts, first_row):
            utf8_of(text, f"Text {row:,}")
        raise


def _arrow_strings(texts: pa.Array | pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast to large_string, which copies no text that is a string already."""
    chunks = texts.chunks if isinstance(texts, pa.ChunkedArray) else [texts]
    kind = texts.type.value_type if pa.types.is_dictionary(texts.type) else texts.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        raise TokenmillError(f"encode_batch takes an Arrow array of strings, not of {texts.type}. Cast it first.")
    if pa.types.is_dictionary(texts.type):
        chunks = [chunk.dictionary.cast(pa.large_string()).take(chunk.indices) for chunk in chunks]
    strings = pa.chunked_array([chunk.cast(pa.large_string()) for chunk in chunks if len(chunk)], pa.large_string())
    if strings.null_count:
        row = int(strings.is_null().to_numpy().argmax())
        raise TokenmillError(f"Text {row:,} is null. Drop or fill the nulls first.")
    return strings


def _offsets(chunk: pa.Array) -> Array:
    return np.frombuffer(chunk.buffers()[1], np.int64, len(chunk) + 1, 8 * chunk.offset)


def _arrow_sizes(texts: pa.ChunkedArray) -> Array:
    return np.concatenate([np.empty(0, np.int64), *(np.diff(_offsets(chunk)) for chunk in texts.chunks)])


def _rows_of(chunk: pa.Array) -> Ragged:
    offsets = _offsets(chunk)
    values = np.frombuffer(chunk.buffers()[2] or b"", np.uint8)
    return Ragged(values[offsets[0] : offsets[-1]], offsets - offsets[0])


def _from_arrow(texts: pa.ChunkedArray, first_row: int) -> Ragged:
    rows = _rows_of(texts.chunk(0) if texts.num_chunks == 1 else pa.concat_arrays(texts.chunks))
    invalid = invalid_rows(rows)  # Arrow takes the bytes of a file or a buffer on trust
    if invalid.any():
        raise TokenmillError(f"Text {first_row + int(invalid.argmax()):,} is not valid UTF-8. Repair it first.")
    return rows


def _list_array(batches: Iterable[Ragged], capacity: int) -> pa.Array:
    """Copy each batch as it comes, so that its memory serves the next. Room that is never written costs none."""
    ids = np.empty(capacity, np.int32)
    lengths = [np.empty(0, np.int64)]
    used = 0
    for batch in batches:
        needed = used + len(batch.values)
        if needed > len(ids):
            ids.resize(2 * needed, refcheck=False)
        ids[used:needed] = batch.values
        lengths.append(batch.lengths)
        used = needed
    ids.resize(used, refcheck=False)
    offsets = offsets_of(np.concatenate(lengths))
    if len(ids) < 2**31:
        return pa.ListArray.from_arrays(offsets.astype(np.int32), ids)
    return pa.LargeListArray.from_arrays(offsets, ids)
