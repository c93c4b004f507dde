"""Conversations through the whole job, into each format, and into the trainers that read it."""

import itertools
import json
import re
import shutil
from unittest import mock

import numpy as np
import pytest
import tokenizers
from chat_samples import (
    SPECIAL,
    TEMPLATES,
    assistant,
    learned_texts,
    masked_documents,
    user,
    write_chats,
)
from helpers import edit_json, encode, encoded, failed_checks, ids_of, run_command, run_ok, snapshot
from limits import set_limits
from transformers import AutoTokenizer

from tokenmill import TokenDataset, TokenmillError

WITH_MASKS = ["bin", "npy", "parquet", "olmo"]


def answers(chat, marker):
    return [message["content"].strip() + marker for message in chat if message["role"] == "assistant"]


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_MASKS)
@pytest.mark.parametrize("pack_length", [None, 1024])
def test_every_format_gives_back_ids_and_masks(tmp_path, chat_options, chats, name, pack_length):
    options = {"output_format": name, "pack_length": pack_length, "shard_tokens": 10_000, "shuffle": True}
    tokens = encoded(tmp_path, chat_template=TEMPLATES["gemma"], **chat_options, **options)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokens")  # which has the template that was used
    for split in (tokens.train, tokens.val):
        for number, (ids, mask) in enumerate(masked_documents(split)):
            chat = chats[split.origin(number).line - 1]
            assert ids == theirs.apply_chat_template(chat)["input_ids"]
            assert learned_texts(theirs, ids, mask) == answers(chat, "<end_of_turn>")
    assert tokens.train.num_documents + tokens.val.num_documents == len(chats)
    data = TokenDataset(tmp_path, seq_len=pack_length or 100)
    place = tokens.train.row(3) if pack_length else slice(300, 400)
    size = place.stop - place.start
    is_learned = tokens.train.loss_mask[place] & (data[3]["position_ids"][:size] > 0 if pack_length else True)
    assert data[3]["labels"][:size].tolist() == np.where(is_learned, tokens.train[place].astype(int), -100).tolist()
    assert set(data[3]["labels"][size:]) <= {-100}
    assert not failed_checks(tmp_path, max_eval_documents=5, **chat_options)


def test_conversations_go_through_a_bucket(tmp_path, chat_options, bucket):
    options = {"chat_template": TEMPLATES["gemma"], "pack_length": 1024, "shard_tokens": 10_000, "shuffle": True}
    chat_options = chat_options | {"train_file": bucket.put("chats.jsonl", chat_options["train_file"].read_bytes())}
    encode(tmp_path / "out", **chat_options, **options)
    encode(f"{bucket.url}/out", work_dir=f"{bucket.url}/work", **chat_options, **options)
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")
    assert (
        TokenDataset(f"{bucket.url}/out")[3]["labels"].tolist() == TokenDataset(tmp_path / "out")[3]["labels"].tolist()
    )
    assert not failed_checks(f"{bucket.url}/out", max_eval_documents=5, **chat_options)


def test_conversations_mix_with_text(tmp_path, chat_options, corpus):
    sources = [
        {"name": "text", "train_file": str(corpus), "weight": 1},
        {"name": "chat", "train_file": str(chat_options["train_file"]), "messages_column": "messages", "weight": 2},
    ]
    shared = {"tokenizer_name": chat_options["tokenizer_name"], "sources": sources, "val_fraction": 0.1}
    tokens = encoded(
        tmp_path, shuffle=True, deduplicate=True, max_train_tokens=15_000, pack_length=300, on_overlong="drop", **shared
    )
    for number, (ids, mask) in enumerate(masked_documents(tokens.train)):
        is_text = tokens.train.origin(number).source == "text"
        assert all(mask) == is_text and any(mask)
        assert is_text or tokens.meta["eos_id"] not in ids
    assert 10_000 <= tokens.meta["sources"]["chat"]["train"]["tokens"] < 10_300
    assert not failed_checks(tmp_path, max_eval_documents=5, **shared)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bin", "megatron", "llmc"])
