"""Real processes that are killed, interrupted or starved, and runs that meet each other."""

import functools
import os
import random
import resource
import shutil
import signal
import subprocess
import time

import pytest
from faults import Stopped, before_each_batch, before_each_chunk, lose_documents_in_a_shard, stop_after_chunk
from helpers import command_line, counts_of, encode, make_documents, run, snapshot, train, watched, write_jsonl
from limits import set_limits

import tokenmill
from tokenmill import TokenmillError

STAGES = {
    "train": (train, "training.json", {"vocab_size": 400, "split_seed": 1}, {"vocab_size": 500}),
    "encode": (encode, "tokens/meta.json", {"output_format": "npy"}, {"shuffle": True, "shard_tokens": 400_000}),
    "stream": (encode, "tokens/meta.json", {"output_format": "npy"}, {"shard_tokens": 400_000}),
}


@pytest.fixture(scope="module")
def big_corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("big") / "a.jsonl", make_documents(6000))  # eight chunks or so


def visible(folder):
    return {name: digest for name, digest in snapshot(folder).items() if ".tokenmill" not in name}


@pytest.mark.slow
@pytest.mark.parametrize("stage", STAGES)
def test_a_run_killed_anywhere_resumes_to_the_same_bytes(tmp_path, trained, big_corpus, own_cache, stage, caplog):
    function, manifest, old_options, new_options = STAGES[stage]
    folder, common = tmp_path / "out", {"train_file": big_corpus, "tokenizer_name": trained, "val_fraction": 0.1}
    function(tmp_path / "old", **common, **old_options)
    options = common | new_options | {"overwrite_output_dir": True, "num_workers": 2}

    def start(kill_at):
        shutil.rmtree(folder, ignore_errors=True)
        shutil.rmtree(own_cache.parent, ignore_errors=True)  # with its word counts
        shutil.copytree(tmp_path / "old", folder)
        return run(watched(function.__name__, folder, kill_at, show_progress=False, **options))

    changes = [line for line in start(0).stdout.splitlines() if line.startswith("CHANGE")]
    old, new, whole = visible(tmp_path / "old"), visible(folder), snapshot(folder)
    swap = next(number for number, line in enumerate(changes, 1) if ".swap.json.partial" in line)
    rng, seen = random.Random(0), set()
    caplog.set_level("INFO")
    for kill_at in [*rng.sample(range(1, swap), 4), *rng.sample(range(swap, len(changes)), 4), len(changes)]:
        assert start(kill_at).returncode == -signal.SIGKILL
        if (folder / manifest).exists():
            assert visible(folder) in (old, new)
        seen.add("mid-swap" if not (folder / manifest).exists() else "old" if visible(folder) == old else "new")
        function(folder, **options)
        assert snapshot(folder) == whole
    assert seen == {"old", "mid-swap", "new"}
    assert "Resuming" in caplog.text


@pytest.mark.parametrize(("stage", "number"), [("train", signal.SIGINT), ("encode", signal.SIGTERM)])
def test_a_signal_stops_the_run_and_says_how_to_resume(tmp_path, trained, big_corpus, stage, number):
    command = command_line(
        stage, train_file=big_corpus, tokenizer_name=trained, output_dir=tmp_path, engine="tokenizers"
    )
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        while "reading 1 file" not in process.stderr.readline():
            assert process.poll() is None
        process.send_signal(number)
        said = process.stderr.read()
    assert process.returncode == 128 + number
    assert "Run the same command again to resume" in said
    assert "Traceback" not in said


@pytest.fixture
def stop_after(monkeypatch):
    """This makes a run fail after a chunk, and lists those that it reads. The small corpus has about eight."""
    set_limits(monkeypatch, min_chunk_bytes=30_000)
    return functools.partial(stop_after_chunk, monkeypatch)


def stopped_run(function, folder, stop_after, **options):
    """Leaves a run that stopped after five chunks. Returns what a whole one makes."""
    function(folder, **options)
    expected = snapshot(folder)
    shutil.rmtree(folder)
    shutil.rmtree(counts_of(folder), ignore_errors=True)
    stop_after(4)
    with pytest.raises(Stopped):
        function(folder, **options)
    return expected


@pytest.mark.parametrize(("function", "more"), [(train, {"vocab_size": 300}), (encode, {"shuffle": True})])
def test_finished_chunks_are_reused_and_damaged_ones_redone(
    tmp_path, trained, corpus, stop_after, function, more, caplog
):
    options, folder = {"train_file": corpus, "tokenizer_name": trained, **more}, tmp_path / "out"
    caplog.set_level("INFO", "tokenmill")
    expected = stopped_run(function, folder, stop_after, **options)
    (data,) = folder.rglob("1.data")
    data.write_bytes(data.read_bytes()[:-1] + b"\xfe")
    data.with_name("2.json").write_text(data.with_name("2.json").read_text().replace('"documents": ', '"documents": 1'))
    data.with_name("3.json").write_text("")
    started = stop_after(None)
    function(folder, **options)
    assert sorted(started)[:4] == [1, 2, 3, 5]
    assert caplog.text.count("is damaged") == 3
    assert snapshot(folder) == expected


