"""`datatrove`: `bin` as `.ds`, with `.ds.metadata`. Readers take every `.ds` in a folder, so each split has its own."""

from typing import ClassVar

from .bin import BinFormat, DamagedFileError, Shard


class DatatroveFormat(BinFormat):
    name = "datatrove"
    extension = ".ds"
    capacity: ClassVar = {"uint16": 2**16, "uint32": 2**32}
    names_tokenizer = True
    holds_mask = False  # nanotron never reads `.ds.loss`; folders that have one still open
    trainer_ignores_rows = True

    def shard_name(self, split: str, number: int | None) -> str:
        return f"{split}/{super().shard_name(split, number)}"

    def mask_name(self, shard: Shard) -> str:
        return f"{shard.name}.loss"

    def own_companions(self, shard: Shard) -> list[str]:
        return [shard.index_name, f"{shard.name}.metadata"]

    def write_companions(self, shard: Shard, tokenizer_name: str) -> None:
        metadata = shard.folder.path / self.own_companions(shard)[1]
        metadata.write_bytes(tokenizer_name.encode(errors="surrogateescape") + _figures(shard))

    def check_companions(self, shard: Shard) -> None:
        super().check_companions(shard)
        metadata = self.own_companions(shard)[1]
        if not shard.folder.is_file(metadata) or not shard.folder.read_bytes(metadata).endswith(_figures(shard)):
            raise DamagedFileError(shard.folder, metadata, "is missing, or disagrees with meta.json")


def _figures(shard: Shard) -> bytes:
    return f"|{shard.dtype.itemsize}\n{shard.num_tokens}\n{in_metric(shard.num_tokens)}".encode()


def in_metric(tokens: int) -> str:
    """Three significant digits: 1234567 -> "1.23 MT"."""
    digits, _, exponent = f"{tokens:.2e}".partition("e")
    thousands, rest = divmod(int(exponent), 3)
    return f"{float(digits) * 10**rest:.{2 - rest}f} {' kMGTPE'[thousands].strip()}T"