def test_with_the_loss_on_all_there_is_no_mask(tmp_path, chat_options, name):
    tokens = encoded(tmp_path / "all", loss_on="all", output_format=name, **chat_options)
    assert tokens.train.loss_mask is None
    assert ids_of(tokens.train) == ids_of(encoded(tmp_path / "masked", **chat_options).train)
    assert not failed_checks(tmp_path / "all", max_eval_documents=5, **chat_options)


def test_workers_chunks_and_engine_change_nothing(tmp_path, chat_options, request, monkeypatch):
    options = {"pack_length": 700, "output_format": "parquet", **chat_options}
    set_limits(monkeypatch, window_tokens=5000, min_window_rows=2)
    encode(tmp_path / "a", num_workers=1, engine="tokenizers", **options)
    request.getfixturevalue("small_chunks")
    encode(tmp_path / "b", num_workers=3, **options)
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")


@pytest.mark.slow
def test_processes_give_what_threads_do(tmp_path, chat_options, monkeypatch):
    encode(tmp_path / "threads", shard_tokens=10_000, **chat_options)
    set_limits(monkeypatch, min_python_bytes_for_processes=0)
    monkeypatch.setattr("jinja2.Template.new_context", None)  # which only this process sees
    encode(tmp_path / "processes", num_workers=2, shard_tokens=10_000, **chat_options)
    assert snapshot(tmp_path / "threads") == snapshot(tmp_path / "processes")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["parquet", "olmo"])
