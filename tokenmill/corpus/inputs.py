"""A source's inputs once they are planned: their chunks, what identifies them, and what reading them gave."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ..errors import Setting, TokenmillError
from ..storage.locations import shown
from ..storage.spec import fingerprint
from ..storage.threads import for_each
from . import python_data
from .batch import Tally
from .chunks import Chunk, read_chunk
from .files import SKIPPED_KINDS
from .filesystem import Stamp, require_local_unchanged, require_unchanged
from .spec import DatasetSplit, Files, InputSpec, PythonData, Source

logger = logging.getLogger(__name__)


@dataclass
class Input:
    """A source's training data, or the held-out data that it names outright."""

    planned: Iterable[Chunk] = field(default_factory=list)  # before max_documents
    size: int = 0  # of all those chunks; 0 where it is unknown
    stamps: list[Stamp] = field(default_factory=list)
    remote: Any = None  # identifies what has no stamp
    file_names: list[str] = field(default_factory=list)  # what a batch's `file` column points to; never absolute
    file_kinds: Counter[str] = field(default_factory=Counter)
    is_repeatable: bool = True  # False for an iterable: nothing tells whether another run would get the same data
    is_stream: bool = False  # a streamed `dataset_name`
    needs_download: bool = False  # that, or one that must be downloaded: under a budget, it is never read whole
    size_is_of_text: bool = False

    @cached_property
    def chunks(self) -> Iterable[Chunk]:
        """In order, as often as wanted. A list, unless the input is not repeatable: then there may be no end.

        Under max_documents, finding them reads text.
        """
        return list(_first_documents(self.planned)) if isinstance(self.planned, list) else self.planned

    def estimate_text_bytes(self, measure: Callable[[Chunk], int]) -> int:
        """From its size, and unless that says enough, from what `measure` finds in its first chunk."""
        first = next(iter(self.chunks), None)
        if first is None or (self.size_is_of_text and not first.reading.filters):
            return self.size
        return measure(first) * self.size // max(first.size, 1)

    @property
    def key_stamps(self) -> list[Stamp]:
        return [stamp.for_key() for stamp in self.stamps]

    @cached_property
    def identity(self) -> str:
        """Differs whenever the data does, if the input is repeatable."""
        return fingerprint([self.key_stamps, self.remote])

    @property
    def content_hashes(self) -> list[str]:
        """Tell later whether an input was among these, under whatever path."""
        if self.remote is not None:
            return [self.identity[:16]]
        return sorted({f"{stamp.digest}:{stamp.size}" for stamp in self.stamps})


@dataclass
class SourcePlan:
    source: Source
    train: Input
    validation: Input

    def describe(self, tally: Tally) -> dict[str, Any]:
        """What was read, skipped and repaired, for a manifest. Skips and repairs are logged too."""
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
        if kinds["link"]:
            skipped["links"] = kinds["link"]
        return {
            "files": {kind: count for kind, count in sorted(kinds.items()) if kind not in SKIPPED_KINDS},
            "skipped": skipped,
            "repaired_documents": tally.repaired_documents,
        }

    def require_documents(self, tally: Tally) -> None:
        if tally.documents:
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
            raise TokenmillError(f"{python_data.NAME} has no documents: {cause}. A generator can be used only once.")
        where = (
            location.name if isinstance(location, DatasetSplit) else ", ".join(map(shown, patterns_of(location)[:3]))
        )
        raise TokenmillError(
            f"{where} has no documents: {cause}",
            "Check that it is the right input",
            Setting("text_column", clause="with another field"),
            Setting("sample_by", clause="if it is plain text"),
        )


def require_inputs_unchanged(plans: list[SourcePlan]) -> None:
    stamps = [stamp for plan in plans for stamp in (*plan.train.stamps, *plan.validation.stamps)]
    for stamp in stamps:
        require_local_unchanged(stamp)
    for_each(require_unchanged, (stamp for stamp in stamps if stamp.is_remote))


def patterns_of(location: InputSpec | None) -> tuple[str, ...]:
    return location.patterns if isinstance(location, Files) else ()


def _first_documents(chunks: list[Chunk]) -> Iterator[Chunk]:
    """Read ahead to where `max_documents` ends, so that the chunks before that can run side by side."""
    wanted = chunks[0].reading.max_documents if chunks else None
    if wanted is None:
        yield from chunks
        return
    for chunk in chunks:
        limited = replace(chunk, max_documents=wanted)
        yield limited
        if chunk is not chunks[-1]:
            wanted -= sum(map(len, read_chunk(limited)))
        if not wanted:
            return
