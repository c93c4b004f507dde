"""Pruning a tokenizer, replacing some of its tokens, and training a new vocabulary in its pipeline."""

import itertools
import json
import shutil
from collections import Counter

import pytest
from helpers import (
    EDGE_CASES,
    edit_json,
    failed_checks,
    make_documents,
    read_json,
    reference_ids,
    run,
    snapshot,
    train,
    validate,
    write_jsonl,
)
from tokenizers import AddedToken, Tokenizer, normalizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from tokenmill import TokenmillError

CYRILLIC = str.maketrans("abcdefghijklmnopqrstuvwxyz", "абцдефгхийклмнопярстувшщыз")
GPT2 = "openai-community/gpt2"
CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


@pytest.fixture(scope="module")
def foreign(tmp_path_factory):
    texts = [text.translate(CYRILLIC) for text in make_documents(300, seed=3)]
    return write_jsonl(tmp_path_factory.mktemp("foreign") / "a.jsonl", texts), texts


@pytest.fixture(scope="module")
def base(tmp_path_factory, trained):
    """Like Llama 3's: every way to halve a token is a merge, and added tokens come last, with ids in many places."""
    config = read_json(trained / "tokenizer.json")
    vocab = config["model"]["vocab"]
    halves = [[token[:at], token[at:]] for token in list(vocab)[288:] for at in range(1, len(token))]
    config["model"] |= {"merges": [pair for pair in halves if set(pair) <= vocab.keys()], "ignore_merges": True}
    tokenizer = Tokenizer.from_str(json.dumps(config))
    tokenizer.add_special_tokens(["<|begin|>", AddedToken("<|fill|>", lstrip=True)])
    tokenizer.add_tokens(["<think>"])
    template = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", 800)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    tokenizer.enable_padding(pad_id=801, pad_token="<|fill|>")
    folder = tmp_path_factory.mktemp("base")
    roles = {"bos_token": "<|begin|>", "pad_token": "<|fill|>", "eos_token": "</s>"}
    chat_template = "{% for each in messages %}<think>{{ each.content }}</s>{% endfor %}"
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=chat_template, **roles).save_pretrained(folder)
    listed = {str(i): token.__getstate__() for i, token in tokenizer.get_added_tokens_decoder().items()}
    edit_json(folder / "tokenizer_config.json", lambda s: s.update(added_tokens_decoder=listed, pad_token_id=801))
    return folder


def load(name):
    tokenizer = (
        Tokenizer.from_pretrained(name) if isinstance(name, str) else Tokenizer.from_file(f"{name}/tokenizer.json")
    )
    tokenizer.no_padding()
    return tokenizer


def tokens_of(tokenizer, texts):
    return [encoding.tokens for encoding in tokenizer.encode_batch(texts)]


def made_by_merges(tokenizer):
    config = json.loads(tokenizer.to_str())
    config["model"]["ignore_merges"] = False
    model = Tokenizer.from_str(json.dumps(config)).model
    return {token for token in config["model"]["vocab"] if [each.value for each in model.tokenize(token)] == [token]}


def assert_keeps_its_setup(name, folder):
    """Added tokens, roles, the post-processor and the chat template, as transformers sees them."""
    old, new = load(name), load(folder)
    added = [sorted(map(repr, each.get_added_tokens_decoder().values())) for each in (old, new)]
    assert added[0] == added[1]
    assert [new.id_to_token(i) for i in new.encode("a").ids] == old.encode("a").tokens
    before, after = AutoTokenizer.from_pretrained(name), AutoTokenizer.from_pretrained(folder)
    assert before.special_tokens_map.items() <= after.special_tokens_map.items()
    assert after.get_vocab() == new.get_vocab()
    if before.chat_template:
        assert after.apply_chat_template(CHAT, tokenize=False) == before.apply_chat_template(CHAT, tokenize=False)
    texts = list(EDGE_CASES)
    assert after(texts)["input_ids"] == [encoding.ids for encoding in new.encode_batch(texts)]
    assert not failed_checks(folder)


