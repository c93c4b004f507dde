"""`npy`: `bin` after NumPy's header."""

import io
from typing import Any

import numpy as np

from .bin import BinFormat


class NpyFormat(BinFormat):
    name = "npy"
    extension = ".npy"

    def header(self, dtype: np.dtype[Any], num_tokens: int) -> bytes:
        # NumPy pads the header to leave room for any length.
        header = io.BytesIO()
        np.lib.format.write_array_header_1_0(
            header, {"descr": dtype.str, "fortran_order": False, "shape": (num_tokens,)}
        )
        return header.getvalue()
