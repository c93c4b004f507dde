"""From the reading arguments to the corpus's specs."""

from ..corpus.spec import DatasetSplit, Files, Location, Reading, Source
from .checks import Texts, as_list
from .data import DataArguments, SourceArguments, resolve_sources


def source_specs(arguments: DataArguments, dataset: object = None) -> tuple[Source, ...]:
    return tuple(map(_source_spec, resolve_sources(arguments)))


def _source_spec(given: SourceArguments) -> Source:
    reading = {name: getattr(given, name) for name in Reading.__struct_fields__}
    train_split = given.dataset_name and (given.dataset_split or "train")
    return Source(
        name=given.name,
        train=_location(given, given.train_file, train_split),
        validation=_location(given, given.validation_file, given.validation_split),
        reading=Reading(**{name: value for name, value in reading.items() if value is not None}),
        weight=given.weight,
        max_document_chars=given.max_document_chars,
        cache_dir=given.cache_dir,
    )


def _location(given: SourceArguments, files: Texts, split: str | None) -> Location | None:
    if files:
        return Files(patterns=tuple(as_list(files)))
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
