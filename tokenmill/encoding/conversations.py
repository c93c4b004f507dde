"""Encode a batch of conversations. One that the template refuses is a bad record, like one that cannot be read."""

from dataclasses import replace

import numpy as np

from ..conversations.encoding import UNCERTAIN_REMEDY, ChatEncoder
from ..conversations.marks import UncertainError
from ..conversations.template import RefusedError
from ..corpus.batch import Batch
from ..corpus.builder import bad_record
from ..corpus.chunks import Chunk
from ..corpus.conversations import decode_conversation
from ..errors import TokenmillError


def encode_conversations(batch: Batch, encoder: ChatEncoder, chunk: Chunk) -> Batch:
    """Make `text` the rendered text. Add `ids`, `mask` and `literals`, the count of special tokens kept as text."""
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
            remedy = "Mend it, use another --chat_template"
            tally += bad_record(chunk.reading, place, str(error), remedy, is_first=not tally.first_bad_record)
            is_refused[row] = True
    texts, ids, mask, literals = encoder.encode(rendered)
    kept = replace(batch.without("text"), tally=tally).drop(is_refused, "refused")
    kept = kept.counting(emptied_turns=sum(each.emptied_turns for each in rendered))
    return kept.with_columns(text=texts, ids=ids, mask=mask, literals=literals)
