"""Token file formats: one module each, its writer beside its reader. All are little-endian."""

from .bin import BinFormat
from .datatrove import DatatroveFormat
from .llmc import LlmcFormat
from .megatron import MegatronFormat
from .npy import NpyFormat
from .olmo import OlmoFormat
from .parquet import ParquetFormat

_KINDS = (BinFormat, NpyFormat, MegatronFormat, LlmcFormat, DatatroveFormat, ParquetFormat, OlmoFormat)
FORMATS = {kind.name: kind() for kind in _KINDS}