def plainly_pruned(folder, texts, size):
    """The definition: drop the least used token that no merge needs, and add its uses to its parts'."""
    model = read_json(folder / "tokenizer.json")["model"]
    uses = Counter(itertools.chain.from_iterable(tokens_of(load(folder), texts)))
    while len(model["vocab"]) > size:
        needed = set(itertools.chain.from_iterable(model["merges"]))
        leaves = [pair for pair in reversed(model["merges"]) if "".join(pair) not in needed]
        least = min(leaves, key=lambda pair: uses["".join(pair)])
        for part in least:
            uses[part] += uses["".join(least)]
        model["merges"].remove(least)
        del model["vocab"]["".join(least)]
    return model


def test_pruning_equals_the_definition(tmp_path, trained):
    texts = make_documents(40, seed=5)
    train(tmp_path / "out", texts, prune_tokenizer=trained, vocab_size=400)
    expected = plainly_pruned(trained, texts, 400)
    model = read_json(tmp_path / "out/tokenizer.json")["model"]
    assert (list(model["vocab"]), model["merges"]) == (list(expected["vocab"]), expected["merges"])
    assert read_json(tmp_path / "out/old_ids.json")["old_ids"] == list(expected["vocab"].values())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        (None, 500),
        (None, 291),
        pytest.param("FacebookAI/roberta-base", 3000, marks=pytest.mark.slow),
        pytest.param("EleutherAI/pythia-70m", 3000, marks=pytest.mark.slow),
    ],
)
def test_a_pruned_tokenizer_is_the_old_one_with_fewer_tokens(tmp_path, base, corpus, documents, name, size):
    name = name or base
    assert train(tmp_path, train_file=corpus, prune_tokenizer=name, vocab_size=size).vocab_size == size
    old, new = load(name), load(tmp_path)
    old_ids = read_json(tmp_path / "old_ids.json")["old_ids"]
    assert [old.id_to_token(i) for i in old_ids] == [new.id_to_token(i) for i in range(size)]
    assert made_by_merges(old) & new.get_vocab().keys() <= made_by_merges(new)
    words = [*" ".join(documents[:50]).split(), "a"]
    kept = [word for word, tokens in zip(words, tokens_of(old, words), strict=True) if {*tokens} <= {*new.get_vocab()}]
    assert tokens_of(new, kept) == tokens_of(old, kept)
    assert_keeps_its_setup(name, tmp_path)


def test_a_sweep_of_pruned_sizes_is_each_size_directly(tmp_path, trained, corpus):
    options = {"train_file": corpus, "prune_tokenizer": trained, "export_tiktoken": True}
    train(tmp_path / "swept", vocab_size=600, sweep_vocab_sizes=[400], **options)
    train(tmp_path / "direct", vocab_size=400, **options)
    direct = snapshot(tmp_path / "direct")
    assert snapshot(tmp_path / "swept/sweep/400") == direct


@pytest.mark.parametrize("name", [None, pytest.param(GPT2, marks=pytest.mark.slow)])
def test_new_tokens_take_the_freed_ids_and_no_other_moves(tmp_path, base, foreign, name):
    name = name or base
    train(tmp_path, train_file=foreign[0], extend_tokenizer=name, replace_tokens=200)
    old, new = load(name), load(tmp_path)
    size = old.get_vocab_size()
    spellings = {int(i): old_ids for i, old_ids in read_json(tmp_path / "new_tokens.json")["new_tokens"].items()}
    assert (new.get_vocab_size(), len(spellings)) == (size, 200)
    assert {i for i in range(size) if old.id_to_token(i) != new.id_to_token(i)} == spellings.keys()
    assert all("".join(map(old.id_to_token, old_ids)) == new.id_to_token(i) for i, old_ids in spellings.items())
    assert set(map(new.id_to_token, spellings)) <= made_by_merges(new)
    assert_keeps_its_setup(name, tmp_path)


