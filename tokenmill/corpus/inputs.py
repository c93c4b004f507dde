"""An `Input` is planned data: its chunks, and what identifies them. A `SourcePlan` has a source's two inputs."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import Setting, TokenmillError
from ..storage.fingerprints import fingerprint
from ..storage.locations import shown
from ..storage.manifests import SPLITS
from ..storage.network import map_for
from .batch import Tally
from .chunks import Chunk, ReadStep
from .input_file import Stamp, require_unchanged
from .readers import READERS
from .source import DatasetSplit, Files, InputSpec, PythonData, Source

logger = logging.getLogger(__name__)
_RARER_SKIPS = {"link": "links", "test": "test_files", "val": "validation_files", "description": "description_files"}


@dataclass
class Input:
    """This is a source's training data, or its held-out data, once it is planned."""

    chunks: Iterable[Chunk] = ()  # in order, as often as wanted; endless only if the input is not repeatable
    size: int = 0  # before max_documents; 0 where it is unknown
    stamps: list[Stamp] = field(default_factory=list)
    skipped: list[Stamp] = field(default_factory=list)  # those that no reader opens, as for an empty file
    # "CONTENT/TIME/KIND" for each of those files, where they are the user's own, by a name that is never absolute.
    digests: dict[str, str] = field(default_factory=dict)
    remote: Any = None  # identifies what has no stamp
    depends_on: list[Any] = field(default_factory=list)  # whatever else decides its documents, such as their layout
    file_names: list[str] = field(default_factory=list)  # what a batch's `file` column points to; never absolute
    file_kinds: Counter[str] = field(default_factory=Counter)  # and for files that are left out, their role
    is_repeatable: bool = True  # False for an iterable: nothing tells whether another run would get the same data
    is_stream: bool = False  # a streamed `dataset_name`
    needs_download: bool = False  # that, or one on the Hub: under a budget, it is never read whole
    size_is_of_text: bool = False
    # Plans some of its files alone. It takes the name that each is to have, by its name in `digests`.
    only: Callable[[dict[str, str]], "Input"] = lambda names: Input()

    def estimate_text_bytes(self, measure: Callable[[Chunk], int]) -> int:
        """Estimate from its size, and unless that says enough, from what `measure` finds in its first chunk."""
        first = next(iter(self.chunks), None)
        if first is None or (self.size_is_of_text and not first.reading.filters):
            return self.size
        return measure(first) * self.size // max(first.size, 1)

    def with_step(self, step: ReadStep, depends_on: Any) -> "Input":
        """Return the same input, whose batches all pass through one more step."""
        chunks = map_chunks(lambda chunk: chunk.with_step(step), self.chunks)
        return replace(self, chunks=chunks, depends_on=[*self.depends_on, depends_on])

    @property
    def key_stamps(self) -> list[Stamp]:
        return [stamp.for_key() for stamp in self.stamps]

    @cached_property
    def identity(self) -> str:
        """The identity is a hash that differs whenever the documents do, if the input is repeatable."""
        return fingerprint([self.key_stamps, self.remote, *self.depends_on])

    @property
    def content_hashes(self) -> list[str]:
        """These tell later whether an input was among this one's files, under whatever path."""
        if self.remote is not None:
            return [fingerprint([self.key_stamps, self.remote])[:16]]
        return sorted({f"{stamp.digest}:{stamp.size}" for stamp in self.stamps})


@dataclass(frozen=True)
class LazyChunks:
    """These are chunks that come into being as they are asked for."""

    make: Callable[[], Iterator[Chunk]]

    def __iter__(self) -> Iterator[Chunk]:
        return self.make()


def map_chunks(change: Callable[[Chunk], Chunk], chunks: Iterable[Chunk]) -> Iterable[Chunk]:
    """Change each chunk, without asking for any that does not exist yet."""
    return LazyChunks(lambda: map(change, chunks)) if isinstance(chunks, LazyChunks) else list(map(change, chunks))


