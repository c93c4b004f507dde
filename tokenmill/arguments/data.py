"""These arguments say what to read and how. All three scripts take them."""

import codecs
import re
from dataclasses import dataclass, fields
from typing import Any, Literal

from ..corpus.fields import parse_filters, parse_template
from ..corpus.source import EncodingErrors, FileType
from ..errors import TokenmillError
from ..storage.locations import is_url, shown
from .checks import Texts, as_flags_read, as_list, check_types, option, parse_json, require, require_range, suggest

# Names an input, so a source in `sources` does not inherit it from the top level.
INPUT_FIELDS = (
    "dataset_name",
    "dataset_config_name",
    "data_files",
    "train_file",
    "validation_file",
    "validation_split",
)
DATASET_FIELDS = (
    "dataset_config_name",
    "dataset_split",
    "dataset_revision",
    "data_files",
    "validation_split",
    "streaming",
)
FILE_FIELDS = ("file_type", "json_field", "delimiter", "quoting", "sample_by", "document_separator", "text_encoding")
# Each says what a document is in plain text, so one that a source sets overrides the other from the top level.
_DOCUMENT_FIELDS = ("sample_by", "document_separator")
# Likewise, each says what a document is in a record.
CONTENT_FIELDS = ("text_column", "text_template", "messages_column", "prompt_column")


@dataclass(kw_only=True)
class ReadingArguments:
    """What to read, and how"""

    dataset_name: str | None = option(None, "A Hub dataset, a dataset folder or a loader's name, for load_dataset.")
    dataset_config_name: str | None = option(None, "The dataset's configuration.")
    dataset_split: str | None = option(
        None, "The dataset's split. With --train_file, 'all' reads validation and test files too. (default: train)"
    )
    dataset_revision: str | None = option(None, "The dataset's branch, tag or commit.")
    data_files: Texts = option(None, "Read only these files of the dataset.")
    streaming: bool = option(False, "Stream the dataset, with no copy on disk.")
    cache_dir: str | None = option(None, "Where downloads and word counts are kept. (default: the user's cache)")
    train_file: Texts = option(
        None, "Files, folders or globs: text, JSONL, JSON, CSV, TSV, Parquet or Arrow; plain, compressed, tar or zip."
    )
    validation_file: Texts = option(None, "Held-out files, in place of --val_fraction.")
    validation_split: str | None = option(None, "The dataset's held-out split, in place of --val_fraction.")
    text_column: str = option("text", "The field that holds the text. Use dots for a nested one: meta.body.")
    text_template: str | None = option(
        None, "Make each document of several fields, in place of --text_column: '{title}\\n\\n{body}'."
    )
    messages_column: str | None = option(
        None, "The source is conversations, and this field holds each one's messages: role and content, or ShareGPT's."
    )
    prompt_column: str | None = option(None, "The source is conversations, and this field holds each one's prompt.")
    completion_column: str | None = option(
        None, "The field that holds the assistant's answer to --prompt_column or --text_template."
    )
    drop_fields: Texts = option(
        None, "Fields of a conversation to leave out on purpose, such as tools, reasoning_content or input."
    )
    filters: str | None | list[Any] = option(
        None, 'Keep only the records that pass, as JSON and as in pyarrow: [["score", ">", 3]].'
    )
    id_column: str | None = option(None, "A field to keep as each document's id.")
    file_type: FileType | None = option(None, "Read the files as this type, whatever their names. (default: detected)")
    json_field: str | None = option(None, 'The key that holds the list of records, as in {"data": [...]}.')
    delimiter: str | None = option(None, "The character between the cells of a CSV or TSV file. (default: detected)")
    quoting: Literal["csv", "none"] | None = option(
        None, "Whether quotes enclose cells, or are plain text. (default: csv, and for TSV detected)"
    )
    sample_by: Literal["line", "paragraph", "document"] | None = option(
        None, "What a document is in plain text. With 'document', every file is plain text. (default: detected)"
    )
    document_separator: str | None = option(
        None, "In plain text, a document is what lies between these strings; \\n is a newline."
    )
    text_encoding: str | None = option(None, "The encoding of files with no byte order mark. (default: UTF-8)")
    encoding_errors: EncodingErrors = option(
        "strict", "Invalid bytes make a bad record, are replaced by U+FFFD, or are dropped. Repairs are counted."
    )
    on_bad_record: Literal["error", "skip"] = option(
        "error", "Stop at a record that is unreadable, or count and skip it."
    )
    max_documents: int | None = option(None, "Read only the first N documents of each source's training data.")
    epochs: float | None = option(
        None, "How many times a source may be used; with no budget, it is written that often. Encoding only."
    )
    max_document_chars: int | None = option(None, "Train on the first N characters of each document. Training only.")

    def check_reading(self) -> None:
        require_range(self, 1, "max_documents", "max_document_chars")
        require(not (self.dataset_name and self.train_file), "Pass --dataset_name or --train_file, not both.")
        name = self.dataset_name or ""
        require(
            not is_url(name) or (name.startswith("hf://") and shown(name) == name),
            f"--dataset_name {shown(name)} is a URL. Give a Hub dataset's name, or pass files as --train_file.",
        )
        require(
            not (self.validation_file and self.validation_split),
            "Pass --validation_file or --validation_split, not both.",
        )
        require(not (self.sample_by and self.document_separator), "Pass --sample_by or --document_separator, not both.")
        require(
            self.sample_by != "document" or self.file_type in (None, "text"),
            f"--sample_by document reads each file whole, not as --file_type {self.file_type}. Pass one of them.",
        )
        require(self.epochs is None or self.epochs > 0, f"--epochs must be above 0, not {self.epochs}.")
        given = [name for name in CONTENT_FIELDS if getattr(self, name) != getattr(ReadingArguments, name)]
        if len(given) > 1:
            raise TokenmillError(f"Pass --{given[0]} or --{given[1]}, not both.")
        require(
            bool(self.prompt_column or (self.text_template and self.completion_column)) == bool(self.completion_column),
            "--prompt_column and --completion_column go together. Pass both, or --messages_column.",
        )
        require(
            not self.prompt_column or self.prompt_column != self.completion_column,
            "--prompt_column and --completion_column name the same field. If it has both, pass --messages_column.",
        )
        if self.text_template:
            parse_template(self.text_template)
        if self.filters:
            parse_filters(self.filters)
        if self.delimiter in ("\\t", "tab"):
            self.delimiter = "\t"
        require(
            self.delimiter is None or (len(self.delimiter) == 1 and self.delimiter not in '"\r\n'),
            f"--delimiter must be one character other than a quote or a newline, or 'tab'; not {self.delimiter!r}.",
        )
        if self.text_encoding:
            try:
                b"text".decode(self.text_encoding, "ignore")
            except (LookupError, ValueError):
                raise TokenmillError(
                    f"--text_encoding {self.text_encoding} is no known encoding. Try utf-8, cp1252 or utf-16-le."
                ) from None
            self.text_encoding = codecs.lookup(self.text_encoding).name


