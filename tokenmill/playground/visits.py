"""Hold what a visitor works with: the tokenizers on offer, an upload that no request can name, and its training."""

import base64
import contextlib
import functools
import io
import json
import logging
import multiprocessing
import os
import secrets
import shutil
import tempfile
import threading
import weakref
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.pool import AsyncResult, ThreadPool
from pathlib import Path
from typing import Any, NamedTuple

from ..arguments import TrainArguments, ValidateArguments
from ..arguments.checks import require
from ..corpus.compression import compression_of
from ..corpus.detection import inspect_file
from ..corpus.input_file import HEAD_BYTES
from ..corpus.source import Reading
from ..errors import Setting, TokenmillError
from ..report.page import render_report
from ..storage.manifests import TrainingManifest
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import TOKENIZER_FILES, TokenizerFiles
from ..tokenizer.loading import find_files
from ..training.run import train_tokenizer
from ..validation.report import JSON_FILE, PAGE_FILE
from ..validation.run import validate
from .wording import (
    FILE_TYPES,
    LABELS,
    MAX_SPECIAL_TOKENS,
    MAX_TOKEN_CHARS,
    MAX_UPLOAD_BYTES,
    MAX_UPLOAD_MB,
    MAX_VOCAB_SIZE,
    MAX_WAITING,
    MIN_VOCAB_SIZE,
    UPLOAD_TEXT,
    explain,
    reword_report,
)

YOURS = "Your tokenizer"
HELD_OUT = 0.05
MIN_DOCUMENTS_TO_HOLD_OUT = 20  # of fewer, the one that is held out may be most of the text
EVAL_DOCUMENTS = 200
_QUIETLY: dict[str, Any] = {"executor": "local", "show_progress": False}
_KINDS = ("text", "jsonl", "json", "csv", "tsv")  # any other could hold far more text than its size says


class Shelf:
    """This offers tokenizers by label, so that a visitor never sees or names a path.

    Each is loaded in the background when it is first chosen, so that a slow Hub holds nobody up.
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._names = _by_label(names)
        self.labels = list(self._names)
        self._pool = ThreadPool(len(self._names))  # unlike an executor's, its threads do not delay the server's exit
        self._loads: dict[str, AsyncResult[Backend]] = {}
        self._lock = threading.Lock()

    def get(self, label: str, *, wait: float | None, retry: bool = False) -> Backend | None:
        """Return a tokenizer, or None if it is still loading after `wait` seconds. A failure lasts until a `retry`."""
        with self._lock:
            load = self._loads.get(label)
            if load is None or (retry and load.ready() and not load.successful()):
                load = self._loads[label] = self._pool.apply_async(_labelled, (label, self._names[label]))
        try:
            return load.get(wait)
        except multiprocessing.TimeoutError:
            return None


def _by_label(names: Sequence[str]) -> dict[str, str]:
    labels: dict[str, str] = {}
    for name in names:
        path = Path(name).resolve()
        label = (path.parent if path.name == "tokenizer.json" else path).name if path.exists() else name
        labels[f"{label} ({len(labels) + 1})" if label in (*labels, YOURS) else label] = name
    return labels


def _labelled(label: str, name: str | Path) -> Backend:
    """Load a tokenizer into memory, under the label by which visitors know it."""
    files = TokenizerFiles(label, None, find_files(name, flag="TOKENIZER").contents)
    # Typed texts are short, and the kernels would keep a cache for each visitor.
    tokenizer = Backend(files, engine="tokenizers")
    require(tokenizer.vocab_size, f"{name} has no tokens. Offer another tokenizer.")
    return tokenizer


def require_size(name: str, size: int) -> None:
    if size > MAX_UPLOAD_BYTES:
        raise TokenmillError(f"{name} is over the limit of {MAX_UPLOAD_MB} MB", "upload a part of it")


class Corpus:
    """This owns an upload, which is deleted with the last reference to it, so that a training keeps its own."""

    def __init__(self, name: str, upload: Path) -> None:
        """Take over an upload, or raise `TokenmillError` if it cannot be trained on. `name` is only shown."""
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
        """Return the file's type by its content, whatever its name says."""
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
        """Put the file's own name in place of this server's path in any error."""
        try:
            yield
        except TokenmillError as error:
            raise TokenmillError(error.problem.replace(str(self.path), self.name), error.remedies) from None


