"""What one visitor can do. Their files lie in a folder of their own, which no request can name."""

import base64
import functools
import io
import shutil
import tempfile
import weakref
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final

from ..api.training import train_tokenizer
from ..api.validation import validate
from ..arguments import TrainArguments, ValidateArguments
from ..corpus.files import inspect_file
from ..corpus.spec import Reading
from ..errors import TokenmillError
from ..report.pieces import Piece, pieces_of
from ..tokenizer.names import TOKENIZER_FILES
from ..tokenizer.tokenizer import Tokenizer

MAX_UPLOAD_MB = 20
MAX_VOCAB_SIZE = 65_536
MAX_JOBS = 1
MAX_WAITING = 16
MAX_TEXT_CHARS = 10_000
MAX_SPECIAL_TOKENS = 32
MAX_TOKEN_CHARS = 64
KEPT_SECONDS = 3600
FILE_TYPES = (".txt", ".md", ".jsonl", ".json", ".csv", ".tsv")
ENGINE: Final = "tokenizers"  # typed texts are short, and the kernels would keep a cache for each visitor
YOURS = "Your tokenizer"
HELD_OUT = 0.05
EVAL_DOCUMENTS = 200


@functools.cache
def shared_tokenizer(name: str) -> Tokenizer:
    return Tokenizer.from_pretrained(name, engine=ENGINE)


class Visit:
    def __init__(self) -> None:
        self._folder = Path(tempfile.mkdtemp(prefix="tokenmill-visit-"))
        self.leave = weakref.finalize(self, shutil.rmtree, self._folder, ignore_errors=True)
        self.corpus: Path | None = None
        self.tokenizer: Tokenizer | None = None

    def receive(self, upload: Path) -> None:
        """Take an upload out of the server's shared cache."""
        shutil.rmtree(self._folder / "corpus", ignore_errors=True)
        (self._folder / "corpus").mkdir()
        self.corpus = None
        try:
            corpus = Path(shutil.move(upload, self._folder / "corpus"))
        except OSError:
            raise TokenmillError("That upload is gone. Upload the file again.") from None
        # An archive could hold any amount of text, whatever its name says.
        found = self._explained(inspect_file, str(corpus), Reading())
        is_packed = found.compression or found.kind in ("parquet", "arrow", "tar", "zip")
        if corpus.suffix.lower() not in FILE_TYPES or is_packed:
            raise TokenmillError(f"Upload an uncompressed file of one of these types: {', '.join(FILE_TYPES)}.")
        self.corpus = corpus

    def train(self, *, special_tokens: Sequence[str], compare_with: str | None, **options: Any) -> tuple[str, str]:
        """Returns report.html, and the tokenizer's files and the report as a zip in a data: address."""
        if self.corpus is None:
            raise TokenmillError("Upload a corpus first.")
        if not isinstance(options["vocab_size"], int) or options["vocab_size"] > MAX_VOCAB_SIZE:
            raise TokenmillError(f"The vocabulary size must be a whole number, and at most {MAX_VOCAB_SIZE:,} here.")
        if len(special_tokens) > MAX_SPECIAL_TOKENS or any(len(token) > MAX_TOKEN_CHARS for token in special_tokens):
            raise TokenmillError(f"Give at most {MAX_SPECIAL_TOKENS} special tokens of {MAX_TOKEN_CHARS} characters.")
        output = self._folder / "output"
        source = self._source(self.corpus, options.pop("text_column"), options.pop("sample_by"))
        shared: dict[str, Any] = {"sources": [source], "output_dir": output, "val_fraction": HELD_OUT}
        shared |= {"executor": "local", "overwrite_output_dir": True, "show_progress": False}
        options |= {"special_tokens": list(special_tokens), "num_reserved_tokens": 0}
        self._explained(lambda: train_tokenizer(TrainArguments(**shared, **options)))
        checking = ValidateArguments(**shared, compare_with=compare_with, max_eval_documents=EVAL_DOCUMENTS)
        self._explained(validate, checking)
        self.tokenizer = Tokenizer.from_pretrained(output, engine=ENGINE)
        packed = io.BytesIO()
        with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
            for name in (*TOKENIZER_FILES, "report.html", "report.json"):  # training.json has this server's paths
                archive.write(output / name, name)
        address = f"data:application/zip;base64,{base64.b64encode(packed.getvalue()).decode()}"
        return (output / "report.html").read_text("utf-8"), address

    def _source(self, corpus: Path, text_column: str, sample_by: str) -> dict[str, str]:
        """The form has both settings, and a file takes only the one for its kind."""
        found = self._explained(inspect_file, str(corpus), Reading(text_column=text_column))
        setting = {"sample_by": sample_by} if found.kind == "text" else {"text_column": text_column}
        return {"name": corpus.name, "train_file": str(corpus), **setting}

    def _explained(self, function: Any, *args: object) -> Any:
        try:
            return function(*args)
        except TokenmillError as error:
            message = str(error).replace(f"{self._folder}/corpus/", "").replace(f"{self._folder}/", "")
            raise TokenmillError(message) from None


def warm_up() -> None:
    """Compile the kernels, so that the first visitor to train does not wait for that."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "text.jsonl").write_text('{"text": "a few\\nwords"}')
        options: dict[str, Any] = {"executor": "local", "show_progress": False, "vocab_size": 289, "min_frequency": 0}
        train_tokenizer(TrainArguments(train_file=f"{folder}/text.jsonl", output_dir=f"{folder}/out", **options))


def cut(text: str, tokenizer: Tokenizer) -> list[Piece]:
    if len(text) > MAX_TEXT_CHARS:
        raise TokenmillError(f"Type at most {MAX_TEXT_CHARS:,} characters.")
    return pieces_of(tokenizer, text.encode(errors="replace").decode())
