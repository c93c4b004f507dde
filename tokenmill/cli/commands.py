"""Each command parses its arguments, calls the library, prints a summary and returns the exit code."""

import argparse
import contextlib
import importlib
import logging
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import tokenmill

from ..arguments import EncodeArguments, TrainArguments, ValidateArguments
from ..cores import MainRankError, launched_rank
from ..errors import TokenmillError, counted, printable

DONE, CHECK_FAILED, BAD_INPUT = range(3)
# A command that is no job has a module of its name, with a `main`.
DESCRIPTIONS = {
    "train": "Train a byte-level BPE tokenizer.",
    "encode": "Encode a corpus into token files.",
    "validate": "Check a tokenizer and its token files.",
    "show": "Summarize token files, or print their documents with their origins.",
    "carry": "Carry a model's embeddings over to a tokenizer that was adapted from its own.",
    "compile": "Compile the kernels ahead of time, into NUMBA_CACHE_DIR or the user's cache.",
}


def _say(line: str) -> None:
    with contextlib.suppress(BrokenPipeError):  # as when the output goes to `head`; the exit code must still be true
        print(printable(line), flush=True)


def _start_clock() -> Callable[[int], str]:
    """Return a function that words the pace of some bytes of text since now, apart from what compiling has taken."""
    from numba.core import event

    started = time.monotonic()
    listener = event.TimingListener()
    event.register("numba:compile", listener)

    def pace(text_bytes: int) -> str:
        compiling = listener.duration if listener.done else 0
        seconds = time.monotonic() - started - compiling
        said = f"{text_bytes / 1e6:,.1f} MB of text in {seconds:,.1f} s ({text_bytes / 1e6 / seconds:,.1f} MB/s"
        return f"{said}, apart from {compiling:.0f} s of compiling)" if compiling else f"{said})"

    return pace


def _train(arguments: TrainArguments) -> int:
    pace = _start_clock()
    result = tokenmill.train_tokenizer(arguments)
    if result.up_to_date:
        _say(f"Nothing to do: the tokenizer in {result.output_dir} is already up to date.")
    elif not result.num_documents:
        _say(f"The tokenizer is in {result.output_dir}. It has {result.vocab_size:,} ids, and no text was read.")
    else:
        documents = counted(result.num_documents, "document")
        _say(f"Trained {result.vocab_size:,} tokens on {documents}, {pace(result.num_bytes)}.")
        _say(f"The tokenizer is in {result.output_dir}.")
    if result.hub_url:
        _say(f"Uploaded to {result.hub_url}.")
    return DONE


def _encode(arguments: EncodeArguments) -> int:
    pace = _start_clock()
    result = tokenmill.encode_corpus(arguments)
    if arguments.count_only:
        for name, source in result.sources.items():
            splits = (f"{source[split]['tokens']:,} {split}" for split in ("train", "val"))
            documents = counted(source["documents"], "document")
            _say(f"{name}: {documents}, {source['tokens']:,} tokens ({', '.join(splits)})")
        _say(f"Counted {pace(result.num_bytes)}. Nothing was written.")
    elif result.up_to_date:
        _say(f"Nothing to do: the token files in {result.tokens_dir} are already up to date.")
    else:
        _say(f"Encoded {pace(result.num_bytes)} into {result.tokens_dir}, as {result.dtype}.")
    _say(f"train: {result.train_tokens:,} tokens in {counted(result.train_documents, 'document')}")
    _say(f"val: {result.val_tokens:,} tokens in {counted(result.val_documents, 'document')}")
    return DONE


def _validate(arguments: ValidateArguments) -> int:
    from .table import print_result

    result = tokenmill.validate(arguments)
    with contextlib.suppress(BrokenPipeError, SystemExit):  # rich exits on a closed pipe
        print_result(result)
    for what in result.not_checked:
        _say(f"Not checked: {what}.")
    if failed := [check.name for check in result.checks if not check.passed]:
        _say(f"FAILED: {', '.join(failed)}.")
    _say(f"{result.verdict}. The report is in {str(result.report_path).removesuffix('.json')}.html and .json.")
    return DONE if result.passed else CHECK_FAILED


# For each job: its arguments, its command, and the function that a launcher's other ranks call.
JOBS: dict[str, tuple[Any, Callable[[Any], int], str]] = {
    "train": (TrainArguments, _train, "train_tokenizer"),
    "encode": (EncodeArguments, _encode, "encode_corpus"),
    "validate": (ValidateArguments, _validate, "validate"),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise TokenmillError(f"{message}. See --help.")


class _LogHandler(logging.Handler):
    """This handler writes above any progress bar, with nothing that a terminal would act on."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        tqdm.write(prefix + printable(record.getMessage()), file=sys.stderr)


def _run_job(name: str, argv: Sequence[str], prog: str) -> int:
    from ..arguments.parsing import parse_arguments

    kind, command, function = JOBS[name]
    arguments = parse_arguments(kind, argv, prog=prog, description=DESCRIPTIONS[name])
    if arguments.num_workers:
        os.environ["RAYON_NUM_THREADS"] = str(arguments.num_workers)  # the reference's own threads
    rank = launched_rank()
    if rank is not None and arguments.executor == "auto":  # every rank runs this same command
        arguments.executor = "ray" if arguments.ray_address else "accelerate"
    if not rank or arguments.executor != "accelerate":
        return command(arguments)
    getattr(tokenmill, function)(arguments)
    return DONE


def run_command(name: str, argv: Sequence[str], prog: str) -> int:
    """Run a command with its log on stderr, and return its exit code. `prog` is its name in the help."""
    logger = logging.getLogger("tokenmill")
    handler = _LogHandler()
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        if name in JOBS:
            return _run_job(name, argv, prog)
        parser = _Parser(prog=prog, description=DESCRIPTIONS[name], allow_abbrev=False)
        with contextlib.suppress(BrokenPipeError):
            importlib.import_module(f".{name}", __package__).main(parser, argv)
        return DONE
    except MainRankError:
        return DONE  # a launcher that saw this rank fail first would end the main one before it has said why
    except SystemExit as exit_after_help:
        return int(exit_after_help.code or 0)
    except TokenmillError as error:
        message = str(error)
    except OSError as error:
        message = f"{error.filename or 'A file operation failed'}: {error.strerror or error}."
    except MemoryError:
        message = "Out of memory. Lower --num_workers, or for training pass --max_train_bytes."
    finally:
        logger.removeHandler(handler)
    print(f"error: {printable(message)}", file=sys.stderr)
    return BAD_INPUT
