"""A file is read to its end or refused, and a valid one is never called damaged."""

import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from corpus_samples import COMPRESS, CONTENTS, TABLE, TEXTS, table_bytes
from helpers import read
from hypothesis import given, settings
from hypothesis import strategies as st
from limits import set_limits

from tokenmill import TokenmillError

SUFFIXES = [suffix for suffix in COMPRESS if suffix]


@pytest.mark.parametrize("suffix", SUFFIXES)
@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(0, 40), st.sampled_from([0, 0, 4, 512])), min_size=1, max_size=4), st.integers(1, 99)
)
def test_streams_with_padding_however_the_reads_fall(file, suffix, streams, read_bytes):
    data = b"".join(COMPRESS[suffix](b"line\n" * lines) + bytes(padding) for lines, padding in streams)
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, compressed_read_bytes=read_bytes, batch_bytes=read_bytes)
        assert read(file(data, "a.txt" + suffix)) == ["line"] * sum(lines for lines, _ in streams)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("padding", [b"", bytes(4)])
def test_a_cut_or_rubbish_after_the_first_stream_is_an_error(file, suffix, padding):
    first = COMPRESS[suffix](b"first\n") + padding
    second = COMPRESS[suffix](b"second\n")
    endings = [second[:end] for end in range(1, len(second))] + [b"\n", b"rubbish" * 9, b"X" + second[1:]]
    for ending in endings:
        with pytest.raises(TokenmillError, match="cut off or damaged"):
            read(file(first + ending, "a.txt" + suffix), on_bad_record="skip")


@pytest.mark.parametrize("suffix", [".gz", ".bz2", ".XZ"])
def test_a_changed_byte_in_a_later_stream_never_changes_the_text(file, suffix):
    first = COMPRESS[suffix](b"first\n")
    second = COMPRESS[suffix](b"second\n")
    for at in range(len(second)):
        changed = second[:at] + bytes([second[at] ^ 0x10]) + second[at + 1 :]
        try:
            assert read(file(first + changed, "a.txt" + suffix)) == ["first", "second"]
        except TokenmillError as error:
            assert "cut off or damaged" in str(error)


def test_an_arrow_stream_must_have_its_end_mark(file):
    whole = table_bytes("stream", TABLE.slice(0, 500))
    source = pa.BufferReader(whole)
    batch_ends = [source.tell() for _ in pa.ipc.open_stream(source)]
    for data in [whole[:end] + tail for end in batch_ends for tail in (b"", b"\xff" * 4, bytes(64))] + [whole + b"x"]:
        with pytest.raises(TokenmillError, match="cut off"):
            read(file(data, "a.arrow"))
    assert read(file(whole + whole, "a.arrow")) == TEXTS[:500] * 2


def test_an_arrow_stream_in_the_old_format(file):
    stream = io.BytesIO()
    with pa.ipc.new_stream(stream, TABLE.schema, options=pa.ipc.IpcWriteOptions(use_legacy_format=True)) as writer:
        writer.write_table(TABLE)
    assert read(file(stream.getvalue(), "a.arrow")) == TEXTS


@pytest.mark.parametrize("name", ["a.parquet", "a.arrow"])
@pytest.mark.parametrize("rows", [(3000, 3000), (3000, 200), (200, 3000), (10, 11)])
def test_tables_joined_by_cat_are_refused(file, small_chunks, name, rows):
    parts = [table_bytes("parquet" if name == "a.parquet" else "file", TABLE.slice(0, count)) for count in rows]
    with pytest.raises(TokenmillError, match=r"joined end to end|damaged"):
        read(file(b"".join(parts), name))


def test_a_parquet_page_must_pass_its_checksum(file):
    stream = io.BytesIO()
    pq.write_table(TABLE, stream, compression="none", write_page_checksum=True, write_page_index=True)
    assert read(file(stream.getvalue(), "a.parquet")) == TEXTS
    with pytest.raises(TokenmillError, match=r"damaged.*checksum"):
        read(file(stream.getvalue().replace(b"document 1500", b"dOcument 1500"), "a.parquet"))


VALUES = ["a long first text", None, "été", "été"]
PLAIN_TYPES = [pa.string(), pa.large_string(), pa.string_view(), pa.binary(), pa.large_binary(), pa.binary_view()]


def encodings_of(kind):
    values = pa.array(VALUES[:3], kind)
    yield pa.array(VALUES, kind)
    yield pa.DictionaryArray.from_arrays(pa.array([0, None, 2, 2], pa.uint8()), values)
    yield pa.DictionaryArray.from_arrays(pa.array([0, 1, 2, 2], pa.int64()), values)
    yield pa.RunEndEncodedArray.from_arrays(pa.array([1, 2, 4], pa.int16()), values)
    yield pa.ExtensionArray.from_storage(pa.opaque(kind, "note", "vendor"), pa.array(VALUES, kind))


@pytest.mark.parametrize("kind", PLAIN_TYPES, ids=str)
@pytest.mark.parametrize("layout", ["file", "stream"])
def test_every_arrow_type_that_holds_text(file, kind, layout):
    for column in encodings_of(kind):
        path = file(table_bytes(layout, pa.table({"text": column})), "a.arrow")
        assert read(path) == [value for value in VALUES if value], column.type


@pytest.mark.parametrize("layout", ["parquet", "file"])
def test_fixed_size_and_null_columns(file, layout):
    for values, kind in (([b"ab", None], pa.binary(2)), ([None], pa.null())):
        path = file(table_bytes(layout, pa.table({"text": pa.array(values, kind)})), "table")
        assert read(path) == [value.decode() if isinstance(value, bytes) else value for value in values if value]


def test_two_columns_of_one_name(file):
    path = file(table_bytes("file", pa.table([["a"], ["b"]], names=["text", "text"])), "a.arrow")
    with pytest.raises(TokenmillError, match='two columns are named "text"'):
        read(path)


def test_a_table_that_is_compressed_only_inside_keeps_its_name(file):
    assert read(file(CONTENTS["a.parquet"], "a.parquet.gz")) == TEXTS
