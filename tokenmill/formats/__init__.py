"""Token files have one of these formats, each a subclass of `BinFormat`. All are little-endian."""

from .bin import BinFormat, NpyFormat
from .parquet import ParquetFormat
from .trainers import DatatroveFormat, LlmcFormat, MegatronFormat, OlmoFormat

_KINDS = (BinFormat, NpyFormat, MegatronFormat, LlmcFormat, DatatroveFormat, ParquetFormat, OlmoFormat)
FORMATS = {kind.name: kind() for kind in _KINDS}