@dataclass(kw_only=True)
class SourceArguments(ReadingArguments):
    """This is one part of the corpus, with its own reading arguments."""

    name: str
    weight: float | None = None

    def __post_init__(self) -> None:
        check_types(self)
        self.check_reading()
        require(self.weight is None or self.weight > 0, f"weight must be above 0, not {self.weight}.")
        if self.dataset_name:
            for name in FILE_FIELDS:
                require(
                    getattr(self, name) is None or self.validation_file,
                    f"--{name} applies only to files in --train_file. Pass them there, or leave it out.",
                )
        else:
            for name in DATASET_FIELDS:
                is_for_files = name == "dataset_split" and self.dataset_split == "all"
                require(
                    not getattr(self, name) or is_for_files,
                    f"--{name} needs --dataset_name. For local files, use --train_file.",
                )


@dataclass(kw_only=True)
class DataArguments(ReadingArguments):
    """Mixtures and held-out data"""

    sources: str | None | list[dict[str, Any]] = option(
        None,
        'Several named sources, as JSON: [{"name": "web", "weight": 0.7, "train_file": "web/"}, ...]. '
        "Each takes any argument of the group above.",
    )
    val_fraction: float | None = option(
        None,
        "The share of documents to hold out, chosen by a hash of their text. "
        "(default: training uses everything, and encoding holds out 0.1%)",
    )
    split_seed: int = option(0, "Seeds the hash that chooses held-out documents.")
    seed: int = option(1337, "Seeds sampling and shuffling. It never moves a document between splits.")

    def check_data(self) -> None:
        self.check_reading()
        require_range(self, 0, "split_seed", "seed", high=2**64 - 1)
        require(
            self.val_fraction is None or 0 <= self.val_fraction < 1,
            f"--val_fraction must be at least 0 and under 1, not {self.val_fraction}. For 1%, pass 0.01.",
        )
        sources = resolve_sources(self)
        names = [source.name for source in sources]
        for name in names:
            require(names.count(name) == 1, f"Two sources are named {name!r}. Give each its own name.")
        require(
            len({source.weight is None for source in sources}) <= 1,
            "Some sources have a weight and some have none. Give a weight to all of them, or to none.",
        )
        require(
            not (self.val_fraction and sources and all(names_held_out(source) for source in sources)),
            "--val_fraction has no use beside --validation_file or --validation_split. Pass only one of them.",
        )


