"""Checks of the one text, or the one list of ids, that a user hands to `Tokenizer`."""

from typing import Any

import numpy as np

from ..errors import TokenmillError
from ..kernels.ragged import Array


def utf8_of(text: object, what: str) -> bytes:
    """`what` names the text in a message."""
    if not isinstance(text, str):
        raise TokenmillError(f"{what} must be a str, not {type(text).__name__}. Convert it, or leave it out.")
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise TokenmillError(
            f"{what} has a lone surrogate, {text[error.start]!a}, at character {error.start:,}. "
            'Repair it first, as with text.encode(errors="replace").decode().'
        ) from None


def whole_numbers(ids: Any) -> Array:
    """From a list, an iterator, a NumPy or Arrow array, or one row of what `encode_batch` returns."""
    listed = ids.as_py() if hasattr(ids, "as_py") else ids
    try:
        numbers = np.asarray(listed if hasattr(listed, "__array__") else list(listed))
    except (TypeError, ValueError):
        numbers = np.asarray(None)
    if numbers.ndim != 1 or (len(numbers) and numbers.dtype.kind not in "iu"):
        raise TokenmillError(f"decode takes the ids of one text, as a flat list of whole numbers, not {ids!r:.60}.")
    return numbers.astype(np.int64)