class Form(NamedTuple):
    """These are the controls of the Train tab, as the visitor left them."""

    sample_by: str = "paragraph"
    text_column: str = "text"
    skips_bad_records: bool = False
    vocab_size: float | None = 4096
    pre_tokenizer: str = "cl100k"
    individual_digits: bool = False
    special_tokens: str = "<|endoftext|>"


@dataclass(frozen=True)
class Trained:
    """This is what a training leaves in memory, once its folder is gone."""

    corpus_name: str
    corpus_id: str
    form: Form
    tokenizer: Backend
    skipped_records: int
    compared: str | None  # what the report compares it with
    report: str  # report.html
    download: str  # a data: address for a zip of the tokenizer's files and the report


def train(corpus: Corpus, form: Form, other: Backend | None) -> Trained:
    """Train and validate, with a report that compares with `other`. Bad input raises `TokenmillError`."""
    try:
        return _train(corpus, form, other)
    except TokenmillError as error:
        raise TokenmillError(error.problem, *(each for each in error.remedies if _helps(corpus, form, each))) from None


def _helps(corpus: Corpus, form: Form, remedy: str | Setting) -> bool:
    """Return whether a remedy applies to this kind of file, and would change the form."""
    match remedy:
        case Setting("sample_by", kind):
            return corpus.is_plain_text and kind != form.sample_by
        case Setting("text_column", column):
            return not corpus.is_plain_text and column != form.text_column.strip()
        case Setting("on_bad_record"):
            return not corpus.is_plain_text and not form.skips_bad_records and _has_good_record(corpus, form)
    return True


def _has_good_record(corpus: Corpus, form: Form) -> bool:
    """Return whether anything would be left to train on once the bad records are skipped."""
    source = _source(corpus, form._replace(skips_bad_records=True))
    with tempfile.TemporaryDirectory(prefix="tokenmill-training-") as scratch, contextlib.suppress(TokenmillError):
        train_tokenizer(
            TrainArguments(sources=[source], output_dir=scratch, cache_dir=scratch, vocab_size=300, **_QUIETLY)
        )
        return True
    return False


def _train(corpus: Corpus, form: Form, other: Backend | None) -> Trained:
    compared = other.name if other else None
    if compared == YOURS:
        compared = "your previous tokenizer"
    with tempfile.TemporaryDirectory(prefix="tokenmill-training-") as scratch, corpus.named_in_errors():
        output = Path(scratch, "output")
        shared: dict[str, Any] = {"sources": [_source(corpus, form)], "output_dir": output, "val_fraction": HELD_OUT}
        shared |= _QUIETLY | {"cache_dir": scratch}  # the word counts hold the visitor's words, and go with the rest
        result = None
        with contextlib.suppress(TokenmillError):  # all text may be held out; any other fault comes again below
            result = train_tokenizer(TrainArguments(**shared, **_vocabulary(form)))
        is_mostly_held_out = result and corpus.is_plain_text and result.num_bytes < corpus.size / 2
        if result is None or result.num_documents < MIN_DOCUMENTS_TO_HOLD_OUT or is_mostly_held_out:
            shared |= {"val_fraction": 0, "overwrite_output_dir": True}
            result = train_tokenizer(TrainArguments(**shared, **_vocabulary(form)))
        beside = None
        if other:  # as a file, so that validation does not ask the Hub again
            beside = os.path.join(scratch, "compared.json")
            Path(beside).write_bytes(other.files.tokenizer_json)
        validate(ValidateArguments(**shared, compare_with=beside, max_eval_documents=EVAL_DOCUMENTS))
        report = json.loads((output / JSON_FILE).read_bytes())
        reword_report(report, name=YOURS, compared=compared, helps=functools.partial(_helps, corpus, form))
        page = render_report(report)
        Store(output).write_json(JSON_FILE, report)
        Store(output).write_bytes(PAGE_FILE, page.encode(errors="backslashreplace"))
        manifest = json.loads((output / TrainingManifest.file_name).read_bytes())
        return Trained(
            corpus_name=corpus.name,
            corpus_id=corpus.id,
            form=form,
            tokenizer=_labelled(YOURS, output),
            skipped_records=sum(source["skipped"]["bad_records"] for source in manifest["sources"].values()),
            compared=compared,
            report=page,
            download=_zipped(output),
        )


