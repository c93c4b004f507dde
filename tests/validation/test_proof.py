"""Token files that are wrong in one document, with every checksum and figure made to fit."""

import contextlib
import hashlib
import json
import os
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from faults import change_ids
from helpers import (
    edit_json,
    encode,
    encoded,
    ids_of,
    make_documents,
    read_json,
    run_command,
    snapshot,
    train,
    validate,
    write_jsonl,
)
from limits import set_limits
from tokenizers import Tokenizer

import tokenmill

EOS = 5


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch, small_chunks):
    """Many ranges and buckets, as in a large corpus."""
    set_limits(monkeypatch, bucket_records=100, held_records=300, range_documents=70, random_texts=20)


@pytest.fixture
def options(trained, corpus):
    return {"tokenizer_name": trained, "train_file": corpus, "val_fraction": 0.1}


def failures(folder, **options):
    checks = validate(folder, max_eval_documents=3, **options).checks
    return {check.name: check.detail for check in checks if not check.passed}


def forge(folder, change):
    """Write the token files again from `change(train, val)`, as a faulty encoder would have."""
    tokens, folder = tokenmill.load_tokens(folder), folder / "tokens"
    meta, splits = tokens.meta, {"train": ids_of(tokens.train), "val": ids_of(tokens.val)}
    change(**splits)
    (source,) = meta["sources"].values()
    for name, rows in splits.items():
        (file,) = meta["splits"][name]["files"]
        arrays = np.concatenate(rows).astype("<u2"), np.cumsum(list(map(len, rows))).astype("<u8")
        for entry, array in zip((file, *file["companions"]), arrays, strict=True):
            (folder / entry["path"]).unlink()
            array.tofile(folder / entry["path"])
            entry["sha256"] = hashlib.sha256(array).hexdigest()
        for figures in (file, meta["splits"][name]):
            figures.update(num_tokens=len(arrays[0]), num_documents=len(rows))
        source[name].update(tokens=len(arrays[0]), documents=len(rows))
    source.update({key: source["train"][key] + source["val"][key] for key in ("tokens", "documents")})
    (folder / "meta.json").write_text(json.dumps(meta))


def text_of(trained, ids):
    return Tokenizer.from_file(str(trained / "tokenizer.json")).decode(ids)


def in_bytes(trained, ids):
    """The same text as other ids: one for each byte."""
    tokenizer = Tokenizer.from_file(str(trained / "tokenizer.json"))
    return [tokenizer.token_to_id(symbol) for token in ids[:-1] for symbol in tokenizer.id_to_token(token)] + [EOS]


