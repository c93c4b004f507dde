"""Each check of masks and rows fails when it should, even where meta.json has been made to agree."""

import gzip
import hashlib

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from chat_samples import TEMPLATES, assistant, user, write_chats
from helpers import edit_json, encode, encoded, read_json, validate


@pytest.fixture
def failures(tmp_path, chat_options):
    def run(**options):
        tokens = tmp_path / "tokens"

        def reseal(meta):
            shards = meta["splits"]["train"]["files"]
            for file in (*shards, *(each for shard in shards for each in shard["companions"])):
                file["sha256"] = hashlib.sha256((tokens / file["path"]).read_bytes()).hexdigest()

        edit_json(tokens / "meta.json", reseal)
        result = validate(tmp_path, max_eval_documents=5, **chat_options | options)
        return {check.name: check.detail for check in result.checks if not check.passed}

    return run


def edit(path, dtype, change):
    values = np.fromfile(path, dtype)
    change(values)
    values.tofile(path)


@pytest.mark.parametrize(
    ("where", "value", "expected"),
    [
        (0, 1, {"masks_of_corpus": "1 document(s) have a wrong mask, such as train document 0"}),
        (0, 2, {"loss_mask": "a mask that is not 0 or 1", "masks_of_corpus": ""}),
        (slice(None), 0, {"loss_mask": "document 0 of train.bin has no token to learn", "masks_of_corpus": ""}),
    ],
)
def test_a_wrong_mask(tmp_path, chat_options, failures, where, value, expected):
    encode(tmp_path, **chat_options)
    edit(tmp_path / "tokens/train.bin.mask", np.uint8, lambda mask: mask.__setitem__(where, value))
    found = failures()
    assert found.keys() == expected.keys() and all(expected[name] in found[name] for name in found)


def test_masks_that_have_changed_places(tmp_path, chat_options, failures):
    path = write_chats(tmp_path / "a.jsonl", [[user("a"), assistant("b c")], [user("b c"), assistant("a")]])
    options = {"train_file": path, "val_fraction": 0}
    first, second = map(
        len, encoded(tmp_path, chat_template=TEMPLATES["gemma"], **chat_options | options).train.documents()
    )
    assert first == second
    edit(tmp_path / "tokens/train.bin.mask", np.uint8, lambda mask: np.copyto(mask, np.roll(mask, first)))
    assert list(failures(**options)) == ["masks_of_corpus"]


def test_a_mask_for_another_loss_or_template(tmp_path, chat_options, failures):
    encode(tmp_path, **chat_options)
    edit_json(tmp_path / "tokens/meta.json", lambda meta: meta.update(loss_on="last_assistant"))
    assert list(failures()) == ["masks_of_corpus"]
    (tmp_path / "tokens/chat_template.jinja").write_text("{{ messages }}")
    assert list(failures()) == ["token_file_checksums"]
    assert "copy of the chat template is damaged" in read_json(tmp_path / "report.json")["not_checked"][0]


def test_a_missing_conversation_is_named_past_those_that_were_refused(tmp_path, chat_options, chats, failures):
    refused = [assistant("First"), user("Second")]
    options = {"train_file": tmp_path / "a.jsonl", "on_bad_record": "skip", "val_fraction": 0}
    write_chats(tmp_path / "a.jsonl", [refused, *chats[:3]])
    encode(tmp_path, chat_template=TEMPLATES["gemma"], **chat_options | options)
    assert not failures(**options)
    write_chats(tmp_path / "a.jsonl", [refused, *chats[:4]])
    assert "a.jsonl, line 5" in failures(**options)["documents_in_corpus"]


def shifted(ends):
    ends[0] -= 1


def joined(ends):
    ends[0] = ends[1]


def reversed_rows(ends):
    ends[1] = 0


def short(ends):
    ends[-1] = ends[-2]