@pytest.mark.parametrize("ignores_merges", [False, True])
def test_replacing_is_pruning_and_then_extending(tmp_path, trained, base, documents, ignores_merges):
    name = base if ignores_merges else trained
    size = load(name).get_vocab_size()
    train(tmp_path / "replaced", documents, extend_tokenizer=name, replace_tokens=300)
    train(tmp_path / "pruned", documents, prune_tokenizer=name, vocab_size=size - 300)
    train(tmp_path / "both", documents, extend_tokenizer=tmp_path / "pruned", vocab_size=size)
    replaced, both = (read_json(tmp_path / each / "tokenizer.json")["model"] for each in ("replaced", "both"))
    assert replaced["merges"] == both["merges"]


def test_a_base_that_lacks_bytes_is_warned_of(tmp_path, trained, corpus, caplog):
    lacking = shutil.copy(trained / "tokenizer.json", tmp_path / "lacking.json")
    edit_json(lacking, lambda config: config["model"]["vocab"].update(unused=config["model"]["vocab"].pop("Ą")))
    train(tmp_path / "out", train_file=corpus, prune_tokenizer=lacking, vocab_size=500)
    assert "no token for 1 byte(s) that text can hold, such as 0x04" in caplog.text


def test_a_folder_named_base_is_not_taken_for_the_base(tmp_path, trained, corpus):
    out = shutil.copytree(trained, tmp_path / "out")
    shutil.copytree(trained, out / "base")
    assert validate(out, train_file=corpus).figures["change_from_base"] == {}


def test_a_token_that_is_learned_again_keeps_its_id(tmp_path, trained, documents):
    train(tmp_path, documents[:100], extend_tokenizer=trained, replace_tokens=400)
    old, new = load(trained).get_vocab(), load(tmp_path).get_vocab()
    spellings = read_json(tmp_path / "new_tokens.json")["new_tokens"]
    again = [int(i) for i, old_ids in spellings.items() if len(old_ids) == 1]
    assert again
    assert all(spellings[str(i)] == [i] for i in again)
    assert all(new[token] == old[token] for token in old.keys() & new.keys())


def test_only_as_many_are_replaced_as_can_be_learned(tmp_path, trained, caplog):
    train(tmp_path, ["жж"] * 5, extend_tokenizer=trained, replace_tokens=100)
    old, new = load(trained).get_vocab(), load(tmp_path).get_vocab()
    assert (len(new.keys() - old.keys()), len(new), failed_checks(tmp_path)) == (2, 800, set())
    assert "only 2 new tokens" in caplog.text


def test_weights_decide_what_the_old_language_loses_and_the_report_shows_it(tmp_path, trained, corpus, foreign):
    changes = []
    for weight in (1, 1000):
        sources = [
            {"name": "old", "train_file": str(corpus), "weight": weight},
            {"name": "new", "train_file": str(foreign[0]), "weight": 30},
        ]
        options = {"sources": sources, "val_fraction": 0.2}
        train(tmp_path / str(weight), extend_tokenizer=trained, replace_tokens=300, **options)
        result = validate(tmp_path / str(weight), compare_with=[str(trained)], **options)
        own, _, named = (each["sources"] for each in result.figures["tokenizers"])
        changes.append(result.figures["change_from_base"])
        assert changes[-1] == {name: pytest.approx(own[name]["tokens"] / named[name]["tokens"] - 1) for name in own}
    assert changes[0]["new"] < changes[1]["new"] < 0 < changes[0]["old"]
    assert changes[1]["old"] < changes[0]["old"]
    assert f"{changes[0]['old']:.1%} more" in (tmp_path / "1/report.html").read_text()


