"""With no reading argument, a corpus gives the documents that its owner would expect."""

import argparse
import gzip
import http.server
import inspect
import io
import json
import random
import re
import tarfile
import textwrap
import threading
import zipfile

import datasets
import pytest
from helpers import command_line, decoded, encoded, read, run_ok, validate, write_jsonl
from hypothesis import given, settings
from hypothesis import strategies as st
from limits import set_limits

from tokenmill import TokenmillError, load_tokens

WORDS = ["river", "stone", "mill", "grain", "wheel", "north", "bread", "water", "field", "slow", "turns", "under"]


def sentences(count, words=12, seed=0):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=rng.randint(words // 2, 2 * words))).capitalize() + "." for _ in range(count)]


def paragraphs(count):
    return [" ".join(sentences(5, seed=seed)) for seed in range(count)]


@pytest.fixture
def splits_of(tmp_path, trained):
    def splits(train_file, **options):
        tokens = encoded(
            tmp_path / "out", train_file=train_file, tokenizer_name=trained, overwrite_output_dir=True, **options
        )
        return (
            decoded(tokens.train, trained),
            decoded(tokens.val, trained),
            tokens.meta["sources"]["default"]["skipped"],
        )

    return splits


TREE = {
    "LICENSE": "Free.\nTo use.\n",
    "Makefile": "all:\n\ttrue\n",
    "README.md": "# Mill\n\nGrinds.\n",
    "package.json": '{\n  "name": "mill"\n}\n',
    "requirements.txt": "numpy\nscipy\n",
    "src/grind.py": "def grind():\n    return 1\n",
    "src/index.html": "<!doctype html>\n<html></html>\n",
    "test/cases.csv": "a,b\n1,2\n",
    "test/test_grind.py": "def test():\n    assert 1\n",
    "train/loop.rs": "fn main() {\n}\n",
}


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_source_tree_gives_a_document_for_each_file(tmp_path, file, splits_of, is_packed):
    for name, text in TREE.items():
        file(text, f"tree/{name}")
    file(b"\x89PNG\0\0", "tree/logo.png")
    with tarfile.open(tmp_path / "tree.tgz", "w:gz") as archive:
        archive.add(tmp_path / "tree", "tree")
    assert splits_of(tmp_path / ("tree.tgz" if is_packed else "tree"), val_fraction=0)[:2] == (list(TREE.values()), [])


def test_a_script_beside_records_does_not_make_them_one_document(tmp_path, file):
    file("print(1)\nprint(2)\n", "data/fetch.py")
    write_jsonl(tmp_path / "data/a.jsonl", ["one", "two"])
    assert read(tmp_path / "data") == ["one", "two", "print(1)\nprint(2)\n"]
    file('{"content": "one"}\n' * 9, "data/a.jsonl")
    with pytest.raises(TokenmillError, match="--text_column content"):
        read(tmp_path / "data")


RUNNING = {
    "play": "".join(f"MILLER:\n{line}\n{line}\n\n" for line in sentences(50, 6)),
    "paragraphs": "\n\n".join(paragraphs(40)) + "\n",
    "wrapped": "\r\n\r\n".join("\r\n".join(textwrap.wrap(each * 4, 70)) for each in paragraphs(20)),
    "no blank line": "\n".join(textwrap.wrap(" ".join(paragraphs(20)), 72)),
    "verse": "".join(f"{line[:-1]},\n{line}\n" for line in sentences(30, 5)),
}


@pytest.mark.parametrize("name", RUNNING)
def test_running_text_keeps_every_byte(file, name, caplog):
    assert read(file(RUNNING[name])) == [RUNNING[name]]
    assert "is read as running text" in caplog.text


@pytest.mark.parametrize("lines", [sentences(200), paragraphs(40), [f"document {i} of many" for i in range(300)]])
@pytest.mark.parametrize("blank_every", [12, 1000])
def test_a_document_on_each_line_is_read_so_despite_stray_blank_lines(file, lines, blank_every):
    text = "".join(line + "\n" * (1 + (number % blank_every == 3)) for number, line in enumerate(lines))
    assert read(file(text)) == lines


def test_a_long_book_is_cut_between_paragraphs_however_it_is_stored(file, splits_of):
    book = "\n\n".join(paragraphs(2500)) + "\n"
    documents = read(file(book))
    assert "".join(documents) == book
    assert all(document.endswith(".\n\n") and 30_000 < len(document) < 100_000 for document in documents[:-1])
    assert read(file(gzip.compress(book.encode("utf-16")), "b.txt.gz")) == documents


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from(["a", "é b", " ", "\n", "\r\n", "\n\n"]), max_size=80), st.integers(8, 40), st.booleans()
)
def test_running_text_is_cut_alike_wherever_chunks_fall(tmp_path_factory, pieces, chunk_bytes, has_mark):
    text = "a\n\n" * 40 + "".join(pieces) + "z"
    folder = tmp_path_factory.mktemp("running")
    (folder / "a.txt").write_bytes(text.encode("utf-8-sig" if has_mark else "utf-8"))
    with pytest.MonkeyPatch.context() as patch:
        set_limits(patch, running_bytes=16)
        whole = read(folder)
        set_limits(patch, min_chunk_bytes=chunk_bytes, batch_bytes=chunk_bytes // 3)
        assert read(folder) == whole
    assert re.sub(r"\s", "", "".join(whole)) == re.sub(r"\s", "", text)
    assert len(whole) > 5


@pytest.mark.parametrize("token", ["<|endoftext|>", "</s>", "<|end_of_text|>"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_lines_of_the_eos_token_separate_documents(file, small_chunks, token, newline):
    stories = [
        newline.join([first, "", second]) for first, second in zip(sentences(30), sentences(30, seed=1), strict=True)
    ]
    for text in (
        f"{newline}{token}{newline}".join(stories),
        newline.join(f"{token}{newline}{each}" for each in stories) + f"{newline}{token}",
    ):
        assert read(file(text)) == stories


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({"a.txt": "".join(line + "\n" * (1 + (i % 7 == 0)) for i, line in enumerate(sentences(140)))}, "blank lines"),
        ({"a.txt": "".join(f"{line}<|endoftext|>\n" for line in sentences(5))}, "lines end with"),
        ({"a.txt": "\n".join(sentences(200)), "b.txt": RUNNING["paragraphs"]}, "does not look like"),
        ({f"{number}.txt": "\n".join(sentences(3, seed=number)) for number in range(60)}, "60 small files"),
    ],
)
def test_text_that_is_not_clear_stops_the_run_with_the_choices(tmp_path, file, files, why):
    for name, text in files.items():
        file(text, f"data/{name}")
    with pytest.raises(TokenmillError, match=f"{why}.*--sample_by line.*--sample_by document.*--document_separator"):
        read(tmp_path / "data")
    assert len(read(tmp_path / "data", sample_by="document")) == len(files)


def test_a_separator_takes_escapes_as_a_shell_passes_them(file):
    assert read(file("one\n---\ntwo\n---\nthree"), document_separator="\\n---\\n") == ["one", "two", "three"]


TRAIN, VAL, TEST = (sentences(count, seed=count) for count in (30, 5, 7))


@pytest.mark.parametrize(
    "names",
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("data/train-00000-of-00001.jsonl", "data/dev-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/a.jsonl", "val/a.jsonl", "eval/a.jsonl"),
        ("ptb.train.txt", "ptb.valid.txt", "ptb.test.txt"),
    ],
)
def test_a_folder_s_splits_are_kept_apart(tmp_path, file, splits_of, names):
    for name, texts in zip(names, (TRAIN, VAL, TEST), strict=True):
        file("\n".join(text if name.endswith(".txt") else json.dumps({"text": text}) for text in texts), f"set/{name}")
    file("---\nlicense: mit\n---\n# A dataset\n", "set/README.md")
    train, val, skipped = splits_of(tmp_path / "set", val_fraction=0.005)
    assert (train, val, skipped["test_files"], skipped["description_files"]) == (TRAIN, VAL, 1, 1)
    assert sorted(read(tmp_path / "set", dataset_split="all"))[1:] == sorted(TRAIN + VAL + TEST)


