"""A `parquet` shard has a row for each document or packed row, as `load_dataset`, trl and axolotl take it."""

from typing import Any, ClassVar

import numpy as np

from .bin import BinFormat, DamagedFileError, Ends, Shard


class ParquetFormat(BinFormat):
    name = "parquet"
    extension = ".parquet"
    capacity: ClassVar = {"int32": 2**31}

    def index_name(self, shard: Shard) -> str:
        return shard.name

    def companions(self, shard: Shard) -> list[str]:
        return []

    def check_layout(self, shard: Shard) -> None:
        if not shard.folder.is_file(shard.name):
            raise DamagedFileError(shard.folder, shard.name, "is missing")
        _opened(shard)

    def open_ids(self, shard: Shard) -> np.ndarray:
        return _opened(shard).ids

    def open_ends(self, shard: Shard) -> Ends:
        return _opened(shard).ends

    def open_mask(self, shard: Shard) -> np.ndarray:
        return _opened(shard).mask

    def open_row_ends(self, shard: Shard) -> Ends:
        return _opened(shard).row_ends

    def read_ids(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        return self.open_ids(shard)[start:stop]

    def read_mask(self, shard: Shard, start: int, stop: int) -> np.ndarray:
        return self.open_mask(shard)[start:stop].view(np.uint8)


def _opened(shard: Shard) -> Any:
    from .parquet_files import open_parquet  # pyarrow is slow to import

    return open_parquet(shard, shard.folder.version(shard.name))
