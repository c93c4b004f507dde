"""`transformers.HfArgumentParser`, loaded from its own file.

Importing the `transformers` package takes a second or more, which would double the time of a small job.
"""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any


def _load() -> Any:
    try:
        package = importlib.util.find_spec("transformers")
        source = Path((package and package.origin) or "").with_name("hf_argparser.py")
        spec = importlib.util.spec_from_file_location("hf_argparser", source)
        assert spec and spec.loader
        module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    except (ImportError, OSError, ValueError):  # a release in which that file has moved, or needs its package
        module = importlib.import_module("transformers")
    return module.HfArgumentParser


if TYPE_CHECKING:
    from transformers import HfArgumentParser as HfArgumentParser
else:
    HfArgumentParser = _load()
