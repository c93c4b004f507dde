"""Decode documents sampled from the token files, and find them in the corpus."""

import contextlib
import random

import numpy as np

from ..corpus.plan import SourcePlan
from ..corpus.split import hash_documents
from ..corpus.units import Unit, read_unit
from ..executors.base import Advance
from ..executors.threads import Threads
from ..formats.reading import TokenFolder
from ..kernels.ragged import Array, Ragged
from ..progress import Progress
from ..storage.manifests import SPLITS
from ..tokenizer.recognise import flatten
from ..tokenizer.steps import Normalize, PreTokenizer
from ..tokenizer.tokenizer import Tokenizer
from .report import verify
from .round_trip import RoundTrip

SAMPLED_DOCUMENTS = 200  # of each split
MAX_SAMPLED_TOKENS = 1 << 22  # the reference needs a string object for each token that it decodes


def find_in_corpus(
    folder: TokenFolder,
    plans: list[SourcePlan],
    tokenizer: Tokenizer,
    round_trip: RoundTrip,
    *,
    seed: int,
    workers: int,
    progress: Progress,
) -> str:
    sampled = _sample(folder, round_trip, seed)
    missing = dict(zip(hash_documents(Ragged.from_bytes(sampled), 0).tolist(), sampled, strict=True))
    wanted = np.array(list(missing), np.uint64)
    forms = [step["type"] for step in flatten(tokenizer.config["normalizer"])]
    is_unicode_form = len(forms) == 1 and forms[0].startswith("NF") and not round_trip.adds_space

    def search(unit: Unit, advance: Advance) -> Array:
        found = [np.empty(0, np.uint64)]
        for batch in read_unit(unit):
            documents = batch["text"]
            advance(len(documents.values))
            if is_unicode_form:
                documents = PreTokenizer((Normalize(forms[0]),)).words(documents)
            elif tokenizer.is_byte_level and not round_trip.keeps_text:
                documents = Ragged.from_bytes([round_trip.expected(text).encode() for text in documents.to_strings()])
            found.append(np.intersect1d(hash_documents(documents, 0), wanted))
        return np.concatenate(found)

    units = [unit for plan in plans for unit in (*plan.validation.units, *plan.train.units)]
    with Threads(workers) as threads, contextlib.closing(threads.map(search, units, progress, lead=1)) as results:
        while missing and (result := next(results, None)):
            for digest in result[1].tolist():
                missing.pop(digest, None)
    example = next(iter(missing.values()), b"").decode()[:40]
    verify(
        not missing,
        f"{len(missing)} of {len(wanted)} sampled documents are not in the corpus, such as {example!r}; "
        "pass the corpus and the reading arguments that were encoded",
    )
    return f"{len(wanted)} sampled documents decode to documents of the corpus"


def _sample(folder: TokenFolder, round_trip: RoundTrip, seed: int) -> list[bytes]:
    delimiters = folder.manifest.to_dict()["delimiters"]
    skip_first, skip_last = (delimiters.get(side) is not None for side in ("before", "after"))
    texts = []
    for split in map(folder.split, SPLITS):
        for index in random.Random(seed).sample(
            range(split.num_documents), min(SAMPLED_DOCUMENTS, split.num_documents)
        ):
            if len(ids := split.document(index)) <= MAX_SAMPLED_TOKENS:
                body = ids[int(skip_first) : len(ids) - skip_last].astype(np.uint32)
                texts.append(round_trip.reference.decode(body.tolist(), skip_special_tokens=False).encode())
    return texts
