"""`olmo`: bare ids and a bare mask, though both are named `.npy`, and each document's `start,end` in a `.csv.gz`.

OLMo-core takes its files by a glob, so each split has a folder of its own.
"""

import gzip
import zlib
from collections.abc import Iterator
from typing import ClassVar

from .bin import BinFormat, DamagedFileError, Shard, chunks_of


class OlmoFormat(BinFormat):
    name = "olmo"
    extension = ".npy"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"{split}/token_ids_part_{number or 0:04d}.npy"

    def mask_name(self, shard: Shard) -> str:
        return shard.name.replace("token_ids_", "labels_mask_")

    def own_companions(self, shard: Shard) -> list[str]:
        return [shard.index_name, _bounds_name(shard)]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        with (
            (shard.folder.path / _bounds_name(shard)).open("wb") as file,
            gzip.GzipFile(filename="", mode="wb", compresslevel=1, fileobj=file, mtime=0) as compressed,
        ):
            compressed.writelines(self._bounds(shard))

    def check_companions(self, shard: Shard) -> None:
        super().check_companions(shard)
        if not shard.folder.is_file(_bounds_name(shard)):
            raise DamagedFileError(shard.folder, _bounds_name(shard), "is missing")

    def check_second_index(self, shard: Shard) -> None:
        try:
            with shard.folder.open(_bounds_name(shard)) as file, gzip.open(file) as stored:
                agrees = all(stored.read(len(lines)) == lines for lines in self._bounds(shard)) and not stored.read(1)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            agrees = False
        if not agrees:
            raise DamagedFileError(shard.folder, _bounds_name(shard), f"disagrees with {shard.index_name}")

    def _bounds(self, shard: Shard) -> Iterator[bytes]:
        """The lines of the `.csv.gz`, many at a time."""
        index = self.open_ends(shard)
        start = 0
        for chunk in chunks_of(shard.num_documents):
            ends = index[chunk].tolist()
            yield "".join(map("{},{}\n".format, [start, *ends], ends)).encode()
            start = ends[-1]


def _bounds_name(shard: Shard) -> str:
    return f"{shard.name.removesuffix('.npy')}.csv.gz"
