"""Use a source's training documents more than once, or only a part of them."""

import contextlib
from collections.abc import Callable, Generator
from dataclasses import replace

import numpy as np

from ..corpus.batch import Batch, Tally
from .select import Selection


def repeat(read: Callable[[], Generator[Batch, None, None]], selection: Selection) -> Generator[Batch, None, None]:
    """`read` gives an input's batches from its start. Held-out documents, and the tallies, come the first time only.

    An epoch that is not whole takes that share of the training documents, from the start.
    No further epoch begins once the train quota is met, so `epochs` may be far more than a budget needs.
    """
    whole, fraction = divmod(selection.epochs, 1)
    documents = 0
    tokens = 0
    with contextlib.closing(read()) as batches:
        for batch in batches:
            in_val = selection.in_val(batch)
            documents += len(batch) - int(in_val.sum())
            if whole:
                tokens += int(batch["tokens"][~in_val].sum())
            yield batch if whole else batch.take(in_val)
    left = max(int(whole) - 1, 0) * documents + round(fraction * documents)
    epoch = 0
    while left and tokens < selection.train_tokens:
        epoch += 1
        with contextlib.closing(read()) as batches:
            for batch in batches:
                again = batch.take(~selection.in_val(batch))
                again = again.slice(0, min(len(again), left))
                left -= len(again)
                tokens += int(again["tokens"].sum())
                yield replace(again.with_columns(epoch=np.full(len(again), epoch, np.int32)), tally=Tally())
                if not left:
                    break
