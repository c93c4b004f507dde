"""Turn the reading arguments into the corpus's `Source`s, and into the form in which a manifest records them."""

import dataclasses
import os
import re
from typing import Any

from msgspec import structs

from ..corpus.fields import parse_filters, parse_template
from ..corpus.python_data import require_documents_in
from ..corpus.source import DatasetSplit, Files, InputSpec, PythonData, Reading, Source
from ..storage.locations import is_url, shown
from . import EncodeArguments
from .checks import Texts, as_list, require
from .data import (
    CONTENT_FIELDS,
    FILE_FIELDS,
    DataArguments,
    SourceArguments,
    default_source,
    parse_sources,
    resolve_sources,
    source_of,
)

_NO_EFFECT = {
    *("output_dir", "tokenizer_name", "tokens_dir", "work_dir", "overwrite_output_dir", "show_progress"),
    *("engine", "num_workers", "executor", "ray_address", "push_to_hub", "hub_model_id", "hub_private_repo"),
    *("append", "decontaminate"),  # the second by what it holds, and not by its name
}
_FILES = ("train_file", "validation_file")
_LOCATIONS = {
    *_FILES,
    "dataset_name",
    "data_files",
    "chat_template",
    "extend_tokenizer",
    "prune_tokenizer",
    "pipeline_from",
}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\"}


def source_specs(arguments: DataArguments, dataset: Any = None) -> tuple[Source, ...]:
    """Return the sources that the arguments name. A `dataset` from Python is the one source's training data."""
    if dataset is None:
        return tuple(map(_source_spec, resolve_sources(arguments)))
    require_documents_in(dataset)
    for name in ("train_file", "dataset_name", "sources"):
        require(not getattr(arguments, name), f"Pass dataset= or {name}, not both.")
    for name in FILE_FIELDS:
        require(
            getattr(arguments, name) is None or arguments.validation_file,
            f"{name} applies only to files. Each item of dataset= is one document, so leave it out.",
        )
    return (structs.replace(_source_spec(default_source(arguments)), train=PythonData(data=dataset)),)


def evaluation_sources(arguments: EncodeArguments) -> tuple[Source, ...]:
    """Return the sources that `decontaminate` names. One that names no field of its own is read for all its fields."""
    entries: list[Any] = []
    given = arguments.decontaminate
    for entry in [given] if isinstance(given, str) else given or ():
        if not isinstance(entry, str):
            entries.append(entry)
        elif re.match(r"\s*(\[\s*)?\{", entry):
            entries += parse_sources(f"[{entry}]" if entry.lstrip()[0] == "{" else entry, "--decontaminate")
        else:  # test.jsonl of two folders are two sets
            name = _last_part(entry).removeprefix("./").rstrip("/")
            is_taken = any(each.get("name") == name for each in entries)
            entries.append({"name": f"{name} ({len(entries) + 1})" if is_taken else name, "train_file": entry})
    sources = []
    for number, entry in enumerate(entries, 1):
        shared = {"cache_dir": arguments.cache_dir, "dataset_split": None}
        source = _source_spec(source_of(entry, shared, f"--decontaminate, entry {number}"))
        require(
            "dataset_split" in entry or "dataset_name" not in entry,
            f'--decontaminate, entry {number}: name the split that you evaluate on, as in "dataset_split": "test".',
        )
        all_fields = not entry.keys() & CONTENT_FIELDS
        sources.append(structs.replace(source, reading=structs.replace(source.reading, all_fields=all_fields)))
    require(
        len({each.name for each in sources}) == len(sources), "--decontaminate has two entries of one name. Rename one."
    )
    return tuple(sources)


def _reading_spec(given: SourceArguments) -> Reading:
    values: dict[str, Any] = {name: getattr(given, name, None) for name in Reading.__struct_fields__}
    values["filters"] = parse_filters(given.filters) if given.filters else None
    values["drop_fields"] = tuple(sorted({name for each in as_list(given.drop_fields) for name in each.split(",")}))
    for name in ("text_template", "document_separator"):
        if values[name]:  # a shell passes \n as two characters
            values[name] = re.sub(r"\\([nrt\\])", lambda escape: _ESCAPES[escape[1]], values[name])
    if given.text_template:
        values["text_column"] = parse_template(values["text_template"]).fields[0]
    if given.messages_column or given.prompt_column:
        values["text_column"] = given.messages_column or given.prompt_column
    return Reading(**{name: value for name, value in values.items() if value is not None})


def _source_spec(given: SourceArguments) -> Source:
    train_split = given.dataset_name and (given.dataset_split or "train")
    return Source(
        name=given.name,
        train=_location(given, given.train_file, train_split),
        validation=_location(given, given.validation_file, given.validation_split),
        reading=_reading_spec(given),
        weight=given.weight,
        epochs=given.epochs,
        max_document_chars=given.max_document_chars,
        cache_dir=given.cache_dir,
    )


def _location(given: SourceArguments, files: Texts, split: str | None) -> InputSpec | None:
    if files:
        return Files(patterns=tuple(as_list(files)), ignore_splits=given.dataset_split == "all")
    if not (given.dataset_name and split):
        return None
    return DatasetSplit(
        name=given.dataset_name,
        split=split,
        config_name=given.dataset_config_name,
        revision=given.dataset_revision,
        data_files=tuple(as_list(given.data_files)),
        data_files_split=given.dataset_split or "train",
        streaming=given.streaming,
        cache_dir=given.cache_dir,
    )


def recorded_arguments(arguments: DataArguments) -> dict[str, Any]:
    """Return the arguments that affect the result, as a manifest holds them: with no credential and no absolute path.

    They are the same whether they came as flags, as JSON or from Python.
    """
    values = {name: value for name, value in dataclasses.asdict(arguments).items() if name not in _NO_EFFECT}
    if arguments.sources:
        values["sources"] = list(map(_publishable, parse_sources(arguments.sources, "--sources")))
    return _publishable(values)


def settings_of(arguments: DataArguments) -> dict[str, Any]:
    """Return the recorded arguments that were given, but for those that name files. A refused rerun compares them."""
    values = recorded_arguments(arguments)
    sources = values.pop("sources") or ()
    values = {
        name: value for name, value in values.items() if value != getattr(type(arguments), name) and name not in _FILES
    }
    values["sources"] = [each["name"] for each in sources]
    return values | {
        f"{key} of {each['name']}": value
        for each in sources
        for key, value in each.items()
        if key not in (*_FILES, "name")
    }


def _publishable(values: dict[str, Any]) -> dict[str, Any]:
    for name in values.keys() & {*_FILES, "data_files", "special_tokens"}:
        values[name] = values[name] and as_list(values[name])
    for name in values.keys() & _LOCATIONS:
        value = values[name]
        values[name] = list(map(_last_part, value)) if isinstance(value, list) else value and _last_part(value)
    return {name: value for name, value in values.items() if name != "cache_dir"}


def _last_part(location: str) -> str:
    """Cut a path that tells of the machine, or a bucket's URL, down to its last part."""
    is_private = os.path.isabs(location) or location.startswith(("~", "..", "file:")) or is_url(location)
    if not is_private or location.startswith("hf://"):
        return shown(location)
    return re.split(r"[/\\]", shown(location).rstrip("/"))[-1]
