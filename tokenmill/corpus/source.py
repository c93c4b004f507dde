"""A `Source` names one part of the corpus, and says how its files or rows become documents."""

from typing import Any, Literal

from ..storage.fingerprints import Spec

FIELD_END = "\x1f"
FileType = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow"]
EncodingErrors = Literal["strict", "replace", "ignore"]


class Reading(Spec, frozen=True, kw_only=True):
    """This says how stored data becomes documents. The fields are the reading arguments of the same names."""

    text_column: str = "text"  # with a template, its first field: the one by which a header or a record is known
    text_template: str | None = None
    # Conversations. `text_column` is then the first of these that is set.
    messages_column: str | None = None
    prompt_column: str | None = None
    completion_column: str | None = None
    drop_fields: tuple[str, ...] = ()
    verbatim_messages: bool = False  # to validate the files of releases that gave a template each message as it stood
    filters: tuple[tuple[tuple[str, str, Any], ...], ...] | None = None  # see `filters.Filters`
    id_column: str | None = None
    file_type: FileType | None = None
    json_field: str | None = None
    delimiter: str | None = None
    quoting: Literal["csv", "none"] | None = None
    sample_by: Literal["line", "paragraph", "document"] | None = None  # None to go by what the files are
    document_separator: str | None = None
    text_encoding: str | None = None
    encoding_errors: EncodingErrors = "strict"
    on_bad_record: Literal["error", "skip"] = "error"
    max_documents: int | None = None
    all_fields: bool = False  # a document is every text in a record, with `FIELD_END` after each
    missing_is_null: bool = False  # as in `datasets`, where a record need not have every field

    @property
    def conversation_fields(self) -> dict[str, str]:
        """Return the name of each field that holds messages, by the argument that gives it. Empty for text."""
        flags = ("messages_column", "prompt_column", "completion_column")
        return {flag: name for flag in flags if (name := getattr(self, flag))}

    @property
    def names_layout(self) -> bool:
        """The arguments say what a document is in plain text, so the files need not be judged."""
        return bool(self.sample_by or self.document_separator)

    @property
    def names_fields(self) -> bool:
        """Say whether the arguments name a field of a record, so that the user expects records."""
        return self.text_column != "text" or any(
            (self.text_template, self.filters, self.id_column, self.json_field, self.all_fields)
        )

    @property
    def is_conversations(self) -> bool:
        return bool(self.messages_column or self.completion_column)


class DatasetSplit(Spec, frozen=True, kw_only=True):
    """These are the arguments of `datasets.load_dataset`."""

    name: str
    split: str = "train"
    config_name: str | None = None
    revision: str | None = None
    data_files: tuple[str, ...] = ()
    data_files_split: str = "train"  # the split that those files make up
    streaming: bool = False
    cache_dir: str | None = None


class Files(Spec, frozen=True, kw_only=True):
    """These are files, folders or globs, on disk or behind URLs."""

    patterns: tuple[str, ...]
    ignore_splits: bool = False  # every file is data, even one that is named as a validation or test split


class PythonData(Spec, frozen=True, kw_only=True):
    """This holds what was passed as `dataset=`.

    It cannot be hashed: a key takes the planned `Input.identity` instead.
    """

    data: Any


InputSpec = Files | DatasetSplit | PythonData


class Source(Spec, frozen=True, kw_only=True):
    """This is one named part of the corpus."""

    name: str
    train: InputSpec | None  # None where only held-out data is given, to validate a tokenizer on
    validation: InputSpec | None = None  # held-out data named outright, which turns the hash split off
    reading: Reading = Reading()
    weight: float | None = None
    epochs: float | None = None  # in encoding
    max_document_chars: int | None = None  # in training
    cache_dir: str | None = None  # for its word counts
