"""How the release that wrote format version 1 described a source in its fingerprints.

With these, a run recognises that release's output and word counts as its own. Nothing here may change.
"""

import re
from typing import Any

import msgspec

from .inputs import Input, SourcePlan
from .spec import Reading

_FIELDS = (
    "text_column",
    "delimiter",
    "sample_by",
    "document_separator",
    "text_encoding",
    "on_bad_record",
    "max_documents",
)
# It could misread any other kind of file without a word.
_READ_RIGHTLY = re.compile(r"\.(txt|jsonl|ndjson|json|parquet)(\.gz|\.zst)?$", re.IGNORECASE)


def identity_of(data: Input) -> list[Any]:
    return [data.stamps, data.remote]


def reading_of(plan: SourcePlan) -> dict[str, Any]:
    """An argument that came later is in it only if it is set, and then matches nothing of that release's."""
    defaults = {name: getattr(Reading(), name) for name in _FIELDS}
    return defaults | msgspec.to_builtins(plan.source.reading) | {"name": plan.source.name}


def was_read_rightly(plan: SourcePlan) -> bool:
    sides = [side for side in (plan.train, plan.validation) if side.remote is None]
    return all(_READ_RIGHTLY.search(stamp.path) for side in sides for stamp in side.stamps)
