"""The documents that training sees: not held out, capped in length, and in the sample if there is one."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..arguments.data import names_held_out
from ..arguments.scripts import TrainArguments
from ..corpus.plan import SourcePlan
from ..corpus.records import Tally
from ..corpus.split import hash_documents, held_out, random_keys
from ..corpus.units import Unit, read_unit
from ..executors.base import Advance
from ..kernels.ragged import Array, Ragged

# A document draws a lot from its place in the corpus. Lots are spaced as floats are, so that a sample of
# any size, however small a part of the source, is cut to within about 0.1%.
LOTS = 65 << 10
_EXPONENT_OF_ONE = 1023 << 10


@dataclass
class TrainingTally(Tally):
    held_out: int = 0
    trained_documents: int = 0
    trained_bytes: int = 0
    shortened: int = 0  # trained documents that max_document_chars cut
    batches_with_newline: int = 0


@dataclass(frozen=True)
class Selection:
    """Which of one source's documents are trained on."""

    val_fraction: float
    split_seed: int
    seed: int
    first_unit: int
    lots: bytes | None = None  # a bit for each lot that is in the sample; None for all

    def candidates(self, unit: Unit, tally: TrainingTally, advance: Advance) -> Iterator[tuple[Ragged, Array]]:
        """Batches of documents that are not held out, with each one's length under max_document_chars."""
        for documents in read_unit(unit, tally):
            advance(len(documents.values))
            if self.val_fraction:
                is_held_out = held_out(hash_documents(documents, self.split_seed), self.val_fraction)
                tally.held_out += int(is_held_out.sum())
                documents = documents.take(~is_held_out)
            yield documents, _capped_lengths(documents, unit.source.max_document_chars)

    def draw_lots(self, unit: Unit, start: int, count: int) -> Array:
        stream = f"{unit.source.name} {unit.number - self.first_unit}"
        keys = random_keys(self.seed, stream, start, count) | np.uint64(1)
        return (keys.astype(np.float64).view(np.int64) >> 42) - _EXPONENT_OF_ONE

    def read(self, unit: Unit, tally: TrainingTally, advance: Advance) -> Iterator[Ragged]:
        seen, lots = 0, np.unpackbits(np.frombuffer(self.lots or b"", np.uint8)).view(np.bool_)
        for documents, lengths in self.candidates(unit, tally, advance):
            starts, is_cut = documents.offsets[:-1], lengths < documents.lengths
            if self.lots is not None:
                chosen = lots[self.draw_lots(unit, seen, len(documents))]
                starts, lengths, is_cut = starts[chosen], lengths[chosen], is_cut[chosen]
            seen += len(documents)
            if lengths.sum() < len(documents.values):
                documents = Ragged.from_ranges(documents.values, starts, lengths)
            tally.trained_documents += len(documents)
            tally.trained_bytes += len(documents.values)
            tally.shortened += int(is_cut.sum())
            tally.batches_with_newline += bool(tally.batches_with_newline or (documents.values == ord("\n")).any())
            yield documents


@dataclass(frozen=True)
class Feed:
    """One source's share of training."""

    plan: SourcePlan
    selection: Selection
    units: list[Unit]
    budget: int | None = None
    is_short: bool = False

    def summarize(self, tally: TrainingTally) -> "Intake":
        self.plan.require_documents(tally)
        return Intake(tally, self.budget, self.is_short)


@dataclass(frozen=True)
class Intake:
    """What a source turned out to give."""

    tally: TrainingTally
    budget: int | None
    is_short: bool


def val_fraction_of(plan: SourcePlan, arguments: TrainArguments) -> float:
    return 0 if names_held_out(plan.source) else arguments.val_fraction or 0


def whole_feed(plan: SourcePlan, arguments: TrainArguments) -> Feed:
    units = plan.train.units
    first_unit = units[0].number if units else 0
    return Feed(
        plan, Selection(val_fraction_of(plan, arguments), arguments.split_seed, arguments.seed, first_unit), units
    )


def _capped_lengths(documents: Ragged, max_chars: int | None) -> Array:
    lengths = documents.lengths
    if max_chars:
        for row in np.flatnonzero(lengths > max_chars).tolist():
            lengths[row] = len(documents[row][: 4 * max_chars].tobytes().decode(errors="ignore")[:max_chars].encode())
    return lengths
