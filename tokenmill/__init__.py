"""Train a byte-level BPE tokenizer, encode a corpus into token files, and prove both right.

The names here are the whole public API. They load on first use, so that `load_tokens` in a training job
imports neither numba nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .arguments import EncodeArguments, TrainArguments, ValidateArguments
    from .encoding.run import EncodeResult, encode_corpus
    from .errors import TokenmillError
    from .formats.dataset import TokenDataset
    from .formats.reading import Tokens, load_tokens
    from .formats.split import TokenSplit
    from .tokenizer.public import Tokenizer
    from .training.run import TrainResult, train_tokenizer
    from .validation.report import ValidateResult
    from .validation.run import validate

__version__ = "0.1.0"
__all__ = [
    "EncodeArguments",
    "EncodeResult",
    "TokenDataset",
    "TokenSplit",
    "Tokenizer",
    "TokenmillError",
    "Tokens",
    "TrainArguments",
    "TrainResult",
    "ValidateArguments",
    "ValidateResult",
    "encode_corpus",
    "load_tokens",
    "train_tokenizer",
    "validate",
]
_MODULES = {
    "arguments": ("EncodeArguments", "TrainArguments", "ValidateArguments"),
    "encoding.run": ("EncodeResult", "encode_corpus"),
    "errors": ("TokenmillError",),
    "formats.dataset": ("TokenDataset",),
    "formats.reading": ("Tokens", "load_tokens"),
    "formats.split": ("TokenSplit",),
    "tokenizer.public": ("Tokenizer",),
    "training.run": ("TrainResult", "train_tokenizer"),
    "validation.report": ("ValidateResult",),
    "validation.run": ("validate",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
