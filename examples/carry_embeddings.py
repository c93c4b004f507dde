"""Carry a model over to a tokenizer that was pruned, extended or given replacement tokens from its own.

    python examples/carry_embeddings.py HuggingFaceTB/SmolLM2-135M output/polish output/smollm2-polish

A token that stayed keeps its rows of the input and output embeddings. A new token starts at the mean of the old tokens
that spelled it, and needs further training. The script ends by comparing both models' logits on a text.
"""

import argparse
import json
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

Spellings = list[list[int]]  # for each new id, the old ids that it stands for


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a folder or a Hub id")
    parser.add_argument("tokenizer", type=Path, help="the output_dir of the adapted tokenizer")
    parser.add_argument("output_dir", type=Path, help="where the new model goes, with that tokenizer")
    parser.add_argument("--text", default="This is the first part of the text.", help="to compare the logits on")
    return parser.parse_args()


def read_spellings(folder: Path) -> Spellings:
    if (folder / "old_ids.json").exists():
        return [[old_id] for old_id in json.loads((folder / "old_ids.json").read_bytes())["old_ids"]]
    if not (folder / "new_tokens.json").exists():
        raise SystemExit(f"{folder} was not made with --prune_tokenizer or --extend_tokenizer.")
    stored = json.loads((folder / "new_tokens.json").read_bytes())
    new_tokens = {int(new_id): old_ids for new_id, old_ids in stored["new_tokens"].items()}
    size = max(stored["base_vocab_size"], max(new_tokens, default=0) + 1)
    return [new_tokens.get(token_id, [token_id]) for token_id in range(size)]


def kept_ids(spellings: Spellings) -> dict[int, int]:
    """The new id of each old token that stayed."""
    return {old_ids[0]: new_id for new_id, old_ids in enumerate(spellings) if len(old_ids) == 1}


def require_same_base(model_name: str, tokenizer: Any, kept: dict[int, int]) -> None:
    """Another model's rows would be carried over just as readily, and mean nothing."""
    own = AutoTokenizer.from_pretrained(model_name)
    if own.convert_ids_to_tokens(list(kept)) != tokenizer.convert_ids_to_tokens(list(kept.values())):
        raise SystemExit(f"That tokenizer was not made from the one of {model_name}.")


def carry_embeddings(model: Any, spellings: Spellings) -> None:
    """Change the model in place, with gradients off. Tied embeddings stay tied."""

    def tables() -> list[torch.Tensor]:
        output = model.get_output_embeddings()
        return [each for each in (model.get_input_embeddings().weight, output.weight, output.bias) if each is not None]

    carried = [torch.stack([table[old_ids].mean(dim=0) for old_ids in spellings]) for table in tables()]
    model.resize_token_embeddings(len(spellings), mean_resizing=False)
    for table, rows in zip(tables(), carried, strict=True):
        table.copy_(rows)


def renumber_settings(settings: Any, kept: dict[int, int]) -> None:
    """A model's config names tokens by id too, such as the one that ends generation."""
    for name, value in settings.to_dict().items():
        if name.endswith(("_token_id", "suppress_tokens")) and isinstance(value, list):
            setattr(settings, name, [kept[old_id] for old_id in value if old_id in kept])
        elif name.endswith("_token_id"):
            setattr(settings, name, kept.get(value))


def logits_of(model: Any, ids: list[int]) -> torch.Tensor:
    return model(torch.tensor([ids])).logits[0]


def main() -> None:
    given = parse_arguments()
    torch.set_grad_enabled(False)
    spellings = read_spellings(given.tokenizer)
    kept = kept_ids(spellings)
    tokenizer = PreTrainedTokenizerFast.from_pretrained(given.tokenizer)
    require_same_base(given.model, tokenizer, kept)
    model = AutoModelForCausalLM.from_pretrained(given.model)
    ids = tokenizer.encode(given.text)
    before = logits_of(model, [old_id for new_id in ids for old_id in spellings[new_id]])

    carry_embeddings(model, spellings)
    renumber_settings(model.config, kept)
    renumber_settings(model.generation_config, kept)
    model.save_pretrained(given.output_dir)
    tokenizer.save_pretrained(given.output_dir)
    print(f"{len(kept):,} tokens kept their embeddings, and {len(spellings) - len(kept):,} are new.")

    if any(len(spellings[new_id]) > 1 for new_id in ids):
        print("The text has new tokens, so its logits cannot be compared. Pass another --text.")
        return
    after = logits_of(AutoModelForCausalLM.from_pretrained(given.output_dir), ids)
    difference = (after[:, list(kept.values())] - before[:, list(kept)]).abs().max()
    print(f"On the text's {len(ids)} tokens, the logits of the kept ones differ by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