CHANGES = {
    "missing": (lambda train, val, tokenizer: train.pop(333), "1 document(s) of the corpus are missing from train"),
    "doubled": (lambda train, val, tokenizer: train.append(train[333]), "is there 2 time(s) and should be 1"),
    "altered": (lambda train, val, tokenizer: train[333].insert(-1, 99), "have other ids there"),
    "misplaced": (lambda train, val, tokenizer: val.append(train.pop(333)), "which is in val"),
    "cut otherwise": (
        lambda train, val, tokenizer: train.__setitem__(333, in_bytes(tokenizer, train[333])),
        "have other ids there",
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGES)
def test_one_wrong_document_fails_and_is_named(tmp_path, options, trained, documents, name):
    change, message = CHANGES[name]
    text = text_of(trained, encoded(tmp_path, **options).train.document(333).tolist())
    forge(tmp_path, lambda train, val: change(train, val, trained))
    ((check, detail),) = failures(tmp_path, **options).items()
    is_named = repr(text[:40])[1:-1][:30] in detail or f"corpus.jsonl, line {documents.index(text) + 1};" in detail
    assert (check, message in detail, is_named) == ("documents_in_corpus", True, True)


def test_files_from_a_part_of_the_corpus_fail(tmp_path, trained, documents):
    files = [write_jsonl(tmp_path / f"data/{i}.jsonl", documents[200 * i : 200 * i + 200]) for i in range(3)]
    encode(tmp_path, tokenizer_name=trained, train_file=files[0], val_fraction=0)
    detail = failures(tmp_path, tokenizer_name=trained, train_file=files)["documents_in_corpus"]
    assert "400 document(s) of the corpus are missing from train" in detail
    assert "at 1.jsonl, line 1;" in detail


def test_repeated_documents_must_be_there_as_often_as_in_the_corpus(tmp_path, options, documents):
    options["train_file"] = write_jsonl(tmp_path / "a.jsonl", documents[:50] * 3)
    encode(tmp_path, **options)
    assert not failures(tmp_path, **options)
    forge(tmp_path, lambda train, val: train.__setitem__(0, train[1]))
    assert "is there 4 time(s) and should be 3" in failures(tmp_path, **options)["documents_in_corpus"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "shaping",
    [
        {"max_train_tokens": 20_000},
        {"val_tokens": 900},
        {"max_train_tokens": 20_000, "val_tokens": 900, "val_fraction": None, "shuffle": True},
        {"max_train_tokens": 10**7, "allow_short_corpus": True},
        {"max_documents": 99, "split_seed": 7, "prepend_bos": True, "parse_special_tokens": True},
    ],
)
def test_what_the_arguments_promised_is_proved_from_meta_json(tmp_path, trained, corpus, shaping):
    options = {"tokenizer_name": trained, "train_file": corpus}
    encode(tmp_path, **options, **{"val_fraction": 0.1} | shaping)
    assert not failures(tmp_path, **options)
    forge(tmp_path, lambda train, val: train.pop())
    assert "documents_in_corpus" in failures(tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("weights", [(None, None), (1, 3)])
def test_a_mixture_with_named_held_out_data(tmp_path, trained, weights):
    files = [str(write_jsonl(tmp_path / f"{seed}.jsonl", make_documents(150, seed))) for seed in range(4)]
    sources = [{"name": name, "train_file": files[i], "weight": weights[i]} for i, name in enumerate("ab")]
    without = json.loads(json.dumps(sources))
    sources[1]["validation_file"] = files[2]
    encode(tmp_path, tokenizer_name=trained, sources=sources, max_train_tokens=9000, val_tokens=800, val_fraction=0.1)
    assert not failures(tmp_path, tokenizer_name=trained, sources=sources)
    result = validate(tmp_path, tokenizer_name=trained, sources=without)
    assert (result.passed, "the val split's documents" in result.not_checked[0]) == (True, True)
    sources[1]["validation_file"] = files[3]
    assert (
        "the document of b at 3.jsonl"
        in failures(tmp_path, tokenizer_name=trained, sources=sources)["documents_in_corpus"]
    )


def as_the_first_release_wrote(meta):
    del meta["budget"]
    for source in meta["sources"].values():
        for key in ("max_documents", "held_out_by", "train_quota", "val_quota"):
            del source[key]


@pytest.mark.slow
def test_files_that_record_no_budget_are_proved_as_far_as_they_go(tmp_path, options):
    encode(tmp_path, max_train_tokens=20_000, **options)
    edit_json(tmp_path / "tokens/meta.json", as_the_first_release_wrote)
    result = validate(tmp_path, **options)
    assert (result.passed, "recorded no budget" in result.not_checked[0]) == (True, True)
    more = [options["train_file"], write_jsonl(tmp_path / "more.jsonl", ["more"])]
    assert "2 files, and 1 were encoded" in failures(tmp_path, **options | {"train_file": more})["documents_in_corpus"]
    forge(tmp_path, lambda train, val: train.pop(3))
    assert "documents_in_corpus" in failures(tmp_path, **options)


def test_texts_that_a_normalizer_makes_equal_are_in_both_splits(tmp_path, documents):
    options = {"train_file": write_jsonl(tmp_path / "a.jsonl", ["caf\u00e9 by the mill", *documents[:50]])}
    options["validation_file"] = write_jsonl(tmp_path / "b.jsonl", ["cafe\u0301 by the mill"])
    train(tmp_path / "out", normalizer="nfc", vocab_size=300, **options)
    encode(tmp_path / "out", **options)
    ((check, detail),) = failures(tmp_path / "out", **options).items()
    assert (check, detail.endswith("train document 0, 'café by the mill'")) == ("splits_disjoint", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("token", "expected"), [(None, {"reference_same_ids"}), (99, {"reference_same_ids", "documents_decode"})]
)
def test_a_fault_in_the_native_engine_cannot_vouch_for_itself(tmp_path, options, trained, monkeypatch, token, expected):
    reference = Tokenizer.from_file(str(trained / "tokenizer.json"))
    spelled = {i: [reference.token_to_id(symbol) for symbol in text] for text, i in reference.get_vocab().items()}

    def wrong(text, ids):
        """Only for the corpus's documents: ids that spell the text in bytes, or one id too many."""
        if " #0-" not in text:
            return ids
        return [*ids, token] if token else [byte for each in ids for byte in spelled[each]]

    change_ids(monkeypatch, wrong, unnoticed=True)
    encode(tmp_path, **options)
    assert failures(tmp_path, **options).keys() == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda meta: meta["sources"]["default"].update(bytes=1), "has 1 bytes, and its two splits"),
        (lambda meta: meta["sources"].update(again=meta["sources"]["default"]), "and the sources"),
        (lambda meta: meta["sources"]["default"]["skipped"].update(bad_records=-1), "negative count"),
        (lambda meta: meta.update(sources={}), "lacks its sources"),
        (lambda meta: meta.update(bos_id=800), "bos_id 800 is outside"),
        (lambda meta: meta.update(eos_id=2), "neither eos_id nor bos_id"),
        (lambda meta: meta.update(val_fraction=0), "holds none out"),
        (lambda meta: meta.update(val_fraction=7), "val_fraction of 7"),
        (lambda meta: meta["budget"].update(train_tokens=5), "quotas do not go with the budget"),
        (lambda meta: meta["splits"]["val"]["files"][0].update(companions=[]), "no checksum for val.bin.index"),
        (lambda meta: meta["tokenizer_files"].pop(0), "not the checksum of the copy"),
        (lambda meta: meta["splits"].update(val=meta["splits"]["train"]), "lists train.bin 2 times"),
    ],
)
def test_figures_that_contradict_each_other_fail(tmp_path, options, change, message):
    encode(tmp_path, max_documents=60, **options)
    edit_json(tmp_path / "tokens/meta.json", change)
    assert message in failures(tmp_path, **options)["token_file_meta"]