@dataclass
class SourcePlan:
    """This is a source with its two inputs."""

    source: Source
    train: Input
    validation: Input

    @property
    def has_named_val(self) -> bool:
        """An argument or a file's name says what is held out, which turns the hash split off."""
        return bool(self.source.validation or self.validation.stamps)

    def describe(self, tally: Tally) -> dict[str, Any]:
        """Return what was read, skipped and repaired, for a manifest. Log the skips and repairs too."""
        name = self.source.name
        if tally.skipped_empty:
            logger.info("%s: skipped %s empty or blank document(s).", name, f"{tally.skipped_empty:,}")
        if tally.skipped_bad_records:
            count = f"{tally.skipped_bad_records:,}"
            logger.warning("%s: skipped %s bad record(s). The first: %s.", name, count, tally.first_bad_record)
        if tally.repaired_documents:
            message = "%s: repaired invalid text in %s document(s), by --encoding_errors %s."
            logger.warning(message, name, f"{tally.repaired_documents:,}", self.source.reading.encoding_errors)
        kinds = self.train.file_kinds + self.validation.file_kinds
        skipped = {
            "empty_documents": tally.skipped_empty,
            "bad_records": tally.skipped_bad_records,
            "binary_files": kinds["binary"],
            "empty_files": kinds["empty"],
        }
        if self.source.reading.filters:
            skipped["filtered"] = tally.skipped_filtered
            logger.info("%s: --filters left out %s record(s).", name, f"{tally.skipped_filtered:,}")
        skipped |= {name: kinds[kind] for kind, name in _RARER_SKIPS.items() if kinds[kind]}
        return {
            "files": {kind: count for kind, count in sorted(kinds.items()) if kind in READERS},
            "skipped": skipped,
            "repaired_documents": tally.repaired_documents,
        }

    def require_documents(self, tally: Tally) -> None:
        """Stop, with the likely cause, if the source gave no document."""
        if tally.documents > tally["refused"]:
            return
        if tally.skipped_filtered and not tally.skipped_bad_records:
            count = f"{tally.skipped_filtered:,}"
            raise TokenmillError(f"{self.source.name} has no documents: --filters left out {count}. Loosen them.")
        if tally.skipped_bad_records:
            cause = f"all {tally.skipped_bad_records:,} records are bad (the first: {tally.first_bad_record})"
        else:
            cause = "it is empty, blank or binary throughout"
        location = self.source.train or self.source.validation
        if isinstance(location, PythonData):
            raise TokenmillError(f"dataset= has no documents: {cause}. A generator can be used only once.")
        where = (
            location.name if isinstance(location, DatasetSplit) else ", ".join(map(shown, patterns_of(location)[:3]))
        )
        raise TokenmillError(
            f"{where} has no documents: {cause}",
            "Check that it is the right input",
            Setting("text_column", clause="with another field"),
            Setting("sample_by", clause="if it is plain text"),
            *[Setting("text_encoding", "utf-16", "if it is that")] * bool(self.train.file_kinds["binary"]),
        )


def require_inputs_unchanged(plans: list[SourcePlan]) -> None:
    """Stop if any input file has changed since it was planned. A small one that was read was checked then."""
    inputs = [data for plan in plans for data in (plan.train, plan.validation)]
    stamps = [stamp for data in inputs for stamp in data.stamps if data.remote is not None or not stamp.is_small]
    stamps += [stamp for data in inputs for stamp in data.skipped if stamp.is_small]
    list(map_for(stamp.path for stamp in stamps)(require_unchanged, stamps))


def patterns_of(location: InputSpec | None) -> tuple[str, ...]:
    return location.patterns if isinstance(location, Files) else ()


def input_digests(plans: list[SourcePlan]) -> dict[str, str]:
    """Return "CONTENT/TIME/KIND" for each input file, by a name that a manifest can hold. A dataset has one entry."""
    digests: dict[str, str] = {}
    for plan in plans:
        for split, data in zip(SPLITS, (plan.train, plan.validation), strict=True):
            prefix = input_prefix(plans, plan, split)
            digests |= {prefix + name: digest for name, digest in data.digests.items()}
            if data.remote is not None:
                digests[f"{prefix}the dataset"] = f"{data.content_hashes[0]}/"
    return digests


def input_prefix(plans: list[SourcePlan], plan: SourcePlan, split: str) -> str:
    """Return what stands before a file's name among a manifest's inputs."""
    return f"{plan.source.name}: " * (len(plans) > 1) + "held-out " * (split == "val")
