"""Encode a batch of conversations. One that the template refuses is a bad record, like one that cannot be read."""

from dataclasses import replace

import numpy as np

from ..conversations.chat_encoder import UNCERTAIN_REMEDY, ChatEncoder
from ..conversations.marks import UncertainError
from ..conversations.template import RefusedError
from ..corpus.batch import Batch
from ..corpus.builder import bad_record
from ..corpus.chunks import Chunk
from ..corpus.conversations import decode_conversation
from ..corpus.hashing import hash_documents
from ..errors import Setting, TokenmillError

_REMEDY = "Mend it, use another --chat_template"


def encode_conversations(batch: Batch, encoder: ChatEncoder, chunk: Chunk, hash_seed: int | None) -> Batch:
    """Return a batch with the columns of `ChatEncoder.encode`, and a row for each document of each conversation.

    `is_piece` marks all of a conversation's rows but the first, which has its `bytes`. They all have its origin, and
    with a `hash_seed` the `hash` of its last text, so they fall in one split.
    """
    rendered = []
    is_refused = np.zeros(len(batch), np.bool_)
    tally = batch.tally

    def place() -> str:
        return chunk.place(int(batch["file"][row]), int(batch["line"][row]))

    for row, stored in enumerate(batch["text"].to_bytes()):
        try:
            rendered.append(encoder.render(decode_conversation(stored)))
        except UncertainError as error:
            raise TokenmillError(
                f"{place()}: the loss mask cannot be found with certainty: {error}", UNCERTAIN_REMEDY
            ) from None
        except RefusedError as error:
            problem, *remedy = error.args
            is_first = not tally.first_bad_record
            tally += bad_record(chunk.reading, place, problem, tuple(remedy) or _REMEDY, is_first=is_first)
            is_refused[row] = True
    counts = np.array(list(map(len, rendered)), np.int64)
    kept = replace(batch.without("text"), tally=tally).drop(is_refused, "refused")
    rows = np.repeat(np.arange(len(kept)), counts)
    if pieces := len(rows) - len(kept):
        is_piece = np.diff(rows, prepend=-1) == 0
        kept = kept.take(rows).counting(added_pieces=pieces)
        kept = kept.with_columns(is_piece=is_piece, bytes=kept["bytes"] * ~is_piece)
    kept = kept.with_columns(**encoder.encode([document for documents in rendered for document in documents]))
    if hash_seed is None or encoder.chat.verbatim:
        return kept
    return kept.with_columns(hash=hash_documents(kept["text"], hash_seed)[np.cumsum(counts)[rows] - 1])


def require_fit(batch: Batch, length: int, chunk: Chunk) -> None:
    """Stop at the first conversation that is longer than a packed row."""
    for row in np.flatnonzero(batch["ids"].lengths > length)[:1]:
        place = chunk.place(int(batch["file"][row]), int(batch["line"][row]))
        raise TokenmillError(
            f"{place}: the conversation has {len(batch['ids'][row]):,} tokens, which is over --pack_length {length}",
            "Raise that",
            Setting("on_overlong", clause="with drop, truncate or split"),
        )
