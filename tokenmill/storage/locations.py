"""From what a user wrote to a path."""

import os
import re
from pathlib import Path

from ..errors import TokenmillError

_URL = re.compile(r"([a-z0-9]+::)*[a-z][a-z0-9+.-]+:/", re.IGNORECASE)  # pathlib makes s3:/bucket of s3://bucket


def local_path(location: str | os.PathLike[str], what: str) -> Path:
    """Refuses a URL, which would otherwise become a local folder named `s3:`. `what` names it in the message."""
    text = os.fspath(location).removeprefix("file://")
    if _URL.match(text):
        raise TokenmillError(f"{what} {text} is a URL, and must be local. Use a local or mounted folder.")
    return Path(text).expanduser()
