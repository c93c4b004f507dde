"""What the planned files are: said in the log, and held against the reading arguments."""

import logging
from collections import Counter
from collections.abc import Iterable, Sequence

from ..errors import TokenmillError
from .detection import split_suffixes
from .files import SKIPPED_KINDS, InputFile
from .spec import Reading

logger = logging.getLogger(__name__)
DATASET = "dataset"  # stands beside the kinds of file, for an input that is not files
_TEXT_KINDS = ("text", "jsonl", "json", "csv", "tsv")
_RECORD_KINDS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", DATASET)
# The arguments that act on some kinds of input only, and those kinds.
_USED_BY = {
    **dict.fromkeys(("messages_column", "prompt_column"), _RECORD_KINDS),
    **dict.fromkeys(("text_template", "text_column", "filters", "id_column"), _RECORD_KINDS),
    "json_field": ("json",),
    "delimiter": ("csv", "tsv"),
    "quoting": ("csv", "tsv"),
    "sample_by": ("text",),
    "document_separator": ("text",),
    "text_encoding": _TEXT_KINDS,
}


def log_files(name: str, files: Sequence[InputFile], reading: Reading) -> None:
    """Count the files by name and kind, so that a stray README shows."""
    labels: Counter[str] = Counter()
    for (suffixes, kind), count in Counter((split_suffixes(file.path), file.kind) for file in files).items():
        if kind not in SKIPPED_KINDS:
            labels[f"{''.join(suffixes) or 'unsuffixed'} as {kind}"] += count
    if labels:
        listing = ", ".join(f"{count:,} {label}" for label, count in labels.most_common())
        logger.info("%s: reading %s file(s): %s.", name, f"{labels.total():,}", listing)
    if reading.filters and (paths := [file.path for file in files if file.kind == "text"]):
        message = "%s: --filters do not apply to %s plain text file(s), such as %s. They are read whole."
        logger.warning(message, name, f"{len(paths):,}", paths[0])
    for kind in SKIPPED_KINDS:
        if paths := [file.path for file in files if file.kind == kind]:
            logger.warning("%s: skipped %s %s file(s), such as %s.", name, f"{len(paths):,}", kind, paths[0])


def refuse_idle_arguments(sources: Iterable[tuple[Reading, set[str]]]) -> None:
    """A reading argument that does nothing means that the files are not what the user takes them for.

    `sources` gives each one's arguments and its kinds of input. What several inherit need only act on one.
    """
    sources = [(reading, kinds) for reading, kinds in sources if kinds.difference(SKIPPED_KINDS)]
    for name, used_by in _USED_BY.items():
        given = {getattr(reading, name) for reading, _ in sources} - {getattr(Reading(), name)}
        for value in sorted(given, key=repr):
            users = [(reading, kinds) for reading, kinds in sources if getattr(reading, name) == value]
            if name == "text_column" and all(each.text_template or each.is_conversations for each, _ in users):
                continue  # it only repeats another argument's first field
            found = {kind for _, kinds in users for kind in kinds}
            if found.isdisjoint(used_by):
                raise TokenmillError(
                    f"--{name} would do nothing: it applies to {_listing(used_by)} files, and these are read as "
                    f"{_listing(sorted(found.difference(SKIPPED_KINDS)))}. Leave it out, or pass --file_type."
                )


def _listing(kinds: Iterable[str]) -> str:
    return ", ".join(kind for kind in kinds if kind != DATASET) or "a dataset"
