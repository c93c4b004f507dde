import bisect
import collections
import itertools

import numpy as np
import pyarrow.parquet as pq
import pytest
from chat_samples import TEMPLATES, assistant, masked_documents, user, write_chats
from helpers import FORMATS, encode, encoded, failed_checks, ids_of, make_documents, write_jsonl
from limits import set_limits

from tokenmill import TokenDataset, TokenmillError


@pytest.fixture
def options(trained, corpus):
    return {"tokenizer_name": trained, "train_file": corpus, "val_fraction": 0.1}


@pytest.mark.parametrize("name", FORMATS)
def test_rows_hold_whole_documents(tmp_path, options, name):
    whole = encoded(tmp_path / "whole", output_format=name, **options).train
    packed = encoded(tmp_path, output_format=name, pack_length=2048, shard_tokens=30_000, **options).train
    assert {packed.origin(n).line: ids for n, ids in enumerate(ids_of(packed))} == {
        whole.origin(n).line: ids for n, ids in enumerate(ids_of(whole))
    }
    data = TokenDataset(tmp_path)
    assert len(data) == packed.num_rows <= len(packed) / 2048 * 1.01 + 1
    starts = {packed.first_token(number) for number in range(packed.num_documents)}
    for number in range(len(data)):
        row = packed.row(number)
        size = row.stop - row.start
        assert data[number]["input_ids"][:size].tolist() == packed[row].tolist()
        found = np.flatnonzero(data[number]["position_ids"][:size] == 0) + row.start
        assert found.tolist() == [start for start in range(row.start, row.stop) if start in starts]
        assert found[0] == row.start and set(data[number]["labels"][size:]) <= {-100}
    assert not failed_checks(tmp_path, max_eval_documents=5, **options)
    with pytest.raises(TokenmillError, match="do not fit a seq_len of 1,024"):
        TokenDataset(tmp_path, seq_len=1024)


def test_parquet_as_pyarrow_reads_it(tmp_path, chat_options, monkeypatch):
    set_limits(monkeypatch, row_group_tokens=3000)
    for pack_length in (None, 1024):
        folder = tmp_path / str(pack_length)
        split = encoded(folder, output_format="parquet", pack_length=pack_length, **chat_options).train
        table = pq.read_table(folder / "tokens/train.parquet").to_pydict()
        assert list(table) == (["input_ids", "labels", "seq_lengths"] if pack_length else UNPACKED_COLUMNS)
        assert list(itertools.chain(*table["input_ids"])) == split[:].tolist()
        assert list(itertools.chain(*table["labels"])) == np.where(split.loss_mask[:], split[:], -100).tolist()
        lengths = itertools.chain(*table["seq_lengths"]) if pack_length else map(len, table["input_ids"])
        assert list(lengths) == list(map(len, split.documents()))


UNPACKED_COLUMNS = ["input_ids", "attention_mask", "labels"]


@pytest.mark.parametrize("action", [None, "truncate", "drop"])
def test_overlong_text(tmp_path, options, action):
    length = 100
    whole = encoded(tmp_path / "whole", **options)
    tokens = encoded(tmp_path, pack_length=length, on_overlong=action, **options)
    pieces = {
        None: lambda ids: [ids[start : start + length] for start in range(0, len(ids), length)],
        "truncate": lambda ids: [ids[:length]],
        "drop": lambda ids: [ids] * (len(ids) <= length),
    }[action]
    for before, after in ((whole.train, tokens.train), (whole.val, tokens.val)):
        assert sorted(ids_of(after)) == sorted(piece for ids in ids_of(before) for piece in pieces(ids))
    overlong = tokens.meta["sources"]["default"]["overlong"]
    count = sum(len(ids) > length for ids in ids_of(whole.train) + ids_of(whole.val))
    assert overlong[{None: "split", "truncate": "truncated", "drop": "dropped"}[action]] == count > 0
    assert overlong["lost_tokens"] == len(whole.train) + len(whole.val) - len(tokens.train) - len(tokens.val)
    assert not failed_checks(tmp_path, max_eval_documents=5, **options)


def test_pieces_that_both_splits_share_are_no_leak(tmp_path, trained):
    path = write_jsonl(tmp_path / "a.jsonl", make_documents(60))
    options = {"tokenizer_name": trained, "train_file": path, "val_fraction": 0.5}
    tokens = encoded(tmp_path, pack_length=2, **options)
    assert set(map(tuple, ids_of(tokens.train))) & set(map(tuple, ids_of(tokens.val)))
    assert not failed_checks(tmp_path, max_eval_documents=5, **options)
    assert not failed_checks(tmp_path, tokenizer_name=trained)


def test_overlong_conversations(tmp_path, chat_options):
    long = "word " * 200
    path = write_chats(
        tmp_path / "a.jsonl", [[user(q), assistant(a)] for q, a in (("a", "b"), ("a", long), (long, "b"))]
    )
    options = chat_options | {"train_file": path, "val_fraction": 0}
    shaping = {"pack_length": 64, "chat_template": TEMPLATES["gemma"], "overwrite_output_dir": True}
    for action, counts in (("drop", (0, 0, 2)), ("truncate", (0, 1, 1)), ("split", (2, 0, 0))):
        tokens = encoded(tmp_path, on_overlong=action, **options, **shaping)
        overlong = tokens.meta["sources"]["default"]["overlong"]
        assert (overlong["split"], overlong["truncated"], overlong["dropped"]) == counts
        assert all(any(mask) for _, mask in masked_documents(tokens.train)) == (action != "split")
        assert not failed_checks(tmp_path, max_eval_documents=5, **options)
    with pytest.raises(TokenmillError, match="all 3 are longer than --pack_length 4"):
        encode(tmp_path, on_overlong="drop", **options, **shaping | {"pack_length": 4})


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("window_tokens", [1 << 22, 9000])
def test_no_row_holds_a_document_twice(tmp_path, trained, corpus, monkeypatch, shuffle, window_tokens):
    set_limits(monkeypatch, window_tokens=window_tokens, min_window_rows=2)
    options = {"tokenizer_name": trained, "train_file": corpus, "val_fraction": 0, "max_documents": 200}
    split = encoded(tmp_path, epochs=3, pack_length=2048, shuffle=shuffle, **options).train
    rows = collections.defaultdict(list)
    row_ends = [split.row(number).stop for number in range(split.num_rows)]
    for number in range(split.num_documents):
        rows[bisect.bisect_right(row_ends, split.first_token(number))].append(split.origin(number).line)
    assert collections.Counter(line for row in rows.values() for line in row) == dict.fromkeys(range(1, 201), 3)
    assert all(len(set(row)) == len(row) for row in rows.values())