def test_splits_in_a_saved_dataset_a_glob_and_a_shell_s_list(tmp_path, splits_of, trained):
    parts = {"train": TRAIN, "validation": VAL, "test": TEST}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": texts}) for name, texts in parts.items()})
    saved.save_to_disk(tmp_path / "saved")
    paths = [write_jsonl(tmp_path / f"set/{name}.jsonl", texts) for name, texts in parts.items()]
    for train_file in (tmp_path / "saved", f"{tmp_path}/set/*.jsonl", sorted(paths), sorted(tmp_path.glob("saved/*"))):
        assert splits_of(train_file)[:2] == (TRAIN, VAL)
        assert validate(tmp_path / "out", train_file=train_file, tokenizer_name=trained).passed
    assert read(paths) == TRAIN + VAL + TEST  # named one by one
    assert read(paths[2]) == TEST
    held = write_jsonl(tmp_path / "held.jsonl", ["held"])
    assert splits_of(tmp_path / "set", validation_file=held)[:2] == (TRAIN, ["held"])
    next((tmp_path / "saved/train").glob("*.arrow")).rename(tmp_path / "saved/train/other.arrow")
    with pytest.raises(TokenmillError, match="lacks 1 shard"):
        read(tmp_path / "saved")


def test_books_that_are_named_like_splits_are_all_data(tmp_path, file):
    for name in ("dog training.txt", "test drive.txt", "walden.txt"):
        file(name, f"books/{name}")
    assert len(read(tmp_path / "books")) == 3


