"""A `dataset_name`: on the Hub, in a folder, or saved with `save_to_disk`. Its rows come from `datasets.load_dataset`.

The driver lists the files once (`listing`). Each piece of a file is then loaded on its own (`pieces`), from bytes
that we fetch and check (`files`), so a worker needs neither the Hub's API nor an Arrow copy. What cannot be read
that way, such as a slice of a split, the library prepares in its cache (`prepared`).
"""

import os

from ...errors import TokenmillError
from ..plannable import Plannable
from ..spec import DatasetSplit, Reading
from .library import explained, library_settings
from .listing import UnlistedError, list_dataset
from .pieces import can_be_read_in_pieces, in_pieces
from .prepared import load_cached, load_saved, prepare


def open_dataset(spec: DatasetSplit, reading: Reading, *, show_progress: bool, flag: str) -> Plannable:
    """`flag` is the argument that named the split."""
    name = os.path.expanduser(spec.name)
    if os.path.isfile(name):
        raise TokenmillError(f"--dataset_name {name} is a file. Pass it as --train_file.")
    is_saved = any(os.path.isfile(os.path.join(name, marker)) for marker in ("state.json", "dataset_dict.json"))
    with explained(spec), library_settings(show_progress=show_progress):
        if is_saved:
            return load_saved(name, spec, reading, flag)
        try:
            listing = list_dataset(spec, flag)
        except UnlistedError as error:
            if cached := load_cached(spec, reading):
                return cached
            raise error from None
        if can_be_read_in_pieces(spec, listing):
            return in_pieces(spec, reading, listing)
        return prepare(spec, reading, listing)
