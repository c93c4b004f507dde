"""A visitor's file. It leaves the server's shared cache at once, for a folder that no request can name."""

import contextlib
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from pathlib import Path

from ..corpus.compression import compression_of
from ..corpus.files import inspect_file
from ..corpus.filesystem import HEAD_BYTES
from ..corpus.spec import Reading
from ..errors import TokenmillError
from .limits import FILE_TYPES, MAX_UPLOAD_BYTES, MAX_UPLOAD_MB
from .wording import UPLOAD_TEXT

_KINDS = ("text", "jsonl", "json", "csv", "tsv")  # any other could hold far more text than its size says


def require_size(name: str, size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise TokenmillError(f"{name} is over the limit of {MAX_UPLOAD_MB} MB", "upload a part of it")


class Corpus:
    """The file is deleted with the last reference to it, so a training keeps its own while another is uploaded."""

    def __init__(self, name: str, upload: Path) -> None:
        """`name` is only shown. Raises `TokenmillError` for a file that cannot be trained on."""
        self.name = name
        self.id = secrets.token_hex()
        folder = tempfile.mkdtemp(prefix="tokenmill-corpus-")
        delete = weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        suffix = next((each for each in FILE_TYPES if name.lower().endswith(each)), "")
        self.path = Path(folder, f"corpus{suffix}")
        try:
            shutil.move(upload, self.path)
            self.size = self.path.stat().st_size
            self.is_plain_text = self._checked_kind() == "text"
        except BaseException:
            delete()
            raise

    def _checked_kind(self) -> str:
        """By the content, whatever the name says."""
        require_size(self.name, self.size)
        if not self.path.suffix:
            raise TokenmillError(f"{self.name} is of a type that is not read here", UPLOAD_TEXT)
        with self.path.open("rb") as file:
            if compression_of(file.read(HEAD_BYTES)):
                raise TokenmillError(f"{self.name} is compressed", UPLOAD_TEXT)
        with self.named_in_errors():
            kind = inspect_file(str(self.path), Reading()).kind
        if kind == "empty":
            raise TokenmillError(f"{self.name} is empty", "upload a file that holds text")
        if kind not in _KINDS:
            raise TokenmillError(f"{self.name} is a {kind} file, whatever its name says", UPLOAD_TEXT)
        return kind

    @contextlib.contextmanager
    def named_in_errors(self) -> Iterator[None]:
        """The visitor reads the file's own name in place of this server's path."""
        try:
            yield
        except TokenmillError as error:
            raise TokenmillError(error.problem.replace(str(self.path), self.name), error.remedies) from None