def names_held_out(source: SourceArguments) -> bool:
    """Return whether the source's held-out data is named outright, so that the hash split leaves it alone."""
    return bool(source.validation_file or source.validation_split)


def _reading_arguments(arguments: DataArguments) -> dict[str, Any]:
    return {field.name: getattr(arguments, field.name) for field in fields(ReadingArguments)}


def default_source(arguments: DataArguments) -> SourceArguments:
    """Return the source that the top-level arguments describe, whether or not they name an input."""
    return SourceArguments(name="default", **_reading_arguments(arguments))


def resolve_sources(arguments: DataArguments) -> list[SourceArguments]:
    """Return the entries of `sources`, or the one source that the top-level arguments describe, or none."""
    if arguments.sources is None:
        source = default_source(arguments)
        return [source] if source.dataset_name or source.train_file or source.validation_file else []
    shared = _reading_arguments(arguments)
    for name in INPUT_FIELDS:
        require(shared[name] is None, f"--{name} cannot stand beside --sources. Move it into one of the sources.")
    entries = parse_sources(arguments.sources, "--sources")
    sources = [source_of(entry, shared, f"--sources, entry {number}") for number, entry in enumerate(entries, 1)]
    for name in DATASET_FIELDS:
        require(
            shared[name] in (None, False, "all") or any(source.dataset_name for source in sources),
            f"--{name} would do nothing, since no source has a dataset_name. Leave it out.",
        )
    for name in FILE_FIELDS:
        require(
            not shared[name] or any(source.train_file or source.validation_file for source in sources),
            f"--{name} would do nothing, since no source has a train_file. Leave it out.",
        )
    return sources


def parse_sources(entries: Any, flag: str) -> list[dict[str, Any]]:
    """Return the entries of a list of sources, which may still be JSON text."""
    if isinstance(entries, str):
        try:
            entries = parse_json(entries, flag)
        except (ValueError, RecursionError) as error:
            raise TokenmillError(f'{flag} is not JSON ({error}). Write [{{"name": ..., "train_file": ...}}].') from None
    require(
        isinstance(entries, list) and entries and all(isinstance(entry, dict) for entry in entries),
        f'{flag} must be a list of objects, such as [{{"name": "web", "train_file": "web/"}}].',
    )
    return [{key.replace("-", "_"): value for key, value in entry.items()} for entry in entries]


def _inherited(entry: dict[str, Any], shared: dict[str, Any]) -> dict[str, Any]:
    """A source inherits only what applies to its kind, and what it does not itself contradict."""
    foreign = set(FILE_FIELDS if entry.get("dataset_name") else DATASET_FIELDS)
    if shared["dataset_split"] == "all" and not entry.get("dataset_name"):
        foreign.remove("dataset_split")
    if entry.keys() & _DOCUMENT_FIELDS or entry.get("file_type") not in (None, "text"):
        foreign.update(_DOCUMENT_FIELDS)
    if entry.keys() & CONTENT_FIELDS:
        foreign.update(CONTENT_FIELDS)
        if "prompt_column" not in entry:
            foreign.add("completion_column")
    if entry.get("sample_by") == "document":
        foreign.add("file_type")
    return {name: value for name, value in shared.items() if name not in foreign}


def source_of(entry: dict[str, Any], shared: dict[str, Any], where: str) -> SourceArguments:
    """Check one entry of a list of sources, which inherits the `shared` arguments."""
    entry = {key.replace("-", "_"): value for key, value in entry.items()}
    known = [field.name for field in fields(SourceArguments)]
    try:
        for key in entry:
            require(key in known, f"{key!r} is not an argument of a source.{suggest(key, known)}")
        entry = as_flags_read(entry, SourceArguments)
        require("name" in entry, 'it has no name. Add one: "name": "web".')
        source = SourceArguments(**_inherited(entry, shared) | entry)
        require(
            source.dataset_name or as_list(source.train_file) or as_list(source.validation_file),
            "it names no input. Add train_file or dataset_name.",
        )
    except TokenmillError as error:
        without_dashes = re.sub(r"--(?=[a-z])", "", str(error))
        raise TokenmillError(f"{where}: {without_dashes}") from None
    return source