@pytest.mark.parametrize(
    ("name", "engine"),
    [
        (None, "native"),
        (None, "tokenizers"),
        pytest.param("FacebookAI/roberta-base", "native", marks=pytest.mark.slow),
        pytest.param("HuggingFaceTB/SmolLM2-135M-Instruct", "native", marks=pytest.mark.slow),
    ],
)
def test_pipeline_from_learns_the_merges_that_transformers_does(tmp_path, base, documents, name, engine):
    name = name or base
    texts = [*documents, *["a <think> <|begin|> <s> <|im_start|>"] * 20]
    assert train(tmp_path, texts, pipeline_from=name, vocab_size=900, engine=engine).vocab_size == 900
    theirs = PreTrainedTokenizerFast(tokenizer_object=load(name)).train_new_from_iterator(texts, 900, min_frequency=2)
    expected = json.loads(theirs.backend_tokenizer.to_str())
    config = read_json(tmp_path / "tokenizer.json")
    not_special = sum(not token["special"] for token in config["added_tokens"])
    merges = expected["model"]["merges"]
    assert config["model"]["merges"] == merges[: len(merges) - not_special]
    assert all(config[part] == expected[part] for part in ("normalizer", "pre_tokenizer", "decoder"))
    assert_keeps_its_setup(name, tmp_path)


def test_a_pipeline_that_the_kernels_lack_is_cut_by_the_library(tmp_path, trained, documents):
    tokenizer = load(trained)
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(tmp_path / "lower.json"))
    lowered = [text.lower() for text in documents if text.isascii()]
    texts = [text for text in documents if text.isascii()]
    for argument in ("prune_tokenizer", "pipeline_from"):
        train(tmp_path / argument, texts, vocab_size=500, **{argument: tmp_path / "lower.json"})
        train(tmp_path / "native", lowered, vocab_size=500, overwrite_output_dir=True, **{argument: trained})
        assert load(tmp_path / argument).get_vocab() == load(tmp_path / "native").get_vocab()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prune_tokenizer": ...}, "needs --vocab_size"),
        ({"prune_tokenizer": ..., "vocab_size": 803}, "removes none of the 803"),
        ({"prune_tokenizer": ..., "vocab_size": 290}, "at least 291"),
        ({"prune_tokenizer": ..., "vocab_size": 500, "sweep_vocab_sizes": [10]}, "at least 291"),
        ({"prune_tokenizer": ..., "vocab_size": 500, "max_token_length": 4}, "learns no tokens"),
        ({"prune_tokenizer": ..., "vocab_size": 500, "engine": "tokenizers"}, "has no --prune_tokenizer"),
        ({"prune_tokenizer": ..., "extend_tokenizer": ..., "vocab_size": 500}, "only one of"),
        ({"prune_tokenizer": ..., "replace_tokens": 5}, "needs --extend_tokenizer"),
        ({"extend_tokenizer": ..., "replace_tokens": 513}, "at most 512"),
        ({"extend_tokenizer": ..., "replace_tokens": 0}, "at least 1"),
        ({"extend_tokenizer": ..., "replace_tokens": 5, "vocab_size": 900}, "keeps the tokenizer's size"),
        ({"extend_tokenizer": ..., "replace_tokens": 5, "export_tiktoken": True}, "order of their merges"),
        ({"pipeline_from": ..., "vocab_size": 290}, "at least 291"),
        ({"pipeline_from": ..., "digits_from_right": True}, "cannot be used with --pipeline_from"),
        ({"pipeline_from": ..., "eos_token": "Ġthe"}, "is no added token"),
        ({"digits_from_right": True, "individual_digits": True}, "not both"),
        ({"digits_from_right": True, "add_prefix_space": True}, "Leave it out"),
        ({"digits_from_right": True, "export_tiktoken": True}, "tiktoken cannot express"),
    ],
)
def test_refusals_come_before_any_text_is_read(tmp_path, base, options, message):
    options = {name: base if value is ... else value for name, value in options.items()}
    with pytest.raises(TokenmillError, match=message):
        train(tmp_path / "out", train_file=tmp_path / "missing.txt", **options)
    assert not (tmp_path / "out").exists()


def test_another_use_of_the_same_base_is_another_result(tmp_path, base, corpus):
    assert not train(tmp_path, train_file=corpus, prune_tokenizer=base, vocab_size=500).up_to_date
    assert train(tmp_path, train_file=corpus, prune_tokenizer=base, vocab_size=500).up_to_date
    with pytest.raises(TokenmillError, match="other inputs or arguments"):
        train(tmp_path, train_file=corpus, pipeline_from=base, vocab_size=500)
    train(tmp_path, train_file=corpus, pipeline_from=base, vocab_size=500, overwrite_output_dir=True)
    assert "old_ids.json" not in snapshot(tmp_path)


