"""A launcher tells each process its rank through the environment."""

import os

from ..errors import TokenmillError

# The number of ranks, and this one's: as torchrun and accelerate launch set them, and as MPI launchers do.
_RANK_VARIABLES = {"WORLD_SIZE": "RANK", "PMI_SIZE": "PMI_RANK", "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_RANK"}


class MainRankError(TokenmillError):
    """The other ranks raise this when the job has failed on the main one, which reports it."""


def launched_rank() -> int | None:
    """Return this process's rank, if a launcher started it as one of several."""
    for size, rank in _RANK_VARIABLES.items():
        if os.environ.get(size, "1") != "1" and os.environ.get(rank, "").isdigit():
            return int(os.environ[rank])
    return None
