"""Training turns documents into word counts, those into merges, and those into a tokenizer's files.

`run.py` has the flow: `sampling.py`, `counting.py`, `merging.py`, and then `building.py` writes the files. A run that
starts from another tokenizer uses `base_tokenizer.py` and `adapting.py`, and `--engine tokenizers` uses
`by_library.py`. The spec, which they all read, is here.
"""

from ..arguments.new_tokenizer import Vocabulary
from ..corpus.inputs import SourcePlan
from ..corpus.source import Reading
from ..storage.fingerprints import Spec


class TrainingText(Spec, frozen=True, kw_only=True):
    """This says which text a source offers for training, but for the contents of its inputs."""

    reading: Reading
    max_document_chars: int | None = None
    val_fraction: float = 0
    split_seed: int = 0


class TrainSpec(Spec, frozen=True, kw_only=True):
    """This holds everything about a training run that does not come from the corpus."""

    vocabulary: Vocabulary
    sweep: tuple[Vocabulary, ...] = ()  # more sizes to write, the smallest first
    base_digest: str | None = None  # of the tokenizer that training starts from
    base_argument: str = "extend_tokenizer"  # that named it, which says what becomes of it
    replace_tokens: int | None = None
    val_fraction: float = 0
    split_seed: int = 0
    max_train_bytes: int | None = None
    sample_seed: int = 0
    export_tiktoken: bool = False

    @property
    def vocabularies(self) -> list[Vocabulary]:
        """Return each size once, the largest first."""
        return [self.vocabulary, *(each for each in self.sweep if each != self.vocabulary)]

    def text_of(self, plan: SourcePlan) -> TrainingText:
        """Return which of a source's text is trained on. Held-out data that is named turns the hash split off."""
        source = plan.source
        fraction = 0 if plan.has_named_val else self.val_fraction
        return TrainingText(
            reading=source.reading,
            max_document_chars=source.max_document_chars,
            val_fraction=fraction,
            split_seed=self.split_seed if fraction else 0,
        )