@pytest.mark.parametrize("options", [{}, {"pre_tokenizer": "o200k"}, {"superword_fraction": 0.2}])
def test_transformers_cuts_digits_from_the_right(tmp_path, documents, options):
    texts = [*documents, *["x 1234567 is 12345, or 1234"] * 200]
    train(tmp_path, texts, vocab_size=600, digits_from_right=True, engine="native", **options)
    auto = AutoTokenizer.from_pretrained(tmp_path)
    assert auto.tokenize("1234567") == ["1", "234", "567"]
    assert auto(texts)["input_ids"] == reference_ids(tmp_path / "tokenizer.json", texts)
    assert not failed_checks(tmp_path)


def test_the_carry_command_carries_a_models_embeddings_over(tmp_path, base, corpus, foreign, trained, full_python):
    """One process does it all, since importing torch takes longer than the rest."""
    train(tmp_path / "pruned", train_file=corpus, prune_tokenizer=base, vocab_size=600)
    train(tmp_path / "replaced", train_file=foreign[0], extend_tokenizer=base, replace_tokens=50)
    train(tmp_path / "extended", train_file=foreign[0], extend_tokenizer=base, vocab_size=850)
    train(tmp_path / "stranger", train_file=foreign[0], vocab_size=500)
    train(tmp_path / "unrelated", train_file=corpus, prune_tokenizer=tmp_path / "stranger", vocab_size=400)
    shutil.copytree(base, tmp_path / "model")
    script = """
import torch, transformers as t
from tokenmill.cli.commands import run_command
shape = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
old_tokenizer = t.AutoTokenizer.from_pretrained("model")
for name in ("pruned", "replaced", "extended", "unrelated"):
    config = t.LlamaConfig(vocab_size=832, bos_token_id=800, tie_word_embeddings=name == "replaced", **shape)
    old = t.LlamaForCausalLM(config)
    old.save_pretrained("model")
    out = f"{name}-model"
    if run_command("carry", ["model", name, out, "--text", "if the"], "carry"):
        continue
    new, tokenizer = t.AutoModelForCausalLM.from_pretrained(out), t.AutoTokenizer.from_pretrained(out)
    if name == "pruned":
        ids = torch.tensor([old_tokenizer("<|begin|>if the", add_special_tokens=False)["input_ids"]])
        bits = old(ids, labels=ids).loss.item() * (ids.shape[1] - 1) / 0.693147
        print("expected", f"{bits / 6:.3f} bits per byte before")
    assert new.config.vocab_size == len(tokenizer)
    assert new.config.bos_token_id == new.generation_config.bos_token_id == tokenizer.bos_token_id
    for token, token_id in tokenizer.get_vocab().items():
        old_ids = [each.id for each in old_tokenizer.backend_tokenizer.model.tokenize(token)]
        old_ids = [old_tokenizer.added_tokens_encoder[token]] if token in tokenizer.added_tokens_encoder else old_ids
        for table in ("model.embed_tokens.weight", "lm_head.weight"):
            assert torch.allclose(new.state_dict()[table][token_id], old.state_dict()[table][old_ids].mean(0))
t.Qwen2ForCausalLM(t.Qwen2Config(vocab_size=832, num_key_value_heads=1, **shape)).save_pretrained("model")
assert run_command("carry", ["model", "extended", "qwen-model"], "carry") == 2
assert run_command("carry", ["model", "extended", "extended-model"], "carry") == 2
"""
    finished = run([full_python, "-c", script], cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    for refusal in ("was not made from", "AutoTokenizer gives other ids", "extended-model exists"):
        assert refusal in finished.stderr
    assert sorted(path.name for path in tmp_path.glob("*-model")) == [
        "extended-model",
        "pruned-model",
        "replaced-model",
    ]
    assert finished.stdout.count(finished.stdout.partition("expected ")[2].partition("\n")[0]) >= 2
