"""`llmc`: 256 int32 (magic, version, token count, zeros), then ids, with the delimiter before each document."""

import struct
from typing import Any, ClassVar

import numpy as np

from .bin import BinFormat

HEADER_BYTES = 256 * 4
MAGIC_AND_VERSION = {2: (20240520, 1), 4: (20240801, 7)}  # by bytes for each id


class LlmcFormat(BinFormat):
    name = "llmc"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    delimiter_goes_first = True
    # The count is an int32. This leaves room for a last document and for a small last shard joined on.
    max_shard_tokens = 10**9
    avoids_small_last_shard = True  # the loader refuses a shard smaller than one batch
    holds_mask = False
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"tokens_{split}_{(number or 0) + (split == 'train'):06d}.bin"

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        return struct.pack("<iiI", *MAGIC_AND_VERSION[dtype.itemsize], num_tokens).ljust(HEADER_BYTES, b"\0")
