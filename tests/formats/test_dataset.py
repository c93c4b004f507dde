"""TokenDataset, against windows made in plain Python and in the libraries that take it."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from helpers import FORMATS, LOOPBACK, ROOT, encode, ids_of, make_documents, run_ok, torchrun, train, write_jsonl

from tokenmill import TokenDataset, TokenmillError, load_tokens


@pytest.fixture(scope="module")
def folders(tmp_path_factory, trained):
    root = tmp_path_factory.mktemp("tokens")
    for seed, count in enumerate((120, 40)):
        corpus = write_jsonl(root / f"{seed}.jsonl", make_documents(count, seed))
        encode(root / str(seed), tokenizer_name=trained, train_file=corpus, val_fraction=0.2)
    return root / "0", root / "1"


def rows_of(batch):
    return [tuple(row) for row in batch["input_ids"].tolist()]


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("seq_len", "shard_tokens"), [(1, None), (64, 500), (1500, 500)])
def test_windows_keep_documents_apart(tmp_path, trained, corpus, name, seq_len, shard_tokens):
    options = {"output_format": name, "shard_tokens": shard_tokens, "max_documents": 30}
    encode(tmp_path, tokenizer_name=trained, train_file=corpus, **options)
    tokens = [(token, place) for ids in ids_of(load_tokens(tmp_path).train) for place, token in enumerate(ids)]
    data = TokenDataset(tmp_path, seq_len)
    assert len(data) == len(tokens) // seq_len > 1
    for number, row in enumerate(data):
        window = tokens[number * seq_len : (number + 1) * seq_len]
        assert row["input_ids"].tolist() == [token for token, _ in window]
        assert row["labels"].tolist() == [token if place else -100 for token, place in window]
        assert row["position_ids"].tolist() == [min(place, at) for at, (_, place) in enumerate(window)]
    assert {array.dtype for array in data[-1].values()} == {np.dtype(np.int64)}


def test_each_epoch_has_each_window_once_in_a_new_order(folders):
    data = TokenDataset(folders[0], 32, seed=3)
    windows = [tuple(row["input_ids"].tolist()) for row in data]
    drawn = [row for step in range(2 * len(data) // 7 + 1) for row in rows_of(data.batch(step, 7))]
    first, second = drawn[: len(data)], drawn[len(data) : 2 * len(data)]
    assert sorted(first) == sorted(second) == sorted(windows)
    assert len({tuple(first), tuple(second), tuple(windows)}) == 3
    assert rows_of(TokenDataset(folders[0], 32, seed=4).batch(0, 7)) != first[:7]


def test_a_batch_depends_on_its_step_alone(folders):
    weights = {folders[0]: 1, str(folders[1]): 2}
    whole = TokenDataset(weights, 32).batch(10**15, 12)
    for world_size in (2, 3, 12):
        copy = pickle.loads(pickle.dumps(TokenDataset(weights, 32)))
        parts = [copy.batch(np.int64(10**15), 12, rank, world_size) for rank in range(world_size)]
        assert all(np.array_equal(np.concatenate([part[name] for part in parts]), whole[name]) for name in whole)


def test_folders_blend_by_weight_and_not_by_size(folders):
    small = {tuple(row["input_ids"].tolist()) for row in TokenDataset(folders[1], 128)}
    data = TokenDataset({folders[0]: 0.25, folders[1]: 0.75}, 128)
    from_small = [row for row in rows_of(data.batch(0, 4 * len(small))) if row in small]
    assert set(Counter(from_small).values()) == {3}
    assert sum(tuple(row["input_ids"].tolist()) in small for row in data) == pytest.approx(0.75 * len(data), abs=1)


def test_what_cannot_work_is_refused(tmp_path, folders, corpus):
    train(tmp_path, train_file=corpus, vocab_size=300)
    encode(tmp_path, train_file=corpus, max_documents=50)
    data = TokenDataset(folders[0], 8)
    for call, message in (
        (lambda: TokenDataset({folders[0]: 1, tmp_path: 1}, 8), "different tokenizers"),
        (lambda: TokenDataset([], 8), "folder: weight"),
        (lambda: TokenDataset({folders[0]: 0}, 8), "above 0"),
        (lambda: TokenDataset(folders[0], 10**9), "less than one window"),
        (lambda: TokenDataset(folders[0], 0), "seq_len must be"),
        (lambda: TokenDataset(folders[0], 8, split="test"), "'train' or 'val'"),
        (lambda: data.batch(0, 5, 0, 2), "does not divide"),
        (lambda: data.batch(0, 4, 2, 2), "under world_size"),
        (lambda: data.batch(-1, 4), "step must be"),
    ):
        with pytest.raises(TokenmillError, match=message):
            call()
    (tmp_path / "tokens/train.bin").write_bytes(b"cut off")
    with pytest.raises(TokenmillError, match=r"train\.bin has 7 bytes"):
        TokenDataset(tmp_path, 8)[0]


def test_it_imports_neither_torch_nor_numba(folders):
    script = "import sys, tokenmill; tokenmill.TokenDataset(sys.argv[1], 8).batch(0, 2); print(*sys.modules)"
    assert not {"torch", "numba", "pyarrow"} & set(
        run_ok([sys.executable, "-c", script, folders[0]], cwd=ROOT).stdout.split()
    )


def test_the_trainer_takes_it_and_no_token_sees_another_document(tmp_path, folders, full_python):
    script = """
