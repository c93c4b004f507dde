"""Train a tiny Llama on a token folder, and report its bits per byte on the val split.

    python examples/pretrain.py output/demo --steps 200
    torchrun --nproc_per_node 2 examples/pretrain.py output/demo --steps 200 --checkpoint output/tiny.safetensors

With a checkpoint, the same command goes on from where it was stopped, on any number of ranks. A batch depends on its
step alone, so the data has no state to save.
"""

import argparse
import math
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from accelerate import Accelerator
from tokenizers import Tokenizer
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

from tokenmill import TokenDataset, load_tokens

IGNORED = -100
WARMUP_STEPS = 20


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="the token files, or the output_dir that holds them")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--batch_size", type=int, default=16, help="of all ranks together")
    parser.add_argument("--seq_len", type=int, default=128)
    parser.add_argument("--width", type=int, default=128)
    parser.add_argument("--layers", type=int, default=2)
    parser.add_argument("--learning_rate", type=float, default=3e-3)
    parser.add_argument("--eval_windows", type=int, default=256)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="a file to save to, and to resume from")
    parser.add_argument("--save_every", type=int, default=50)
    return parser.parse_args()


def new_model(vocab_size: int, given: argparse.Namespace) -> LlamaForCausalLM:
    torch.manual_seed(given.seed)
    config = LlamaConfig(
        vocab_size=vocab_size,
        hidden_size=given.width,
        intermediate_size=3 * given.width,
        num_hidden_layers=given.layers,
        num_attention_heads=max(given.width // 32, 1),
        use_cache=False,  # with a cache, transformers does not keep documents apart
    )
    return LlamaForCausalLM(config)


def summed_loss(model: Any, batch: dict[str, Any], device: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """In nats, with the ids that it is the loss of."""
    tensors = {name: torch.as_tensor(array).to(device) for name, array in batch.items()}
    logits = model(input_ids=tensors["input_ids"], position_ids=tensors["position_ids"]).logits
    targets = tensors["labels"][:, 1:].flatten()
    loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets, reduction="sum")
    return loss, targets[targets != IGNORED]


def save(path: Path, step: int, model: Any, optimizer: Any) -> None:
    tensors = {"step": torch.tensor(step)} | {f"model/{name}": value for name, value in model.state_dict().items()}
    for number, state in optimizer.state_dict()["state"].items():
        tensors |= {f"optimizer/{number}/{name}": value for name, value in state.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    safetensors.torch.save_file(tensors, partial)
    partial.replace(path)


def load(path: Path, model: Any, optimizer: Any) -> int:
    """Returns the number of steps that are done."""
    tensors = safetensors.torch.load_file(path)
    model.load_state_dict({name: tensors[f"model/{name}"] for name in model.state_dict()})
    saved = optimizer.state_dict()
    for key, value in tensors.items():
        if key.startswith("optimizer/"):
            _, number, name = key.split("/")
            saved["state"].setdefault(int(number), {})[name] = value
    optimizer.load_state_dict(saved)
    return int(tensors["step"])


def bits_per_byte(model: Any, data: TokenDataset, windows: int, tokenizer: Tokenizer, device: Any) -> float:
    """Unlike the loss for each token, this can be compared between tokenizers."""
    nats = 0.0
    text_bytes = 0
    spread = range(0, len(data), max(len(data) // windows, 1))[:windows]
    for batch in DataLoader(data, sampler=spread, collate_fn=data.collate):
        with torch.no_grad():
            loss, ids = summed_loss(model, batch, device)
        nats += loss.item()
        text_bytes += len(tokenizer.decode(ids.tolist()).encode())
    return nats / math.log(2) / text_bytes


def train(bare_model: Any, data: TokenDataset, accelerator: Accelerator, given: argparse.Namespace) -> None:
    """The DistributedDataParallel wrapper is local to this function, so that it is freed before the process group.

    As the group's last owner it would wait for Gloo's threads while it holds the GIL, which they may need.
    """
    optimizer = torch.optim.AdamW(bare_model.parameters())
    done = load(given.checkpoint, bare_model, optimizer) if given.checkpoint and given.checkpoint.exists() else 0
    model = accelerator.prepare_model(bare_model)

    for step in range(done, given.steps):
        schedule = min((step + 1) / WARMUP_STEPS, 1) * (1 - step / given.steps)
        optimizer.param_groups[0]["lr"] = given.learning_rate * schedule
        batch = data.batch(step, given.batch_size, accelerator.process_index, accelerator.num_processes)
        loss, ids = summed_loss(model, batch, accelerator.device)
        accelerator.backward(loss / batch["input_ids"].size)
        optimizer.step()
        optimizer.zero_grad()
        if (step + 1) % given.save_every == 0 or step + 1 == given.steps:
            if given.checkpoint and accelerator.is_main_process:
                save(given.checkpoint, step + 1, bare_model, optimizer)
            accelerator.print(f"step {step + 1}: loss {loss.item() / len(ids):.3f}", flush=True)


def main() -> None:
    given = parse_arguments()
    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    data = TokenDataset(given.folder, given.seq_len, seed=given.seed)
    val = TokenDataset(given.folder, given.seq_len, split="val")
    model = new_model(load_tokens(given.folder).meta["vocab_size"], given).to(accelerator.device)
    train(model, data, accelerator, given)
    if accelerator.is_main_process:
        folder = given.folder if (given.folder / "meta.json").exists() else given.folder / "tokens"
        tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        bits = bits_per_byte(model, val, given.eval_windows, tokenizer, accelerator.device)
        print(f"val: {bits:.4f} bits per byte")
    accelerator.end_training()


if __name__ == "__main__":
    main()