def _source(corpus: Corpus, form: Form) -> dict[str, str]:
    """Return the file's reading arguments: the form's setting for plain text, or the one for records."""
    source = {"name": corpus.name, "train_file": str(corpus.path)}
    source["on_bad_record"] = "skip" if form.skips_bad_records else "error"
    if corpus.is_plain_text:
        return source | {"sample_by": form.sample_by}
    column = (form.text_column or "").strip()
    require(column, f"Fill in “{LABELS['text_column']}” with the field or column that holds the text of {corpus.name}.")
    return source | {"text_column": column}


def _vocabulary(form: Form) -> dict[str, Any]:
    size = form.vocab_size
    require(
        size in range(MIN_VOCAB_SIZE, MAX_VOCAB_SIZE + 1),
        f"“{LABELS['vocab_size']}” must be a whole number from {MIN_VOCAB_SIZE:,} to {MAX_VOCAB_SIZE:,} here.",
    )
    special_tokens = (form.special_tokens or "").split()
    require(
        len(special_tokens) <= MAX_SPECIAL_TOKENS and all(len(token) <= MAX_TOKEN_CHARS for token in special_tokens),
        f"“{LABELS['special_tokens']}” takes at most {MAX_SPECIAL_TOKENS} tokens of {MAX_TOKEN_CHARS} characters.",
    )
    return {
        "vocab_size": size,
        "pre_tokenizer": form.pre_tokenizer,
        "individual_digits": form.individual_digits,
        "special_tokens": special_tokens,
        "num_reserved_tokens": 0,
    }


def _zipped(output: Path) -> str:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED) as archive:
        for name in (*TOKENIZER_FILES, PAGE_FILE, JSON_FILE):  # training.json has this server's paths
            archive.write(output / name, name)
    return f"data:application/zip;base64,{base64.b64encode(packed.getvalue()).decode()}"


_trainer = functools.cache(lambda: ThreadPool(1))  # unlike an executor's, its thread does not delay the server's exit
_places = threading.Semaphore(1 + MAX_WAITING)


@dataclass(eq=False)
class Visit:
    """Gradio's session holds this for one visitor, and forgets it an hour after they leave."""

    corpus: Corpus | None = None  # the last upload, unless it was refused
    trained: Trained | None = None  # the last training that succeeded
    form: Form | None = None  # of the last training that was started
    problem: str = ""  # why that one failed
    is_training: bool = False  # or waiting to

    def start(self, form: Form, other: Backend | None) -> None:
        """Queue a training, which goes on whatever becomes of the page. A failure leaves the last result as it was."""
        if self.is_training:
            return
        if self.corpus is None:
            raise TokenmillError("Upload a corpus first.")
        _vocabulary(form)  # so that nobody waits to hear of a wrong setting
        require(_places.acquire(blocking=False), f"{MAX_WAITING} visitors are waiting to train. Try again in a minute.")
        self.form, self.problem, self.is_training = form, "", True
        _trainer().apply_async(self._run, (self.corpus, form, other))

    def _run(self, corpus: Corpus, form: Form, other: Backend | None) -> None:
        try:
            self.trained = train(corpus, form, other)
        except TokenmillError as error:
            self.problem = explain(error)
        except Exception:
            logging.getLogger(__name__).exception("A training crashed.")
            self.problem = "The training failed through a fault in tokenmill, which the server has logged."
        finally:
            self.is_training = False
            _places.release()

    def choose(self, shelf: Shelf, label: str, *, wait: float, retry: bool = False) -> Backend | None:
        """Return a tokenizer by its label, or None for one that is still loading or not yet trained."""
        if label == YOURS:
            return self.trained.tokenizer if self.trained else None
        return shelf.get(label, wait=wait, retry=retry)


# By a random key that the browser's tab keeps, since a reload starts a new session.
_visits: weakref.WeakValueDictionary[str, Visit] = weakref.WeakValueDictionary()


def resume(key: str, new: Visit) -> Visit:
    """Return the visit that had this key before a reload, or else `new`."""
    return _visits.setdefault(key, new)