@pytest.mark.slow
def test_what_was_not_checked_stands_beside_the_verdict(tmp_path, options, trained):
    def not_checked(**options):
        result = validate(tmp_path, **options)
        assert read_json(tmp_path / "report.json")["not_checked"] == result.not_checked
        assert (tmp_path / "report.html").read_text().count("Not checked: ") == len(result.not_checked)
        return " ".join(result.not_checked)

    assert "token files, since none were found" in not_checked(**options)
    encode(tmp_path, **options)
    assert "the token files hold the corpus, since no corpus was given" in not_checked(tokenizer_name=trained)
    assert not not_checked(**options)


def test_data_from_python_is_proved_too_even_if_it_never_ends(tmp_path, trained):
    def endless(changed=None):
        return (f"document {'other' if number == changed else number}" for number in range(10**12))

    def passes(dataset):
        arguments = tokenmill.ValidateArguments(output_dir=tmp_path, tokenizer_name=trained, max_eval_documents=3)
        return tokenmill.validate(arguments, dataset=dataset).passed

    encode(tmp_path, dataset=endless(), tokenizer_name=trained, max_train_tokens=3000)
    assert (passes(endless()), passes(endless(changed=77))) == (True, False)


def test_no_report_outlives_a_run_that_fails(tmp_path, options):
    folder = shutil.copytree(options.pop("tokenizer_name"), tmp_path / "out")
    assert validate(folder, **options).passed
    with pytest.raises(tokenmill.TokenmillError, match="matches no file"):
        validate(folder, train_file=tmp_path / "gone.jsonl")
    assert not list(folder.glob("report.*")) + list(folder.glob(".*"))


def test_a_missing_document_is_named_by_file_and_line(tmp_path, options, documents):
    path = write_jsonl(tmp_path / "data/b.jsonl", ["", *documents])
    options |= {"train_file": [write_jsonl(tmp_path / "data/a.jsonl", ["first"]), path], "val_fraction": 0.1}
    line = encoded(tmp_path / "out", **options).train.origin(-1).line
    forge(tmp_path / "out", lambda train, val: train.pop())
    assert line > len(documents) - 20
    assert f"at b.jsonl, line {line};" in failures(tmp_path / "out", **options)["documents_in_corpus"]


