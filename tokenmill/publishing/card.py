"""The card that goes to the Hub with a tokenizer. It names no local path, and quotes no text."""

import json
import os
import re

from .. import __version__
from ..arguments.data import resolve_sources
from ..arguments.scripts import TrainArguments
from ..errors import printable
from ..storage.output import Manifest

MARK = "<!-- Written by tokenmill, which replaces this file on each upload. -->"
_SAMPLING = ("max_train_bytes", "max_document_chars", "max_documents", "val_fraction", "split_seed", "seed")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def _text(text: str) -> str:
    """Character references, which no Markdown reader takes for syntax."""
    return re.sub(r"[^A-Za-z0-9 ,/.-]", lambda match: f"&#{ord(match.group())};", printable(text))


def _hub_id(name: str | None) -> str | None:
    return name if name and _HUB_ID.fullmatch(name) and not os.path.lexists(name) else None


def write_card(repository: str, arguments: TrainArguments, manifest: Manifest) -> str:
    datasets = {source.name: _hub_id(source.dataset_name) for source in resolve_sources(arguments)}
    tags = {"library_name": "transformers", "tags": ["tokenizer", "byte-level-bpe", "tokenmill"]}
    tags |= {"datasets": listed} if (listed := sorted(set(filter(None, datasets.values())))) else {}
    rows = [
        f"| {_text(name if '/' not in name and os.sep not in name else f'source {number}')} "
        f"| {_text(datasets.get(name) or 'local data')} | {source['documents']:,} | {source['bytes']:,} "
        f"| {source['share']:.1%} |"
        for number, (name, source) in enumerate(manifest["sources"].items(), 1)
    ]
    settings = manifest["vocabulary"] | {name: getattr(arguments, name) for name in _SAMPLING}
    settings = {name: value for name, value in settings.items() if value is not None and value not in ([], {})}
    lines = [f'  "{name}": {json.dumps(value)}' for name, value in settings.items()]
    shown = ",\n".join(lines).replace("`", "\\u0060")
    origin = ""
    if base := manifest.get("base"):
        name = _text(_hub_id(arguments.extend_tokenizer) or "another tokenizer")
        origin = f" It keeps the {base['vocab_size']:,} ids of {name}; `new_tokens.json` spells each new id in those."
    header = "\n".join(f"{key}: {json.dumps(value)}" for key, value in tags.items())
    table = "\n".join(rows)
    return f"""---
{header}
---
{MARK}

# {_text(repository.rpartition("/")[2])}

A byte-level BPE tokenizer with {manifest["vocab_size"]:,} ids, trained with tokenmill {__version__}.{origin}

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
{table}

## Arguments

```json
{{
{shown}
}}
```
"""
