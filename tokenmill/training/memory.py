"""Estimate the memory that merging will need, before it starts. It follows the distinct words, not the corpus."""

import logging

from ..cores import usable_memory
from ..errors import Setting, TokenmillError, with_remedies

logger = logging.getLogger(__name__)
# Merging holds a cell and a position for each byte, and spare positions. docs/performance.md has measurements.
BYTES_PER_WORD = 30
BYTES_PER_WORD_BYTE = 14
LEAST_SHARE = 0.5  # of the estimate: cells and first positions, which no run can do without
REMEDIES = (
    Setting("max_train_bytes", clause="to train on a sample"),
    Setting("max_document_chars", clause="to cap each document"),
)


def needed_bytes(words: int, word_bytes: int) -> int:
    return BYTES_PER_WORD * words + BYTES_PER_WORD_BYTE * word_bytes


def require_memory(words: int, word_bytes: int) -> None:
    """Stop where merging cannot fit, which is kinder than being killed for it."""
    needed = needed_bytes(words, word_bytes)
    usable = usable_memory()
    if LEAST_SHARE * needed > usable:
        raise TokenmillError(
            f"The corpus has {words:,} distinct words or more. Merging them needs about {needed / 1e9:,.2f} GB "
            f"of memory, and there is {usable / 1e9:,.2f} GB",
            REMEDIES,
        )


def announce_memory(words: int, word_bytes: int) -> None:
    require_memory(words, word_bytes)
    needed = needed_bytes(words, word_bytes)
    each = needed // max(words, 1)
    logger.info(
        "%s distinct words. Merging needs about %d MB, %d bytes for each.", f"{words:,}", -(-needed // 10**6), each
    )
    if needed > 0.8 * usable_memory():
        problem = f"That is near the {usable_memory() / 1e9:.2f} GB that there is, so the run may be killed"
        logger.warning(with_remedies(problem, REMEDIES))
