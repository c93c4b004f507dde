"""Appending leaves the old documents where they are, and gives each split what a fresh run would."""

import shutil
import signal

import pytest
from chat_samples import write_chats
from helpers import (
    edit_json,
    encode,
    encoded,
    failed_checks,
    ids_of,
    make_documents,
    run,
    snapshot,
    train,
    validate,
    watched,
    write_jsonl,
)

import tokenmill
from tokenmill import TokenmillError

DOCUMENTS = make_documents(600)
PARTS = {"m/m.jsonl": DOCUMENTS[:300], "a/a.jsonl": DOCUMENTS[280:500], "m/z.jsonl": DOCUMENTS[490:] + DOCUMENTS[:5]}


@pytest.fixture
def options(tmp_path, trained):
    """The corpus has its first part. The second sorts before it, and moves the folder that all files share."""
    add_part(tmp_path, 0)
    return {"train_file": str(tmp_path / "data"), "tokenizer_name": trained, "val_fraction": 0.1}


def add_part(tmp_path, number):
    name, documents = list(PARTS.items())[number]
    return write_jsonl(tmp_path / "data" / name, documents)


def contents(tokens):
    return [
        [(ids, split.origin(number)) for number, ids in enumerate(ids_of(split))]
        for split in (tokens.train, tokens.val)
    ]


def proven(folder, options):
    result = validate(folder, max_eval_documents=1, overwrite_output_dir=True, **options)
    assert [check for check in result.checks if not check.passed] == []
    return {check.name for check in result.checks}


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"shard_tokens": 5000, "deduplicate": True},
        {"shard_tokens": 5000, "shuffle": True, "epochs": 2, "output_format": "npy"},
        {"shard_tokens": 5000, "pack_length": 256, "output_format": "parquet"},
        {"output_format": "megatron", "deduplicate": True, "shuffle": True},
        *({"shard_tokens": 5000, "output_format": name} for name in ("llmc", "parquet", "datatrove", "olmo")),
    ],
    ids=lambda more: "-".join(more),
)
def test_appended_documents_follow_the_old_ones_and_match_a_fresh_run(tmp_path, options, more):
    folder = tmp_path / "out"
    before = contents(encoded(folder, append=True, **options, **more))
    for number in (1, 2):
        add_part(tmp_path, number)
        with pytest.raises(TokenmillError, match="Pass --append"):
            encode(folder, **options, **more)
        after = contents(encoded(folder, append=True, **options, **more))
        assert [split[: len(old)] for split, old in zip(after, before, strict=True)] == before
        before = after
    appended, fresh = tokenmill.load_tokens(folder), encoded(tmp_path / "fresh", **options, **more)
    for split in ("train", "val"):
        assert sorted(ids_of(getattr(appended, split))) == sorted(ids_of(getattr(fresh, split)))
    assert appended.meta["sources"] == fresh.meta["sources"]
    assert encode(folder, append=True, **options, **more).up_to_date
    assert encode(folder, **options, **more).up_to_date
    assert {"document_order", "origins"} <= proven(folder, options)
    assert not [name for name in snapshot(folder) if ".tokenmill" in name]


def test_full_shards_are_not_touched(tmp_path, options):
    encode(tmp_path / "out", shard_tokens=5000, **options)
    shards = sorted((tmp_path / "out/tokens").glob("train*.bin"))[:-1]
    stamps = [(path.stat().st_ino, path.stat().st_mtime_ns) for path in shards]
    add_part(tmp_path, 2)
    encode(tmp_path / "out", append=True, shard_tokens=5000, **options)
    assert len(shards) > 2
    assert stamps == [(path.stat().st_ino, path.stat().st_mtime_ns) for path in shards]


def test_one_file_grows_into_a_list_and_named_held_out_data_stays_out(tmp_path, options):
    options |= {"val_fraction": None, "validation_file": write_jsonl(tmp_path / "held.jsonl", DOCUMENTS[400:410])}
    encode(tmp_path / "out", **options | {"train_file": tmp_path / "data/m/m.jsonl"})
    options["train_file"] = [tmp_path / "data/m/m.jsonl", add_part(tmp_path, 1)]
    tokens = encoded(tmp_path / "out", append=True, **options)
    assert (len(ids_of(tokens.train)), len(ids_of(tokens.val))) == (510, 10)
    assert "origins" in proven(tmp_path / "out", options)


