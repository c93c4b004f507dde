"""Encode a batch of conversations. One that the template refuses is a bad record, like one that cannot be read."""

import functools
from dataclasses import replace

import numpy as np

from ..conversations.encoding import UNCERTAIN_REMEDY, ChatEncoder
from ..conversations.marks import UncertainError
from ..conversations.template import RefusedError
from ..corpus.batch import Batch, Tally
from ..corpus.chunks import Chunk
from ..corpus.conversations import decode_conversation
from ..corpus.pieces import FilePiece
from ..corpus.records import BadRecord
from ..errors import TokenmillError


def encode_conversations(batch: Batch, encoder: ChatEncoder, chunk: Chunk, file_names: list[str]) -> Batch:
    """`text` becomes the rendered text. Adds `ids`, `mask` and `literals`, the count of special tokens kept as text."""
    rendered = []
    is_kept = np.ones(len(batch), np.bool_)
    tally = Tally()
    for row, stored in enumerate(batch["text"].to_bytes()):
        try:
            rendered.append(encoder.render(decode_conversation(stored)))
        except UncertainError as error:
            problem = f"the loss mask cannot be found with certainty: {error}"
            raise TokenmillError(f"{_place(chunk, file_names, batch, row)}: {problem}", UNCERTAIN_REMEDY) from None
        except RefusedError as error:
            place = functools.partial(_place, chunk, file_names, batch, row)
            bad = BadRecord(place, str(error), "Mend it, use another --chat_template")
            if chunk.reading.on_bad_record == "error":
                raise bad.error() from None
            is_kept[row] = False
            tally.first_bad_record = tally.first_bad_record or str(bad)
    tally.refused = tally.skipped_bad_records = len(batch) - len(rendered)
    tally.emptied_turns = sum(each.emptied_turns for each in rendered)
    texts, ids, mask, literals = encoder.encode(rendered)
    kept = batch.without("text").take(is_kept)
    return replace(kept.with_columns(text=texts, ids=ids, mask=mask, literals=literals), tally=batch.tally + tally)


def _place(chunk: Chunk, file_names: list[str], batch: Batch, row: int) -> str:
    line = int(batch["line"][row])
    piece = chunk.pieces[0]
    if line < 0 and isinstance(piece, FilePiece):  # counted from the first line that starts after the piece does
        return piece.file.place(piece.start, -line)
    return f"{file_names[batch['file'][row]]}, line {line:,}"
