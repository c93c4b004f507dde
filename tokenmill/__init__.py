"""Train a byte-level BPE tokenizer, encode a corpus into token files, and prove both right.

The names here are the whole public API. They load on first use, so that `load_tokens` in a training job
imports neither numba nor transformers.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.encoding import encode_corpus
    from .api.training import train_tokenizer
    from .api.validation import validate
    from .arguments import EncodeArguments, TrainArguments, ValidateArguments
    from .encoding.run import EncodeResult
    from .errors import TokenmillError
    from .formats.dataset import TokenDataset
    from .formats.reading import Tokens, load_tokens
    from .formats.split import TokenSplit
    from .tokenizer.public import Tokenizer
    from .training.run import TrainResult
    from .validation.report import ValidateResult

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
    "api.encoding": ("encode_corpus",),
    "api.training": ("train_tokenizer",),
    "encoding.run": ("EncodeResult",),
    "errors": ("TokenmillError",),
    "formats.dataset": ("TokenDataset",),
    "formats.reading": ("Tokens", "load_tokens"),
    "formats.split": ("TokenSplit",),
    "tokenizer.public": ("Tokenizer",),
    "training.run": ("TrainResult",),
    "validation.report": ("ValidateResult",),
    "api.validation": ("validate",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(importlib.import_module(f".{module}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