@pytest.mark.slow
@pytest.mark.parametrize("output_format", ["bin", "megatron", "llmc", "datatrove", "parquet"])
@pytest.mark.parametrize("damaged", [None, "train_0*", "checkpoint.json", "shards.jsonl"])
def test_a_stream_resumes_after_its_last_whole_chunk(tmp_path, trained, corpus, stop_after, output_format, damaged):
    options = {"train_file": corpus, "tokenizer_name": trained, "output_format": output_format}
    options |= {"val_fraction": 0.1, "shard_tokens": 30_000}
    expected = stopped_run(encode, tmp_path, stop_after, **options)
    for path in (max(tmp_path.rglob("*train_0*")), *tmp_path.rglob("*.origins")):  # as after a kill between checkpoints
        path.write_bytes(path.read_bytes() + b"more")
    if damaged:
        path = min(tmp_path.rglob(f"*{damaged}"))
        path.write_bytes(path.read_bytes()[:-20])
    started = stop_after(None)
    encode(tmp_path, **options)
    assert (min(started), snapshot(tmp_path)) == (0 if damaged else 5, expected)


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("change", ["input", "tokenizer", "argument"])
def test_work_is_never_reused_after_a_change(tmp_path, trained, corpus, stop_after, change, shuffle):
    options = {"train_file": shutil.copy(corpus, tmp_path), "tokenizer_name": trained, "shuffle": shuffle}
    stop_after(2)
    with pytest.raises(Stopped):
        encode(tmp_path / "out", **options)
    if change == "input":  # with the same size and modification time
        status = os.stat(options["train_file"])
        with open(options["train_file"], "r+b") as file:
            file.write(corpus.read_bytes()[:2000].replace(b"a", b"b"))
        os.utime(options["train_file"], ns=(status.st_atime_ns, status.st_mtime_ns))
    elif change == "tokenizer":
        stop_after(None)
        options["tokenizer_name"] = train(tmp_path / "other", train_file=corpus, vocab_size=300).output_dir
    else:
        options["parse_special_tokens"] = True
    started = stop_after(None)
    encode(tmp_path / "out", **options)
    assert 0 in started


def test_an_input_that_changes_mid_run_is_an_error(tmp_path, trained, corpus, monkeypatch):
    path = shutil.copy(corpus, tmp_path)
    encode(tmp_path / "out", train_file=path, tokenizer_name=trained)
    before = visible(tmp_path / "out")
    before_each_batch(monkeypatch, lambda texts: os.utime(path, ns=(0, time.time_ns())))
    with pytest.raises(TokenmillError, match="changed during the run"):
        encode(tmp_path / "out", train_file=path, tokenizer_name=trained, shuffle=True, overwrite_output_dir=True)
    assert visible(tmp_path / "out") == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stage", "room"), [("train", 20_000), ("train", 200_000), ("encode", 100_000), ("encode", 900_000)]
)
def test_no_room_to_write_is_one_message_and_old_output_stays(tmp_path, trained, big_corpus, stage, room):
    function, _, old_options, _ = STAGES[stage]
    options = {"train_file": big_corpus, "tokenizer_name": trained}
    function(tmp_path, **options, **old_options)
    before = visible(tmp_path)
    command = command_line(stage, output_dir=tmp_path, overwrite_output_dir=True, **options)
    finished = run(command, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (room, room)))
    assert (finished.returncode, visible(tmp_path)) == (2, before)
    assert "Earlier output is untouched" in finished.stderr
    assert "Traceback" not in finished.stderr


@pytest.mark.parametrize("harm", [os.remove, lambda path: os.truncate(path, 2000)], ids=["removed", "cut short"])
@pytest.mark.parametrize("pattern", ["*.run", "*.data"])
def test_a_work_file_that_is_lost_during_the_run_publishes_nothing(
    tmp_path, trained, corpus, monkeypatch, harm, pattern
):
    set_limits(monkeypatch, shuffle_memory_bytes=60_000, min_chunk_bytes=30_000)
    move, harmed = shutil.move, []

    def meddle(source, target):
        move(source, target)
        if not harmed and target.endswith(".run"):
            harmed.append(max(tmp_path.rglob(pattern)))
            harm(harmed[0])

    options = {"train_file": corpus, "tokenizer_name": trained, "val_fraction": 0, "shuffle": True, "num_workers": 1}
    monkeypatch.setattr(shutil, "move", meddle)
    with pytest.raises(TokenmillError, match="run the same command") as raised:
        encode(tmp_path, **options)
    assert (harmed[0].name in str(raised.value), visible(tmp_path)) == (True, {})
    assert encode(tmp_path, **options).train_documents == 600


def test_shards_that_lack_a_document_are_not_published(tmp_path, trained, corpus, monkeypatch):
    lose_documents_in_a_shard(monkeypatch)
    with pytest.raises(TokenmillError, match=r"hold 59\d of the 600 documents"):
        encode(tmp_path, train_file=corpus, tokenizer_name=trained, val_fraction=0)
    assert not visible(tmp_path)