def test_a_text_that_comes_more_often_than_a_bucket_holds_is_counted(tmp_path, options, documents):
    options["train_file"] = write_jsonl(tmp_path / "a.jsonl", [*documents[:40], *["again"] * 700])
    encode(tmp_path, **options)
    forge(tmp_path, lambda train, val: train.append(train[-1]))
    assert (
        "'again', which is there 701 time(s) and should be 700" in failures(tmp_path, **options)["documents_in_corpus"]
    )


@pytest.mark.slow
def test_either_folder_may_be_given_for_the_token_files(tmp_path, options):
    encode(tmp_path, **options)
    forge(tmp_path, lambda train, val: train.pop())
    assert "documents_in_corpus" in failures(tmp_path / "tokens", **options)
    assert "documents_in_corpus" in failures(tmp_path / "report", tokens_dir=tmp_path, **options)


@pytest.mark.slow
@pytest.mark.parametrize("code", [0, 1])
def test_the_exit_code_is_true_though_nobody_reads_the_output(tmp_path, options, code):
    encode(tmp_path, **options)
    if code:
        forge(tmp_path, lambda train, val: train.pop())
    flags = [f"--{name}={value}" for name, value in options.items()]
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as closed_pipe, contextlib.redirect_stdout(closed_pipe):
        assert run_command("validate", [*flags, f"--output_dir={tmp_path}", "--max_eval_documents=3"], "test") == code


def test_a_document_in_both_splits_fails(tmp_path, options):
    encode(tmp_path / "out", **options)
    forge(tmp_path / "out", lambda train, val: train.append(val[0]))
    assert "splits_disjoint" in failures(tmp_path / "out", tokenizer_name=options["tokenizer_name"])


def checksum_again(folder, name):
    meta = folder / "meta.json"
    old = read_json(meta)["origins"]["sha256"]
    meta.write_text(meta.read_text().replace(old, snapshot(folder)[name]))


@pytest.mark.parametrize("more", [{}, {"shuffle": True}, {"shuffle": True, "epochs": 2, "pack_length": 400}], ids=str)
def test_documents_in_another_order_fail(tmp_path, options, more):
    encode(tmp_path / "out", **options, **more)
    assert failures(tmp_path / "out", **options) == {}
    if "pack_length" in more:
        edit_json(tmp_path / "out/tokens/meta.json", lambda meta: meta.update(shuffle_seed=1))
    else:
        forge(tmp_path / "out", lambda train, val: train.insert(5, train.pop(9)))
    found = failures(tmp_path / "out", **options)
    assert list(found) == ["document_order"] and "stands where the document of default at" in found["document_order"]


@pytest.mark.parametrize("column", ["split", "document", "source", "file", "line", "id", None])
def test_a_changed_origin_fails(tmp_path, trained, documents, column):
    path = tmp_path / "a.jsonl"
    path.write_text("".join(json.dumps({"text": text, "key": number}) + "\n" for number, text in enumerate(documents)))
    options = {"train_file": path, "tokenizer_name": trained, "id_column": "key"}
    origins = encode(tmp_path / "out", val_fraction=0.1, shuffle=True, **options).tokens_dir / "origins.parquet"
    rows = pq.read_table(origins).to_pylist()
    if column:
        rows[77][column] += type(rows[77][column])(1)
    pq.write_table(pa.Table.from_pylist(rows), origins)
    checksum_again(origins.parent, origins.name)
    expected = {"origins": "origins.parquet has a wrong origin for train document 77"} if column else {}
    assert failures(tmp_path / "out", **options) == expected


def test_the_same_documents_in_other_files_are_proved_but_for_their_origins(tmp_path, options, documents):
    encode(tmp_path / "out", **options)
    result = validate(
        tmp_path / "out", **options | {"train_file": write_jsonl(tmp_path / "other.jsonl", ["", *documents])}
    )
    assert result.passed and "the origins, since" in result.not_checked[0]


def test_a_changed_pad_id_fails(tmp_path, options):
    encode(tmp_path / "out", pack_length=400, **options)
    edit_json(tmp_path / "out/tokens/meta.json", lambda meta: meta["packing"].update(pad_id=300))
    assert "pad_id of 300" in failures(tmp_path / "out", **options)["token_file_tokenizer"]
