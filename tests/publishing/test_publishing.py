"""The Hub upload, with the real client against a stand-in, and the export for real tiktoken."""

import os
import shutil

import pytest
import tiktoken
from helpers import (
    EDGE_CASES,
    PIPELINES,
    command_line,
    edit_json,
    encode,
    pipeline_id,
    random_texts,
    read_json,
    reference_ids,
    run,
    train,
)
from hub_stand_in import Hub
from huggingface_hub import RepoCard
from tiktoken.load import load_tiktoken_bpe

from tokenmill import TokenmillError

TOKENIZER_FILES = {"tokenizer.json", "tokenizer_config.json", "vocab.json", "merges.txt"}


@pytest.fixture
def hub():
    with Hub() as server:
        yield server


@pytest.fixture
def push(tmp_path, hub, corpus):
    def start(*words, token="write", **options):
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "HF_HUB_DISABLE_TELEMETRY": "1"}
        options = {"output_dir": tmp_path / "mill", "vocab_size": 400, "push_to_hub": True} | options
        options |= {} if "sources" in options else {"train_file": corpus}
        return run(command_line("train", *words, **options), env=environment | ({"HF_TOKEN": token} if token else {}))

    return start


@pytest.mark.slow
def test_only_the_tokenizer_and_a_card_go_up(tmp_path, hub, push, corpus, documents):
    sources = f'[{{"name": "<script>|x", "train_file": "{corpus}"}}]'
    options = {"sources": sources, "sweep_vocab_sizes": 300, "special_tokens": "```<script>"}
    assert push(push_to_hub=False, **options).returncode == 0
    encode(tmp_path / "mill", train_file=corpus)
    finished = push(**options)
    assert f"Uploaded to {hub.url}/me/mill" in finished.stdout, finished.stderr
    files = hub.models["me/mill"]
    assert (files.keys(), hub.private) == (TOKENIZER_FILES | {"README.md"}, {"me/mill"})
    assert all(files[name] == (tmp_path / "mill" / name).read_bytes() for name in TOKENIZER_FILES)
    for private in (str(tmp_path.parent), corpus.name, documents[0]):
        assert private.encode() not in b"".join(files.values())
    card = RepoCard(files["README.md"].decode())
    prose = "".join(card.text.split("```")[::2])
    assert ("tokenizer" in card.data.tags, "<script" in prose, card.text.count("```")) == (True, False, 4)
    for fact in ('from_pretrained("me/mill")', f"| local data | {len(documents)} |", '"vocab_size": 400'):
        assert fact in card.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": None}, "needs credentials"),
        ({"token": "expired"}, "(HTTP 401). Run `hf auth login`"),
        ({"token": "read"}, "read-only token"),
        ({"hub_model_id": "stranger/mill"}, "Start --hub_model_id with me or team"),
        ({"hub_model_id": "a/b/c"}, "no valid repository name"),
        ({"hub_model_id": "team/public", "hub_private_repo": True}, "exists and is public"),
    ],
)
def test_faults_are_found_before_training(tmp_path, hub, push, options, message):
    hub.models["team/public"] = {}
    finished = push(**options)
    assert (finished.returncode, message in finished.stderr, "reading" in finished.stderr) == (2, True, False)
    assert (hub.models, (tmp_path / "mill").exists()) == ({"team/public": {}}, False)


@pytest.mark.slow
def test_a_failed_upload_can_be_repeated_and_a_model_s_own_card_stays(hub, push):
    hub.models["team/model"], hub.refuses_commits = {"README.md": b"A model"}, True
    failed = push(hub_model_id="team/model")
    assert (failed.returncode, "The tokenizer is safe" in failed.stderr) == (2, True)
    hub.refuses_commits = False
    assert "Nothing to do" in push(hub_model_id="team/model").stdout
    assert hub.models["team/model"].keys() == TOKENIZER_FILES | {"README.md", "TOKENIZER.md"}
    assert hub.models["team/model"]["README.md"] == b"A model"