import sys, torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
from tokenmill import TokenDataset
torch.manual_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
model = LlamaForCausalLM(LlamaConfig(vocab_size=800, **sizes))
data = TokenDataset(sys.argv[1], 512)
arguments = TrainingArguments(sys.argv[2], max_steps=2, per_device_train_batch_size=2, use_cpu=True, report_to=[])
tokenizer = AutoTokenizer.from_pretrained(sys.argv[1] + "/tokens")
trainer = Trainer(model, arguments, train_dataset=data, data_collator=data.collate, processing_class=tokenizer)
assert 6 < trainer.train().training_loss < 7
loader = torch.utils.data.DataLoader(data, 2, num_workers=1, multiprocessing_context="fork", collate_fn=data.collate)
assert next(iter(loader))["labels"][1].tolist() == data[1]["labels"].tolist()
batch = max(trainer.get_train_dataloader(), key=lambda batch: (batch["position_ids"][1:] == 0).sum())
model.eval()
together, blind = model(**batch).logits[1], model(batch["input_ids"]).logits[1]
starts = (batch["position_ids"][1] == 0).nonzero().flatten().tolist()
assert len(starts) > 2
for start, end in zip(starts, [*starts[1:], 512]):
    alone = model(batch["input_ids"][1:, start:end]).logits[0]
    assert torch.allclose(together[start:end], alone, atol=1e-5)
    assert start == 0 or not torch.allclose(blind[start:end], alone, atol=1e-5)
"""
    run_ok([full_python, "-c", script, folders[0], tmp_path], cwd=ROOT)


# A DistributedDataParallel that outlives its process group deadlocks now and then. Here it fails every time.
CHECKED_TEARDOWN = """
import gc, runpy, sys, torch
destroy = torch.distributed.destroy_process_group
def checked(group):
    assert torch.nn.parallel.DistributedDataParallel not in map(type, gc.get_objects())
    destroy(group)
torch.distributed.destroy_process_group = checked
runpy.run_path(sys.argv.pop(1), run_name="__main__")
assert not torch.distributed.is_initialized()
"""


def test_the_example_resumes_on_two_ranks_to_the_same_weights(tmp_path, folders, full_python):
    launcher = tmp_path / "checked.py"
    launcher.write_text(CHECKED_TEARDOWN)

    def command(name):
        sizes = ["--width", 32, "--layers", 1, "--seq_len", 32, "--batch_size", 4, "--eval_windows", 8]
        run = ["--steps", 150, "--save_every", 10, "--checkpoint", tmp_path / name]
        return [*torchrun(full_python), launcher, ROOT / "examples/pretrain.py", folders[0], *sizes, *run]

    def figures(said):
        return [line for line in said.splitlines() if line.startswith(("step", "val"))]

    whole = figures(run_ok(command("whole"), env=LOOPBACK).stdout)
    with subprocess.Popen(list(map(str, command("resumed"))), env=LOOPBACK, stdout=subprocess.PIPE, text=True) as first:
        assert any(line.startswith("step") for line in first.stdout)
        first.send_signal(signal.SIGTERM)
    rest = figures(run_ok(command("resumed"), env=LOOPBACK).stdout)
    assert 1 < len(rest) < len(whole)
    assert (rest[-1], (tmp_path / "resumed").read_bytes()) == (whole[-1], (tmp_path / "whole").read_bytes())
    assert 2 < float(whole[-1].split()[1]) < 5


def test_a_blend_of_many_sharded_folders_needs_few_open_files(tmp_path, trained, corpus):
    folder = encode(tmp_path, tokenizer_name=trained, train_file=corpus, max_documents=16, shard_tokens=1).tokens_dir
    data = TokenDataset({shutil.copytree(folder, tmp_path / str(number)): 1 for number in range(10)}, seq_len=16)
    open_before = len(os.listdir("/proc/self/fd"))
    data.batch(0, len(data))
    assert len(os.listdir("/proc/self/fd")) - open_before <= 100
