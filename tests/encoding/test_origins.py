"""From any token back to its source."""

import json
import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, decoded, encode, encoded, make_documents, run_command, write_jsonl
from limits import set_limits

from tokenmill import TokenmillError, load_tokens


@pytest.fixture
def mixture(tmp_path, monkeypatch, small_chunks):
    """Sources, and each text's (source, file, line, id)."""
    set_limits(monkeypatch, row_group_documents=16)
    expected = {}
    for seed, name in enumerate(("a.jsonl", "b.jsonl")):
        lines = []
        for number, text in enumerate(make_documents(60, seed)):
            lines += [""] * (number % 7 == 0) + [json.dumps({"text": text, "url": f"é{seed}/{number}"})]
            expected[text] = ("web", name, len(lines), f"é{seed}/{number}")
        (tmp_path / "web").mkdir(exist_ok=True)
        (tmp_path / "web" / name).write_text("\n".join(lines))
    notes = [f"note {number}" for number in range(90)]
    (tmp_path / "notes.txt").write_text("\n".join(notes))
    expected |= {text: ("notes", "notes.txt", line, None) for line, text in enumerate(notes, 1)}
    web = {"name": "web", "train_file": str(tmp_path / "web"), "id_column": "url"}
    return [web, {"name": "notes", "train_file": str(tmp_path / "notes.txt")}], expected


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"shuffle": True, "shard_tokens": 2000, "output_format": "megatron"},
        {"max_train_tokens": 9000, "deduplicate": True},
    ],
)
def test_every_token_leads_to_its_document_s_origin(tmp_path, trained, mixture, options):
    sources, expected = mixture
    tokens = encoded(tmp_path / "out", tokenizer_name=trained, sources=sources, val_fraction=0.2, **options)
    rows = iter(pq.read_table(tmp_path / "out/tokens/origins.parquet").to_pylist())
    for name, split in (("train", tokens.train), ("val", tokens.val)):
        start = 0
        for number, text in enumerate(decoded(split, trained)):
            end = start + len(split.document(number))
            (origin,) = {split.locate(start), split.locate(end - 1)}
            assert (origin.source, origin.file.rpartition("/")[2], origin.line, origin.id) == expected[text]
            assert (origin.document, origin.file.startswith("/")) == (number, False)
            assert next(rows) == {"split": name, **vars(origin)}
            start = end
    assert next(rows, None) is None
    assert not any(str(tmp_path).encode() in path.read_bytes() for path in (tmp_path / "out/tokens").iterdir())


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ([7, None, -3], [7, None, -3]),
        ([7, "007", 2**70], ["7", "007", str(2**70)]),
        ([7, 2**63 - 1, -(2**63)], [7, 2**63 - 1, -(2**63)]),
        ([7, 8, 2**63], ["7", "8", str(2**63)]),
    ],
)
def test_ids_are_integers_if_all_of_them_are(tmp_path, trained, ids, expected):
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": "x", "id": each}) + "\n" for each in ids))
    split = encoded(tmp_path, tokenizer_name=trained, train_file=tmp_path / "a.jsonl", id_column="id").train
    assert [split.origin(number).id for number in range(3)] == expected


def test_origins_that_were_replaced_are_never_taken_for_the_open_ones(tmp_path, trained, corpus):
    options = {"tokenizer_name": trained, "train_file": corpus, "max_documents": 20, "overwrite_output_dir": True}
    split = encoded(tmp_path, **options).train
    split.document(0)
    encode(tmp_path, shuffle=True, **options)
    with pytest.raises(TokenmillError, match="has changed since"):
        split.locate(0)


def test_older_output_answers_with_what_it_has(tmp_path, capsys):
    folder = shutil.copytree(ROOT / "tests/fixtures/version_1/bin", tmp_path / "old")
    origin = load_tokens(folder).train.locate(-1)
    assert vars(origin) == {"document": 3, "source": "default", "file": None, "line": None, "id": None}
    assert run_command("show", [str(folder), "--document", "3"], "test") == 0
    assert "source default" in capsys.readouterr().out


def test_show_prints_documents_as_text_with_their_origins(tmp_path, trained, capsys):
    corpus = write_jsonl(tmp_path / "a.jsonl", ["one", "two\t\x1b[2J [/red]\nlines"])
    split = encoded(tmp_path, tokenizer_name=trained, train_file=corpus).train

    def show(*flags, code=0):
        assert run_command("show", [str(tmp_path), *map(str, flags)], "test") == code
        return "".join(capsys.readouterr())

    assert f"train: {len(split)} tokens in 2 documents" in show()
    for flags in (["--token", len(split) - 2], ["--document", 1], ["--sample", 9]):
        assert "a.jsonl, line 2\n" in show(*flags)
        assert "two\t\\x1b[2J [/red]\nlines" in show(*flags)
    assert "has 2 documents" in show("--document", 2, code=2)
    assert "must be a whole number" in show("--sample", "inf", code=2)
    assert "--token 1000000000 does not" in show("--token", "1e9", code=2)
    assert "not allowed with" in show("--document", 1, "--token", 1, code=2)
    assert "has 0 tokens" in show("--split", "val", "--token", 0, code=2)


def test_files_of_one_name_in_two_sources_leave_no_stray_memory_in_the_origins(tmp_path, trained, documents):
    for name, texts in (("a", documents[:50]), ("b", documents[50:99])):
        write_jsonl(tmp_path / name / "part.jsonl", texts)
    sources = [{"name": name, "train_file": str(tmp_path / name)} for name in "ab"]
    encode(tmp_path, sources=sources, tokenizer_name=trained, val_fraction=0)
    stored = tmp_path / "tokens/origins.parquet"
    column = pq.read_metadata(stored).row_group(0).column(3)
    page = stored.read_bytes()[column.dictionary_page_offset : column.data_page_offset]
    assert page.endswith(pa.compress(b"\x0a\0\0\0part.jsonl", "snappy", asbytes=True))
    assert pq.read_table(stored)["file"].to_pylist() == ["part.jsonl"] * 99
