"""`tokenmill carry MODEL TOKENIZER OUTPUT` carries a causal language model over to its adapted tokenizer.

A token that stayed keeps its rows of the input and output embeddings. A new token starts at the mean of the old tokens
that spelled it, and needs further training.
"""

import argparse
import json
import math
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ..errors import TokenmillError
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import NEW_TOKENS_FILE, OLD_IDS_FILE
from ..tokenizer.samples import text_with_other_ids

OldIds = list[list[int]]  # for each new id, the old ids that it stands for
MAX_TEXT_BYTES = 50_000  # of each text that is measured
MAX_WINDOW = 1024


def main(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    """Write the new model folder, whole or not at all, and print what changed."""
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("tokenizer", help="the output_dir of the tokenizer that was adapted from the model's")
    parser.add_argument("output", type=Path, help="a new folder, for the model with that tokenizer")
    parser.add_argument("--text", nargs="+", default=[], help="texts or UTF-8 files, to give bits per byte on")
    given = parser.parse_args(argv)
    if given.output.exists() and not (given.output.is_dir() and not any(given.output.iterdir())):
        raise TokenmillError(f"{given.output} exists. Name a new folder for the model.")
    old = Backend.from_pretrained(given.model, flag="MODEL")
    new = Backend.from_pretrained(given.tokenizer, flag="TOKENIZER")
    spellings, kept = _read_spellings(old, new)
    texts = dict(map(_read_text, given.text))
    model = _load_model(given.model, old)
    before = [_bits_per_byte(model, old, text) for text in texts.values()]
    _carry_embeddings(model, spellings)
    for settings in (model.config, model.generation_config):
        _renumber(settings, kept, old, new)
    given.output.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=given.output.absolute().parent, prefix=".carrying-") as scratch:
        staged = Path(scratch, "model")
        model.save_pretrained(staged)
        for name, content in new.copy_files().items():
            Store(staged).write_bytes(name, content)
        if (text := text_with_other_ids(staged, texts.values())) is not None:
            raise TokenmillError(
                f"Beside this model's config.json, AutoTokenizer gives other ids than {new.name} does, as for "
                f"{text[:40]!r}, so nothing was written. Adapt the tokenizer as AutoTokenizer saves it for this model."
            )
        staged.replace(given.output)
    print(f"{len(kept):,} tokens kept their embeddings, and {len(spellings) - len(kept):,} are new.")
    print(f"The model is in {given.output}, where AutoTokenizer gives this tokenizer's ids.")
    for (name, text), bits in zip(texts.items(), before, strict=True):
        print(f"{name}: {bits:.3f} bits per byte before, and {_bits_per_byte(model, new, text):.3f} after.")
    if len(kept) < len(spellings):
        print("Train the model next: until then, it is often worse on text that has new tokens.")


def _read_spellings(old: Backend, new: Backend) -> tuple[OldIds, dict[int, int]]:
    """Return the old ids of each new one, and the new id of each old token that stayed."""
    old_ids = new.files.read_settings(OLD_IDS_FILE).get("old_ids")
    new_tokens = new.files.read_settings(NEW_TOKENS_FILE).get("new_tokens")
    if old_ids is None and new_tokens is None:
        raise TokenmillError(
            f"{new.name} was not made with --extend_tokenizer or --prune_tokenizer. Pass one that was."
        )
    added = {int(new_id): spelled for new_id, spelled in (new_tokens or {}).items()}
    kept = {old_ids[new_id] if old_ids else new_id: new_id for new_id in range(new.vocab_size) if new_id not in added}
    # Another model's rows would be carried over just as readily, and mean nothing.
    if any(old.reference.id_to_token(old_id) != new.reference.id_to_token(new_id) for old_id, new_id in kept.items()):
        raise TokenmillError(f"{new.name} was not made from the tokenizer of {old.name}. Pass the model that it was.")
    spelled = added | {new_id: [old_id] for old_id, new_id in kept.items()}
    return [spelled[new_id] for new_id in range(new.vocab_size)], kept


def _read_text(given: str) -> tuple[str, str]:
    """Return a name for a text or a file, and its start."""
    if not os.path.isfile(given):
        return json.dumps(given[:30], ensure_ascii=False), given
    with open(given, "rb") as file:
        return given, file.read(MAX_TEXT_BYTES).decode(errors="ignore")


def _load_model(name: str, tokenizer: Backend) -> Any:
    try:
        import torch
    except ImportError:
        raise TokenmillError("This needs torch. In tokenmill's folder, run: pip install '.[carry]'") from None
    from transformers import AutoModelForCausalLM

    torch.set_grad_enabled(False)
    try:
        model = AutoModelForCausalLM.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
    except (OSError, ValueError) as error:
        cause = " ".join(str(error).split())[:200]
        raise TokenmillError(
            f"{name} cannot be loaded ({cause}). Pass a causal language model in safetensors."
        ) from None
    if len(model.get_input_embeddings().weight) < tokenizer.vocab_size:
        raise TokenmillError(f"{name} has fewer embeddings than its tokenizer has ids. Resize them first.")
    return model


def _carry_embeddings(model: Any, spellings: OldIds) -> None:
    """Change the model in place. Tied embeddings stay tied."""

    def tables() -> list[Any]:
        output = model.get_output_embeddings()
        return [each for each in (model.get_input_embeddings().weight, output.weight, output.bias) if each is not None]

    carried = [table[[old_ids[0] for old_ids in spellings]] for table in tables()]
    for table, rows in zip(tables(), carried, strict=True):
        for new_id, old_ids in enumerate(spellings):
            if len(old_ids) > 1:
                rows[new_id] = table[old_ids].float().mean(dim=0)
    model.resize_token_embeddings(len(spellings), mean_resizing=False)
    for table, rows in zip(tables(), carried, strict=True):
        table.copy_(rows)


def _renumber(settings: Any, kept: dict[int, int], old: Backend, new: Backend) -> None:
    """Make the ids in a model's config follow their tokens, or the roles that the new tokenizer gives to others."""
    for name, value in settings.to_dict().items():
        role = name.removesuffix("_id")
        if name.endswith("_token_id") and new.roles.get(role) not in (None, old.roles.get(role)):
            setattr(settings, name, new.vocab[new.roles[role]])
        elif name.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list):
            setattr(settings, name, [kept[old_id] for old_id in value if old_id in kept])
        elif name.endswith("_token_id"):
            setattr(settings, name, kept.get(value))


def _bits_per_byte(model: Any, tokenizer: Backend, text: str) -> float:
    """Measure the model on a text, in windows that each start with the last token of the one before."""
    import torch

    start = tokenizer.roles.get("bos_token") or tokenizer.roles.get("eos_token")
    ids = torch.tensor([*([tokenizer.vocab[start]] if start else []), *tokenizer.encode(text)])
    window = min(getattr(model.config, "max_position_embeddings", MAX_WINDOW), MAX_WINDOW)
    nats = 0.0
    for first in range(0, len(ids) - 1, window - 1):
        part = ids[first : first + window]
        logits = model(part[None]).logits[0, :-1].float()
        nats += torch.nn.functional.cross_entropy(logits, part[1:], reduction="sum").item()
    return nats / math.log(2) / max(len(text.encode()), 1)