@pytest.mark.parametrize(
    ("change", "detail"),
    [
        (shifted, "row "),
        (joined, "row 0 of train.bin has more than 1,024 tokens"),
        (reversed_rows, "row 1 of train.bin ends before it starts"),
        (short, "the rows of train.bin end at"),
    ],
)
def test_wrong_rows(tmp_path, chat_options, failures, change, detail):
    encode(tmp_path, pack_length=1024, **chat_options)
    edit(tmp_path / "tokens/train.bin.rows", np.int64, change)
    if change is shifted:
        edit_json(tmp_path / "tokens/meta.json", lambda meta: meta["packing"].update(length=1025))
        detail = "row 0 of train.bin ends inside a document"
    found = failures()
    assert found.keys() - {"document_order"} == {"packed_rows"} and detail in found["packed_rows"]


def test_a_wrong_count_of_overlong_documents(tmp_path, chat_options, failures):
    encode(tmp_path, pack_length=200, on_overlong="drop", **chat_options)
    edit_json(tmp_path / "tokens/meta.json", lambda meta: meta["sources"]["default"]["overlong"].update(dropped=0))
    assert "miscounts the overlong documents" in failures()["documents_in_corpus"]


def test_olmo_s_own_index_must_agree_with_ours(tmp_path, chat_options, failures):
    encode(tmp_path, output_format="olmo", **chat_options)
    path = tmp_path / "tokens/train/token_ids_part_0000.csv.gz"
    path.write_bytes(gzip.compress(b"1" + gzip.decompress(path.read_bytes())[1:]))
    assert "csv.gz disagrees" in failures()["document_index"]


@pytest.mark.parametrize(
    ("column", "value", "check", "detail"),
    [
        ("labels", 7, "document_index", "a label is neither its token's id nor -100"),
        ("labels", None, "masks_of_corpus", "wrong mask"),
        ("seq_lengths", 1, "document_index", "seq_lengths do not add up"),
    ],
)
def test_wrong_parquet(tmp_path, chat_options, failures, column, value, check, detail):
    encode(tmp_path, output_format="parquet", pack_length=1024, **chat_options)
    path = tmp_path / "tokens/train.parquet"
    footer = pq.read_metadata(path).metadata
    table = pq.read_table(path)
    rows = table.to_pydict()
    rows[column][0][0] = value or rows["input_ids"][0][0]
    with pq.ParquetWriter(path, table.schema) as writer:
        writer.write_table(pa.table(rows, table.schema))
        writer.add_key_value_metadata({key: each for key, each in footer.items() if key.startswith(b"tokenmill")})
    assert detail in failures()[check]


def test_the_report_shows_what_is_learned_and_wasted(tmp_path, chat_options):
    path = write_chats(
        tmp_path / "a.jsonl", [[user("<b>Hi</b>"), assistant("Hello")], [user("a " * 99), assistant("b")]]
    )
    options = chat_options | {"train_file": path, "val_fraction": 0}
    split = encoded(tmp_path, chat_template=TEMPLATES["gemma"], pack_length=80, on_overlong="drop", **options).train
    figures = validate(tmp_path, **options).figures["token_files"]
    (sample,) = figures["loss_mask"]["samples"]
    assert "".join(piece["text"] for piece in sample["pieces"] if piece["learned"]) == "Hello<end_of_turn>"
    assert figures["loss_mask"]["learned_share"] == split.loss_mask[:].mean()
    packing = figures["packing"]
    assert (packing["rows"], packing["waste"], packing["overlong"]["dropped"]) == (1, 1 - len(split) / 80, 1)
    (used,) = (each for each in packing["document_lengths"] if each["documents"])
    assert used["from"] <= len(split) <= used["to"] == used["from"] + 9
    page = (tmp_path / "report.html").read_text("utf-8")
    assert 'class="learned">&lt;end_of_turn&gt;' in page and f"{packing['waste']:.2%}" in page and "<b>Hi" not in page