def test_a_checkpoint_does_not_grow_with_the_shards(tmp_path, trained, corpus, stop_after):
    stop_after(1)
    with pytest.raises(Stopped):
        encode(tmp_path, train_file=corpus, tokenizer_name=trained, shard_tokens=200)
    (checkpoint,) = tmp_path.rglob("checkpoint.json")
    assert len(list(tmp_path.rglob("train_*.bin"))) > 50
    assert checkpoint.stat().st_size < 4000


def test_parquet_is_staged_in_the_room_of_its_finished_files(tmp_path, trained, big_corpus, monkeypatch):
    set_limits(monkeypatch, row_group_tokens=20_000)
    move, sizes = shutil.move, []

    def size():
        return sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())

    monkeypatch.setattr(shutil, "move", lambda *paths: sizes.append(size()) or move(*paths))
    encode(tmp_path, train_file=big_corpus, tokenizer_name=trained, output_format="parquet", val_fraction=0)
    assert 1 < max(sizes) / size() < 1.3


def test_a_folder_that_cannot_be_written_is_an_error(tmp_path, corpus):
    (tmp_path / "file").touch()
    with pytest.raises(TokenmillError, match="Cannot write to"):
        train(tmp_path / "file" / "out", train_file=corpus)


def test_a_second_run_into_the_folder_is_refused(tmp_path, trained, corpus, monkeypatch):
    options, second = {"tokenizer_name": trained, "train_file": corpus}, []
    command = command_line("encode", output_dir=tmp_path, **options)
    before_each_chunk(monkeypatch, lambda number: second or second.append(run(command)))
    assert encode(tmp_path, num_workers=1, **options).train_documents > 590
    assert (second[0].returncode, "Another run is writing" in second[0].stderr) == (2, True)
    assert encode(tmp_path, **options).up_to_date


@pytest.mark.parametrize("files", [3, 300])
def test_a_refusal_names_the_argument_or_the_file_that_differs(tmp_path, trained, files):
    paths = [write_jsonl(tmp_path / f"web/{number}.jsonl", [str(number)]) for number in range(files)]
    options = {"train_file": tmp_path / "web", "tokenizer_name": trained}
    assert (encode(tmp_path / "out", **options).tokens_dir / "meta.json").stat().st_size < 6000

    def refusal(**more):
        with pytest.raises(TokenmillError) as raised:
            encode(tmp_path / "out", **options, **more)
        return str(raised.value)

    assert "(shard_tokens was unset and is now 9000). Pass --overwrite" in refusal(shard_tokens=9000)
    new = write_jsonl(tmp_path / "web/new.jsonl", ["new"])
    assert "(new.jsonl is new). Pass --append" in refusal()
    new.replace(paths[1])
    assert "(1.jsonl has changed). Pass --overwrite" in refusal()
    paths[1].unlink()
    assert "(1.jsonl is no longer an input). Pass --overwrite" in refusal()


def test_overwriting_removes_our_files_and_no_others(tmp_path, trained, corpus):
    options = {"train_file": corpus, "tokenizer_name": trained, "val_fraction": 0.1, "overwrite_output_dir": True}
    folder = encode(tmp_path, output_format="datatrove", shard_tokens=30_000, **options).tokens_dir
    for name in ("notes.txt", "train_00009.bin", "val/mine.ds", "../outside"):
        (folder / name).write_text("mine")
    meta = folder / "meta.json"
    meta.write_text(meta.read_text().replace('"path": "tokenizer_config.json"', '"path": "../outside"'))
    encode(tmp_path, **options)
    ours = {
        "meta.json",
        "origins.parquet",
        "tokenizer.json",
        "tokenizer_config.json",
        "train.bin",
        "train.bin.index",
        "val.bin",
    }
    theirs = {"notes.txt", "train_00009.bin", "val", "val/mine.ds"}
    assert {path.relative_to(folder).as_posix() for path in folder.rglob("*")} == ours | {"val.bin.index"} | theirs
    assert (tmp_path / "outside").exists()


def test_every_file_is_synced_before_meta_json_appears(tmp_path, trained, corpus, monkeypatch):
    synced, fsync = set(), os.fsync

    def record(descriptor):
        if not (tmp_path / "tokens/meta.json").exists():
            synced.add(os.fstat(descriptor).st_ino)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", record)
    folder = encode(tmp_path, train_file=corpus, tokenizer_name=trained, output_format="datatrove").tokens_dir
    assert {path.stat().st_ino for path in (folder, *folder.rglob("*"))} <= synced
    assert len(tokenmill.load_tokens(folder).train) > 0


def test_an_empty_input_that_is_filled_mid_run_is_an_error(tmp_path, trained, corpus, monkeypatch):
    (tmp_path / "late.jsonl").touch()
    before_each_batch(monkeypatch, lambda texts: (tmp_path / "late.jsonl").write_text('{"text": "late"}'))
    with pytest.raises(TokenmillError, match=r"late\.jsonl changed during the run"):
        encode(tmp_path / "out", train_file=[corpus, tmp_path / "late.jsonl"], tokenizer_name=trained)