def test_a_stopped_run_goes_on_with_its_masks(tmp_path, chat_options, small_chunks, caplog, name):
    options = {"output_format": name, "shard_tokens": 10_000, "num_workers": 1, **chat_options}
    with mock.patch("tqdm.tqdm.update") as progress:
        encode(tmp_path / "whole", **options)
    half_way = [None] * (progress.call_count // 2) + [KeyboardInterrupt] * progress.call_count
    with mock.patch("tqdm.tqdm.update", side_effect=half_way), pytest.raises(KeyboardInterrupt):
        encode(tmp_path / "stopped", **options)
    encode(tmp_path / "stopped", **options)
    assert re.search(r"Resuming: \d\d chunk", caplog.text)
    assert snapshot(tmp_path / "stopped") == snapshot(tmp_path / "whole")


def test_another_template_or_loss_is_another_job(tmp_path, chat_options):
    template = shutil.copy(TEMPLATES["gemma"], tmp_path / "a.jinja")
    encode(tmp_path, chat_template=template, **chat_options)
    assert encode(tmp_path, chat_template=TEMPLATES["gemma"], **chat_options).up_to_date
    shutil.copy(TEMPLATES["llama"], template)
    for changed in ({"chat_template": template}, {"chat_template": TEMPLATES["gemma"], "loss_on": "last_assistant"}):
        with pytest.raises(TokenmillError, match="--overwrite_output_dir"):
            encode(tmp_path, **chat_options, **changed)


def test_an_uncertain_mask_stops_the_run_and_is_never_skipped(tmp_path, chat_options):
    (tmp_path / "a.jinja").write_text("{% for m in messages | reverse %}{{ m.role }}: {{ m.content }}</s>{% endfor %}")
    with pytest.raises(TokenmillError, match=r"chats.jsonl, line 1: .* certainty: for message \d.*generation"):
        encode(tmp_path, chat_template=tmp_path / "a.jinja", on_bad_record="skip", **chat_options)
    assert not (tmp_path / "tokens/meta.json").exists()


def test_the_template_for_tools_is_found_in_the_settings(tmp_path, chat_options):
    model = shutil.copytree(chat_options["tokenizer_name"], tmp_path / "model")
    (model / "chat_template.jinja").unlink()
    named = [{"name": use, "template": TEMPLATES[style].read_text()} for use, style in NAMED.items()]
    edit_json(model / "tokenizer_config.json", lambda config: config.update(chat_template=named))
    records = [{"messages": [user("a"), assistant("b")], "tools": tools} for tools in (None, [{"name": "f"}])]
    tokens = encoded(tmp_path, dataset=records, tokenizer_name=model, messages_column="messages", val_fraction=0)
    theirs = AutoTokenizer.from_pretrained(model)
    expected = [theirs.apply_chat_template(each["messages"], tools=each["tools"])["input_ids"] for each in records]
    assert ids_of(tokens.train) == expected


NAMED = {"default": "gemma", "tool_use": "qwen"}
SENTENCEPIECE_STYLES = {
    "llama 2": {"normalizer": [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]},
    "mistral": {"pre_tokenizer": tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)},
    "phi": {"normalizer": [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")], "strips": 1},
    "lowercase": {
        "normalizer": [tokenizers.normalizers.NFKC(), tokenizers.normalizers.Lowercase()],
        "pre_tokenizer": tokenizers.pre_tokenizers.Metaspace(),
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("style", SENTENCEPIECE_STYLES)
def test_tokenizers_that_add_or_change_text(tmp_path, chats, documents, style):
    steps = SENTENCEPIECE_STYLES[style]
    reference = tokenizers.Tokenizer(tokenizers.models.BPE(byte_fallback=True))
    reference.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    reference.train_from_iterator(documents[:200], tokenizers.trainers.BpeTrainer(vocab_size=900, show_progress=False))
    config = json.loads(reference.to_str()) | {"pre_tokenizer": None}
    config["model"]["vocab"] |= {f"<0x{byte:02X}>": 900 + byte for byte in range(256)}
    reference = tokenizers.Tokenizer.from_str(json.dumps(config))
    reference.normalizer = tokenizers.normalizers.Sequence(steps.get("normalizer", []))
    reference.pre_tokenizer = steps.get("pre_tokenizer")
    strips = {"lstrip": "strips" in steps, "rstrip": "strips" in steps}
    reference.add_special_tokens([tokenizers.AddedToken(each, normalized=False, **strips) for each in SPECIAL])
    reference.save(str(tmp_path / "model.json"))
    path = write_chats(tmp_path / "a.jsonl", [*chats[:30], [user("<end_of_turn> ﬁne"), assistant("Yes")]])
    options = {"tokenizer_name": tmp_path / "model.json", "train_file": path, "messages_column": "messages"}
    split = encoded(tmp_path, chat_template=TEMPLATES["gemma"], val_fraction=0, bos_token="<s>", **options).train
    marked = TEMPLATES["gemma"].read_text().replace("{{ turn.content | trim }}", MARKED_CONTENT)
    theirs = AutoTokenizer.from_pretrained(tmp_path / "tokens")
    end = reference.token_to_id("<end_of_turn>")
    *ordinary, (literal_ids, literal_mask) = masked_documents(split)
    for chat, (ids, mask) in zip(chats, ordinary, strict=False):
        expected = theirs.apply_chat_template(chat, chat_template=marked, return_assistant_tokens_mask=True)
        contents = expected["assistant_masks"]
        assert ids == expected["input_ids"]
        assert mask == [bool(contents[at] or (each == end and contents[at - 1])) for at, each in enumerate(ids)]
    assert [literal_mask[at] for at, each in enumerate(literal_ids) if each == end] == [False, True]
    assert not failed_checks(tmp_path, max_eval_documents=5, **options) & {"documents_in_corpus", "masks_of_corpus"}


MARKED_CONTENT = (
    "{% if turn.role == 'assistant' %}{% generation %}{{ turn.content | trim }}{% endgeneration %}"
    "{% else %}{{ turn.content | trim }}{% endif %}"
)


def test_show_marks_what_is_learned(tmp_path, chat_options, capsys):
    options = chat_options | {"train_file": write_chats(tmp_path / "a.jsonl", [[user("Hi"), assistant("Hello")]])}
    encode(tmp_path, chat_template=TEMPLATES["gemma"], output_format="parquet", pack_length=100, **options)
    for words in ([], ["--document", "0"]):
        assert run_command("show", [str(tmp_path), *words], "show") == 0
    shown = capsys.readouterr().out
    assert "packed into 1 rows of up to 100 tokens" in shown and "model\n⟦Hello<end_of_turn>⟧\n" in shown


def test_trl_trains_on_our_parquet(tmp_path, chat_options, full_python):
    """The loss that it reports is the one that our labels give, with each document on its own."""
    script = """
import json, sys, torch, datasets, transformers, trl
for folder in sys.argv[1:]:
    data = datasets.load_dataset("parquet", data_files=f"{folder}/train.parquet", split="train", cache_dir="cache")
    data = data.select(range(2))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    torch.manual_seed(0)
    sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    shape = transformers.LlamaConfig(vocab_size=len(tokenizer), initializer_range=1.0, **sizes)
    model = transformers.LlamaForCausalLM(shape)
    is_packed = "seq_lengths" in data.column_names
    total = count = 0
    for row in data:
        lengths = row["seq_lengths"] if is_packed else [len(row["input_ids"])]
        for ids, labels in zip(*(torch.tensor(row[name]).split(lengths) for name in ("input_ids", "labels"))):
            total += torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], labels[1:], reduction="sum")
            count += (labels[1:] != -100).sum()
    config = trl.SFTConfig(
        "out", max_steps=3, per_device_train_batch_size=2, logging_steps=1, learning_rate=0.01, max_length=None,
        padding_free=is_packed, use_cpu=True, bf16=False, report_to=[], save_strategy="no", disable_tqdm=True,
    )
    trainer = trl.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)
    trainer.train()
    print("RESULT", json.dumps([float(total / count), [each["loss"] for each in trainer.state.log_history[:3]]]))
"""
    options = {"output_format": "parquet", **chat_options}
    folders = [encode(tmp_path / str(size), pack_length=size, **options).tokens_dir for size in (None, 1024)]
    lines = run_ok([full_python, "-c", script, *folders], cwd=tmp_path).stdout.splitlines()
    results = [json.loads(line.removeprefix("RESULT")) for line in lines if line.startswith("RESULT")]
    assert len(results) == 2
    for expected, losses in results:
        assert losses[0] == pytest.approx(expected, rel=1e-4) and losses[2] < losses[0]


def test_olmo_core_reads_our_conversations(tmp_path, chat_options, full_python):
    script = """
import json, sys
from olmo_core.data import NumpyPackedFSLDatasetConfig, TokenizerConfig
folder, eos_id, vocab_size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
data = NumpyPackedFSLDatasetConfig.glob(
    f"{folder}/train/token_ids_part_*.npy",
    label_mask_paths=[f"{folder}/train/labels_mask_part_*.npy"],
    tokenizer=TokenizerConfig(vocab_size, eos_token_id=eos_id, pad_token_id=vocab_size),
    sequence_length=1024,
    use_array_if_local=False,
    work_dir="work",
).build()
data.prepare()
print(json.dumps([[data[i][name].tolist() for name in ("input_ids", "label_mask")] for i in range(len(data))]))
"""
    options = {"output_format": "olmo", "shard_tokens": 20_000, "chat_template": TEMPLATES["mistral"]}
    tokens = encoded(tmp_path, **options, **chat_options)
    bos_id, pad_id = tokens.meta["bos_id"], tokens.meta["vocab_size"]
    words = [tmp_path / "tokens", tokens.meta["eos_id"], pad_id]
    rows = json.loads(run_ok([full_python, "-c", script, *words], cwd=tmp_path).stdout.splitlines()[-1])
    found = []
    for ids, mask in rows:
        edges = [at for at, each in enumerate(ids) if each == bos_id] + [len(ids) - ids.count(pad_id)]
        found += [(ids[start:stop], mask[start:stop]) for start, stop in itertools.pairwise(edges)]
    assert sorted(found) == sorted(masked_documents(tokens.train))


def test_datatrove_takes_conversations_only_with_no_mask_since_nanotron_ignores_one(tmp_path, chat_options):
    with pytest.raises(TokenmillError, match="datatrove format cannot hold a loss mask"):
        encode(tmp_path, output_format="datatrove", **chat_options)
    assert encoded(tmp_path, output_format="datatrove", loss_on="all", **chat_options).train.loss_mask is None
