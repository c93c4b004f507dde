"""What the server knows of one visitor. Gradio's session holds it, and forgets it an hour after they leave."""

import weakref
from dataclasses import dataclass

from .shelf import YOURS, Choice, Shelf
from .training import Trained
from .uploads import Corpus


@dataclass(eq=False)
class Visit:
    corpus: Corpus | None = None  # the last upload, unless it was refused
    trained: Trained | None = None  # the last training that succeeded
    is_training: bool = False

    def choose(self, shelf: Shelf, label: str, *, wait: float, retry: bool = False) -> Choice | None:
        """None for one that is still loading, or not yet trained."""
        if label == YOURS:
            return self.trained.choice if self.trained else None
        return shelf.get(label, wait=wait, retry=retry)


# By a random key that the browser's tab keeps, since a reload starts a new session.
_visits: weakref.WeakValueDictionary[str, Visit] = weakref.WeakValueDictionary()


def resume(key: str, new: Visit) -> Visit:
    """The visit that had this key before a reload, or else `new`."""
    return _visits.setdefault(key, new)
