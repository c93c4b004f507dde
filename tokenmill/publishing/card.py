"""The card that goes to the Hub with a tokenizer. It names no local path, and quotes no text."""

import json
import os
import re
from collections.abc import Sequence

from .. import __version__
from ..corpus.spec import DatasetSplit, Source
from ..errors import printable
from ..storage.manifests import TrainingManifest

MARK = "<!-- Written by tokenmill, which replaces this file on each upload. -->"
_SAMPLING = ("max_train_bytes", "max_document_chars", "max_documents", "val_fraction", "split_seed", "seed")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _text(text: str) -> str:
    """Character references, which no Markdown reader takes for syntax."""
    return re.sub(r"[^A-Za-z0-9 ,/.-]", lambda match: f"&#{ord(match.group())};", printable(text))


def _hub_id(name: str | None) -> str | None:
    return name if name and _HUB_ID.fullmatch(name) and not os.path.lexists(name) else None


def _source_table(manifest: TrainingManifest, datasets: dict[str, str | None]) -> str:
    rows = []
    for number, (name, source) in enumerate(manifest.sources.items(), 1):
        label = f"source {number}" if "/" in name or os.sep in name else name
        origin = datasets.get(name) or "local data"
        rows.append(
            f"| {_text(label)} | {_text(origin)} | {source.documents:,} | {source.bytes:,} | {source.share:.1%} |"
        )
    return "\n".join(rows)


def _settings(manifest: TrainingManifest) -> str:
    settings = manifest.vocabulary | {name: manifest.arguments[name] for name in _SAMPLING}
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in settings.items() if value not in (None, [], {})]
    return ",\n".join(lines).replace("`", "\\u0060")


def _origin(manifest: TrainingManifest) -> str:
    """A sentence on the tokenizer that this one was made from, if any."""
    if manifest.base is None:
        return ""
    given = manifest.arguments
    base = given["extend_tokenizer"] or given.get("prune_tokenizer") or given.get("pipeline_from")
    name = _text(_hub_id(base) or "another tokenizer")
    ids = f"the {manifest.base.vocab_size:,} ids of {name}"
    if given.get("pipeline_from"):
        return f" It has the pipeline and the added tokens of {name}, and a vocabulary of its own."
    if given.get("prune_tokenizer"):
        return f" It is pruned from {ids}; `old_ids.json` has each token's id there."
    if given.get("replace_tokens"):
        return f" It gives some of {ids} to new tokens; `new_tokens.json` spells each in the old ids."
    return f" It keeps {ids}; `new_tokens.json` spells each new id in those."


def write_card(repository: str, manifest: TrainingManifest, sources: Sequence[Source]) -> str:
    datasets = {each.name: _hub_id(each.train.name) for each in sources if isinstance(each.train, DatasetSplit)}
    tags = {"library_name": "transformers", "tags": ["tokenizer", "byte-level-bpe", "tokenmill"]}
    if any(datasets.values()):
        tags["datasets"] = sorted(set(filter(None, datasets.values())))
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in tags.items())
    return f"""---
{header}
---
{MARK}

# {_text(repository.rpartition("/")[2])}

A byte-level BPE tokenizer with {manifest.vocab_size:,} ids, trained with tokenmill {__version__}.{_origin(manifest)}

## Usage

```python
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained("{repository}")
ids = tokenizer("Hello, world")["input_ids"]
print(tokenizer.decode(ids))
```

## Training data

| Source | From | Documents | Bytes | Share |
|---|---|--:|--:|--:|
{_source_table(manifest, datasets)}

## Arguments

```json
{{
{_settings(manifest)}
}}
```
"""
