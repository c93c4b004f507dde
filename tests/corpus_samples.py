"""The same texts in every format that tokenmill reads, written by each format's own library."""

import bz2
import gzip
import io
import json
import lzma
import sys

import pyarrow as pa
import pyarrow.parquet as pq

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESS = {"": bytes, ".gz": gzip.compress, ".zst": zstd.compress, ".bz2": bz2.compress, ".XZ": lzma.compress}
TEXTS = [f"document {i} é" for i in range(3000)]


def table_bytes(kind, table):
    stream = io.BytesIO()
    if kind == "parquet":
        pq.write_table(table, stream, row_group_size=200)
    else:
        with {"file": pa.ipc.new_file, "stream": pa.ipc.new_stream}[kind](stream, table.schema) as writer:
            writer.write_table(table, max_chunksize=200)
    return stream.getvalue()


TABLE = pa.table({"id": range(len(TEXTS)), "text": TEXTS})
CONTENTS = {
    "a.txt": "\n".join(TEXTS).encode(),
    "a.jsonl": "\n".join(json.dumps({"text": text}) for text in TEXTS).encode(),
    "a.JSON": json.dumps(TABLE.to_pylist()).encode(),
    "a.Csv": "\n".join(["text", *TEXTS]).encode(),
    "a.tsv": "\t1\n".join(["text", *TEXTS, ""]).encode(),
    "a.parquet": table_bytes("parquet", TABLE),
    "a.arrow": table_bytes("file", TABLE),
    "stream.ARROW": table_bytes("stream", TABLE),
}