def test_conversations_are_appended_to_one_of_two_sources(tmp_path, chat_model, chats):
    write_chats(tmp_path / "chats/1.jsonl", chats[:20])
    sources = [
        {"name": "text", "train_file": str(add_part(tmp_path, 0))},
        {"name": "chats", "train_file": str(tmp_path / "chats"), "messages_column": "messages"},
    ]
    options = {"sources": sources, "tokenizer_name": chat_model}
    encode(tmp_path / "out", **options)
    write_chats(tmp_path / "chats/2.jsonl", chats[20:40])
    assert encode(tmp_path / "out", append=True, **options).sources["chats"]["documents"] == 40
    assert {"masks_of_corpus", "origins"} <= proven(tmp_path / "out", options)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda folder: write_jsonl(folder / "data/m/m.jsonl", DOCUMENTS[:9]) and {}, "m.jsonl has changed"),
        (lambda folder: (folder / "data/m/m.jsonl").unlink(), "m.jsonl is no longer"),
        (
            lambda folder: {"validation_file": write_jsonl(folder / "held.jsonl", ["x"]), "val_fraction": None},
            "held.jsonl is new",
        ),
        (lambda folder: (folder / "out/tokens/train.bin").write_bytes(b"12") and {}, "train.bin is missing or damaged"),
        (lambda folder: edit_json(folder / "out/tokens/meta.json", lambda meta: meta.pop("settings")), "not record"),
        (lambda folder: {"tokenizer_name": train(folder / "t", DOCUMENTS, vocab_size=300).output_dir}, "SHA-256"),
        (lambda folder: {"shard_tokens": 9000, "overwrite_output_dir": True}, "shard_tokens was unset"),
        (lambda folder: {"max_train_tokens": 9000}, "token budget"),
        (lambda folder: {"epochs": 1.5}, "part of an epoch"),
    ],
)
def test_what_cannot_be_exact_is_refused_and_named(tmp_path, options, change, named):
    encode(tmp_path / "out", **options)
    add_part(tmp_path, 2)
    more = change(tmp_path) or {}
    before = snapshot(tmp_path / "out")
    with pytest.raises(TokenmillError, match=named):
        encode(tmp_path / "out", append=True, **options | more)
    assert snapshot(tmp_path / "out") == before


def test_validation_misses_no_file_that_was_not_appended(tmp_path, options):
    encode(tmp_path / "out", **options)
    add_part(tmp_path, 1)
    encode(tmp_path / "out", append=True, **options)
    add_part(tmp_path, 2)
    assert failed_checks(tmp_path / "out", max_eval_documents=1, **options) == {"documents_in_corpus"}


@pytest.mark.slow
def test_a_kill_leaves_the_old_output_or_the_new(tmp_path, options):
    options |= {"shard_tokens": 20_000, "deduplicate": True, "append": True, "num_workers": 1}
    old = contents(encoded(tmp_path / "old", **options))
    add_part(tmp_path, 1)
    folder = tmp_path / "out"

    def start(kill_at):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        return run(watched("encode", folder, kill_at, show_progress=False, **options))

    changes = [line for line in start(0).stdout.splitlines() if line.startswith("CHANGE")]
    new, whole = contents(tokenmill.load_tokens(folder)), snapshot(folder)
    seen = []
    for kill_at in range(len(changes), 0, -(len(changes) // 12)):
        assert start(kill_at).returncode == -signal.SIGKILL
        seen.append([old, new].index(contents(tokenmill.load_tokens(folder))))
        encode(folder, **options)
        assert snapshot(folder) == whole
    assert set(seen) == {0, 1}


def test_a_bucket_gets_the_same_files_as_a_disk(tmp_path, options, bucket):
    options |= {"shard_tokens": 5000, "deduplicate": True, "append": True}
    for number in (0, 1):
        add_part(tmp_path, number)
        encode(tmp_path / "out", **options)
        encode(f"{bucket.url}/out", **options)
    assert bucket.snapshot("out") == snapshot(tmp_path / "out")


def test_new_files_may_not_change_how_an_old_one_is_read(tmp_path, trained):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/a.txt").write_text(
        "".join(f"This is sentence number {number}, on a line of its own.\n" for number in range(30))
    )
    options = {"train_file": tmp_path / "data", "tokenizer_name": trained, "append": True}
    encode(tmp_path / "out", **options)
    (tmp_path / "data/b.txt").write_text("Once upon a time\nthere was a mill.\n<|endoftext|>\n" * 3000)
    with pytest.raises(TokenmillError, match=r"a\.txt was read as text by line"):
        encode(tmp_path / "out", **options)


def test_a_small_file_s_time_and_a_layout_that_is_now_named_change_nothing(tmp_path, trained):
    (tmp_path / "data").mkdir()
    lines = "".join(f"This is sentence number {number}, on a line of its own.\n" for number in range(30))
    options = {"train_file": tmp_path / "data", "tokenizer_name": trained, "append": True, "val_fraction": 0}
    for name, more in (("a.txt", {}), ("b.txt", {"sample_by": "line"})):
        (tmp_path / "data/a.txt").write_text(lines)
        (tmp_path / "data" / name).write_text(lines)
        result = encode(tmp_path / "out", **options, **more)
    assert result.train_documents == 60
