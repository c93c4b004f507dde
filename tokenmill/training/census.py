"""The corpus's words: each source's counts, stored or counted now, added up in the sources' shares."""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from ..arguments.scripts import TrainArguments, output_folder
from ..corpus.plan import SourcePlan
from ..errors import TokenmillError
from ..executors.base import Executor
from ..kernels.count import WordCounter, WordCounts
from ..storage.files import fingerprint
from ..storage.output import Output
from ..storage.stages import COUNTS_FOLDER
from ..storage.work import WorkFolder, open_work
from ..tokenizer.steps import PreTokenizer
from .count_store import FORMAT_VERSION, CountsKey, load_counts, save_counts
from .counting import count_words
from .documents import Intake, val_fraction_of, whole_feed
from .sampling import sample

logger = logging.getLogger(__name__)
RESOLUTION = 1 << 16  # of a source's multiplier, since counts stay whole numbers
MAX_COUNT = 1 << 62


class Question(NamedTuple):
    """One counting of the corpus."""

    pre_tokenizer: PreTokenizer
    budget: int | None


@dataclass
class Census:
    counted: WordCounts
    min_count: int  # min_frequency, on the scale of those counts
    intakes: list[Intake]
    multipliers: list[int]


def text_identity(plan: SourcePlan, arguments: TrainArguments) -> list[Any]:
    """All that decides which text a source offers, but for the contents of its inputs."""
    fraction = val_fraction_of(plan, arguments)
    return [
        plan.reading | {"name": None},
        plan.source.max_document_chars,
        fraction and [fraction, arguments.split_seed],
    ]


class CensusTaker:
    """Use it as a context manager: new counts are stored in the background, while merging keeps one core busy."""

    def __init__(
        self,
        plans: list[SourcePlan],
        questions: list[Question],
        arguments: TrainArguments,
        executor: Executor,
        output: Output,
    ) -> None:
        self._plans, self._questions, self._arguments = plans, questions, arguments
        self._executor, self._output = executor, output
        self._work: list[WorkFolder] = []
        self._writer, self._saving = ThreadPoolExecutor(1), list[Future[None]]()

    def __enter__(self) -> "CensusTaker":
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._writer.shutdown()
        for saving in self._saving if kind is None else ():
            saving.result()

    def take(self, number: int) -> Census:
        question = self._questions[number]
        keys = [self._key(plan, question) for plan in self._plans]
        found = [load_counts(self._folder(plan), key) for plan, key in zip(self._plans, keys, strict=True)]
        if reused := [plan.source.name for plan, stored in zip(self._plans, found, strict=True) if stored]:
            logger.info("Reusing the stored word counts of %s.", ", ".join(reused))
        if missing := [i for i, stored in enumerate(found) if stored is None]:
            for i, fresh in zip(missing, self._count(number, missing), strict=True):
                found[i] = fresh
                self._saving.append(self._writer.submit(save_counts, self._folder(self._plans[i]), keys[i], *fresh))
        return self._mix([stored for stored in found if stored])

    def _folder(self, plan: SourcePlan) -> Path:
        cache = plan.source.cache_dir
        return (Path(cache).expanduser() if cache else output_folder(self._arguments)) / COUNTS_FOLDER

    def _key(self, plan: SourcePlan, question: Question) -> CountsKey:
        """A sample's share of the budget depends on every source; a whole source's counts on itself alone."""
        given, involved = self._arguments, self._plans if question.budget else [plan]
        place: list[Any] = [FORMAT_VERSION, msgspec.to_builtins(question.pre_tokenizer)]
        for each in involved:
            paths = [stamp.path for stamp in each.train.stamps]
            place += [paths, each.source.dataset_name, each.train.remote, text_identity(each, given)]
        if question.budget:
            shares = [[each.source.name, each.source.weight, _unit_sizes(each)] for each in involved]
            place += [question.budget, given.seed, plan.source.name, shares]
        return CountsKey(fingerprint(place), fingerprint([place, [each.train.identity for each in involved]]))

    def _count(self, number: int, missing: list[int]) -> list[tuple[WordCounts, Intake]]:
        (pre_tokenizer, budget), shown = self._questions[number], self._arguments.show_progress
        if not self._work:
            self._executor.begin(self._output.scratch, sum(plan.train.size for plan in self._plans))
            jobs = [
                [self._key(plan, each), plan.source.name, _unit_sizes(plan)]
                for each in self._questions
                for plan in self._plans
            ]
            self._work = open_work(self._output.work, jobs)
        if budget:
            feeds = [whole_feed(plan, self._arguments) for plan in self._plans]
            sampled = sample(feeds, budget, self._executor, show_progress=shown)
            feeds = [sampled[i] for i in missing]
        else:
            feeds = [whole_feed(self._plans[i], self._arguments) for i in missing]
        work = [self._work[number * len(self._plans) + i] for i in missing]
        results = count_words(
            list(zip(feeds, work, strict=True)),
            pre_tokenizer,
            self._executor,
            self._output.scratch,
            show_progress=shown,
        )
        return [(counted, feed.summarize(tally)) for feed, (counted, tally) in zip(feeds, results, strict=True)]

    def _mix(self, sources: list[tuple[WordCounts, Intake]]) -> Census:
        counts, intakes = [counted for counted, _ in sources], [intake for _, intake in sources]
        is_scaled = not self._arguments.max_train_bytes  # a sample has its shares already
        sizes = [intake.tally.trained_bytes for intake in intakes]
        weights = [plan.source.weight for plan in self._plans if plan.source.weight and is_scaled]
        multipliers = _multipliers(weights, sizes) if weights and any(sizes) else [1] * len(sizes)
        scale = Fraction(sum(map(math.prod, zip(multipliers, sizes, strict=True))), max(sum(sizes), 1))
        min_count = min(math.ceil(self._arguments.min_frequency * scale), MAX_COUNT)
        if multipliers == [1]:
            return Census(counts[0], min_count, intakes, multipliers)
        total = WordCounter()
        for (words, occurrences), multiplier in zip(counts, multipliers, strict=True):
            total.update(WordCounts(words, occurrences * multiplier))
        return Census(total.export(), min_count, intakes, multipliers)


def _unit_sizes(plan: SourcePlan) -> list[int]:
    return [unit.size for unit in plan.train.all_units]


def _multipliers(weights: list[float], sizes: list[int]) -> list[int]:
    """Whole numbers that bring the sizes into the weights' shares: [1, 1], [30, 10] -> [1, 3].

    They are relative to the source that is scaled least, so that a whole ratio is met exactly.
    """
    scales = [Fraction(weight) / size if size else Fraction(0) for weight, size in zip(weights, sizes, strict=True)]
    ratios = [scale / min(filter(None, scales)) for scale in scales]
    room = int(MAX_COUNT / sum(ratio * size for ratio, size in zip(ratios, sizes, strict=True)))
    if not room:
        raise TokenmillError("The weights are too uneven for 64-bit counts. Even them out, or pass --max_train_bytes.")
    multipliers = [round(ratio * min(RESOLUTION, room)) for ratio in ratios]
    return [multiplier // math.gcd(*multipliers) for multiplier in multipliers]