def test_a_csv_file_with_no_header_is_told_so(file):
    with pytest.raises(TokenmillError, match=r"line 1: the first row seems to be data.*Add a header"):
        read(file("1,The mill turns slowly all day\n2,So does the wheel\n", "a.csv"))


def test_urls_that_differ_only_in_their_query_are_two_files(tmp_path, trained, own_cache):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
                archive.writestr(zipfile.ZipInfo("a.txt"), f"document {self.path[-1]}")
            self.send_response(200)
            self.send_header("Content-Length", str(len(stream.getvalue())))
            self.end_headers()
            self.wfile.write(stream.getvalue())

        def log_message(self, *details):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [f"http://127.0.0.1:{server.server_port}/download?id={number}" for number in (1, 2)]
        train = encoded(tmp_path / "out", train_file=urls, tokenizer_name=trained, val_fraction=0).train
        server.shutdown()
    assert decoded(train, trained) == ["document 1", "document 2"]
    assert [train.origin(number).file for number in (0, 1)] == ["download/a.txt", "download (2)/a.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tree", "book", "lines", "dataset"])
def test_the_readme_s_three_commands(tmp_path, file, kind):
    files = {
        "tree": {"argparse.py": inspect.getsource(argparse), "test/textwrap.py": inspect.getsource(textwrap)},
        "book": {"book.txt": "\n\n".join(paragraphs(600))},
        "lines": {"lines.txt": "\n".join(sentences(2000))},
        "dataset": {
            f"{name}.jsonl": "\n".join(json.dumps({"text": text}) for text in texts)
            for name, texts in (("train", TRAIN), ("test", TEST), ("dev", VAL))
        },
    }[kind]
    for name, text in files.items():
        file(text, f"data/{name}")
    options = {"train_file": tmp_path / "data", "val_fraction": 0.005, "output_dir": tmp_path / "out"}
    for script, more in (("train", {"vocab_size": 32768}), ("encode", {}), ("validate", {})):
        run_ok(command_line(script, **options, **more))
    tokens = load_tokens(tmp_path / "out")
    found = decoded(tokens.train, tmp_path / "out") + decoded(tokens.val, tmp_path / "out")
    if kind == "book":
        assert "".join(found) == files["book.txt"]
    else:
        expected = {"tree": files.values(), "lines": sentences(2000), "dataset": TRAIN + VAL}[kind]
        assert sorted(found) == sorted(expected)
