"""Each source's word counts: the stored ones where there are any, and else counted now and stored."""

import logging
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from ..corpus.inputs import SourcePlan
from ..executors.base import Executor
from ..kernels.count import WordCounts
from ..storage.job import Job
from ..storage.locations import cache_home, local_path
from ..storage.manifests import COUNTS_FOLDER
from ..storage.store import Store
from ..storage.work import open_work
from ..tokenizer.steps import PreTokenizer
from .count_store import CountsKey, load_counts, save_counts
from .counting import count_words
from .documents import SourceFigures
from .sampling import sample
from .spec import TrainSpec

logger = logging.getLogger(__name__)
Counted = tuple[WordCounts, SourceFigures]


class CorpusCounts:
    """Use it as a context manager: new counts are stored in the background, while merging keeps one core busy."""

    def __init__(self, plans: list[SourcePlan], spec: TrainSpec, executor: Executor, output: Job) -> None:
        self._plans = plans
        self._spec = spec
        self._executor = executor
        self._output = output
        self._writer = ThreadPoolExecutor(1)
        self._saving: list[Future[None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type | None, *details: object) -> None:
        self._writer.shutdown()
        if kind is None:
            for saving in self._saving:
                saving.result()

    def get(self, name: str, pre_tokenizer: PreTokenizer, budget: int | None) -> list[Counted]:
        """The words of each source, or of its share of a sample of `budget` bytes. `name` names the work folder."""
        keys = {plan.source.name: self._key(plan, pre_tokenizer, budget) for plan in self._plans}
        stored = {plan.source.name: self._load(plan, pre_tokenizer, budget) for plan in self._plans}
        found = {source: counted for source, counted in stored.items() if counted}
        if found:
            logger.info("Reusing the stored word counts of %s.", ", ".join(found))
        if len(found) < len(keys):
            missing = {source: key for source, key in keys.items() if source not in found}
            found |= self._count(name, missing, pre_tokenizer, budget)
        return [found[source] for source in keys]

    def _load(self, plan: SourcePlan, pre_tokenizer: PreTokenizer, budget: int | None) -> Counted | None:
        if not plan.train.is_repeatable:
            return None
        return load_counts(self._folder(plan), self._key(plan, pre_tokenizer, budget))

    def _count(
        self, name: str, keys: dict[str, CountsKey], pre_tokenizer: PreTokenizer, budget: int | None
    ) -> dict[str, Counted]:
        scratch = self._output.scratch
        wanted = [plan for plan in self._plans if budget or plan.source.name in keys]  # shares depend on all sources
        samples = [each for each in sample(wanted, self._spec, budget, scratch, self._executor) if each.name in keys]
        work_keys = [[keys[each.name], each.name, [item.chunk.size for item in each.chunks]] for each in samples]
        folders = open_work(self._output.work / name, work_keys)
        counted = count_words(samples, folders, pre_tokenizer, self._executor)
        for each, (words, figures) in zip(samples, counted, strict=True):
            if each.plan.train.is_repeatable:
                folder = self._folder(each.plan)
                self._saving.append(self._writer.submit(save_counts, folder, keys[each.name], words, figures))
        return {each.name: result for each, result in zip(samples, counted, strict=True)}

    def _folder(self, plan: SourcePlan) -> Store:
        cache = plan.source.cache_dir
        return Store(local_path(cache, "--cache_dir") if cache else cache_home()) / COUNTS_FOLDER

    def _key(self, plan: SourcePlan, pre_tokenizer: PreTokenizer, budget: int | None) -> CountsKey:
        """A sample's share of the budget depends on every source; a whole source's counts on itself alone."""
        involved = self._plans if budget else [plan]
        place: list[object] = [pre_tokenizer]
        for each in involved:
            place.append([[stamp.path for stamp in each.train.key_stamps], each.train.remote, self._spec.text_of(each)])
        if budget:
            shares = [[each.source.name, each.source.weight, each.train.is_stream] for each in involved]
            place.append([budget, self._spec.sample_seed, plan.source.name, shares])
        return CountsKey.of(place, [each.train.identity for each in involved])