@pytest.mark.slow
def test_another_tokenizer_is_replaced_only_when_asked_and_then_wholly(hub, push):
    old = {"tokenizer.json": b"{}", "added_tokens.json": b"{}", "additional_chat_templates/a.jinja": b"", "model": b"1"}
    hub.models["team/model"] = dict(old)
    refused = push(hub_model_id="team/model")
    assert (refused.returncode, "--overwrite_output_dir" in refused.stderr, hub.models["team/model"]) == (2, True, old)
    assert push(hub_model_id="team/model", overwrite_output_dir=True).returncode == 0
    assert hub.models["team/model"].keys() == TOKENIZER_FILES | {"README.md", "model"}
    assert push(hub_model_id="team/model").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "code"), [("qwen2", 2), ("llama", 0)])
def test_a_model_config_that_would_change_the_ids_is_refused(hub, push, model_type, code):
    hub.models["team/model"] = {"config.json": b'{"model_type": "%s"}' % model_type.encode()}
    finished = push(hub_model_id="team/model", overwrite_output_dir=True)
    assert (finished.returncode, "tokenizer.json" in hub.models["team/model"]) == (code, not code), finished.stderr
    assert ("Beside the config.json" in finished.stderr) == bool(code)


@pytest.mark.slow
def test_a_repository_is_public_when_asked(hub, push):
    assert push(hub_private_repo=False).returncode == 0
    assert (list(hub.models), hub.private) == (["me/mill"], set())


EXPRESSIBLE = PIPELINES[:6] + [{"superword_fraction": 0.2, **options} for options in PIPELINES[:4]]
EXPRESSIBLE += [{"superword_fraction": 0.2, "multiline_superwords": True}]
EXPRESSIBLE += [{"split_pattern": r" ?[a-z]++|[0-9]{1,2}|[^a-z]"}]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [*EXPRESSIBLE, {"extend_tokenizer": "openai-community/gpt2", "vocab_size": 50_400}], ids=pipeline_id
)
def test_tiktoken_gives_the_same_ids(tmp_path, corpus, documents, options, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    train(tmp_path, train_file=corpus, export_tiktoken=True, **{"vocab_size": 2000} | options)
    settings, ranks = (
        read_json(tmp_path / "tokenizer.tiktoken.json"),
        load_tiktoken_bpe(str(tmp_path / "tokenizer.tiktoken")),
    )
    encoding = tiktoken.Encoding(
        "a", pat_str=settings["pat_str"], mergeable_ranks=ranks, special_tokens=settings["special_tokens"]
    )
    texts = [*documents, *EDGE_CASES, *random_texts(0), "a   12\n\n 3 \n4  b<|endoftext|>"]
    ids = [encoding.encode(text, allowed_special="all") for text in texts]
    assert ids == reference_ids(tmp_path / "tokenizer.json", texts, parse_special_tokens=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"normalizer": "nfc"}, "normalizer"),
        ({"add_prefix_space": True}, "prefix space"),
        ({"split_pattern": r"\w+"}, "leave text unmatched"),
        ({"split_pattern": r"\d{1,3}+|\D"}, "reads the pattern differently"),
        ({"split_pattern": r"\d+|\D", "individual_digits": True}, "a single pattern"),
        ({"extend_tokenizer": "FacebookAI/roberta-base", "vocab_size": 51_000}, "order of its merges"),
        ({"extend_tokenizer": "HuggingFaceTB/SmolLM2-135M-Instruct", "vocab_size": 51_000}, "bytes have no token"),
    ],
)
def test_what_tiktoken_cannot_express_is_refused_before_any_reading(tmp_path, options, reason):
    with pytest.raises(TokenmillError, match=f"tiktoken cannot express.*{reason}"):
        train(tmp_path / "out", train_file="unread", export_tiktoken=True, **options)


def test_other_ids_from_tiktoken_stop_the_export(tmp_path, trained, corpus):
    base = shutil.copytree(trained, tmp_path / "base")
    edit_json(base / "tokenizer.json", lambda config: config["model"]["vocab"].update(qz=800))  # tiktoken would make it
    with pytest.raises(TokenmillError, match="gives other ids"):
        train(tmp_path / "out", train_file=corpus, extend_tokenizer=base, vocab_size=810, export_tiktoken=True)
    assert not (tmp_path / "out/tokenizer.tiktoken").exists()
