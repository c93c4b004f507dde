"""What a tokenizer does to text without a word reaches the log and meta.json."""

import pytest
from helpers import encoded, ids_of, write_jsonl
from tokenizers import Tokenizer, models, pre_tokenizers, trainers
from transformers import AutoTokenizer

CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def encode_one(folder, text, **options):
    return encoded(folder, train_file=write_jsonl(folder / "a.jsonl", [text]), val_fraction=0, **options)


def test_plain_text_never_gives_an_end_of_document(tmp_path):
    (ids,) = ids_of(encode_one(tmp_path, "was <s>ten</s> now five", tokenizer_name="google-t5/t5-small").train)
    assert ids.index(1) == len(ids) - 1


@pytest.mark.parametrize(("unknown", "lost", "unknowns"), [(None, 3, 0), ("<unk>", 0, 2)])
def test_characters_with_no_token_are_counted(tmp_path, caplog, unknown, lost, unknowns):
    letters = Tokenizer(models.BPE(unk_token=unknown))
    letters.pre_tokenizer = pre_tokenizers.Whitespace()
    letters.train_from_iterator(
        ["mill", "far"], trainers.BpeTrainer(special_tokens=["</s>", "<unk>"], show_progress=False)
    )
    letters.save(str(tmp_path / "letters.json"))
    source = encode_one(tmp_path, "mill café", tokenizer_name=tmp_path / "letters.json").meta["sources"]["default"]
    assert (source["bytes_without_token"], source["unknown_tokens"]) == (lost, unknowns)
    assert f"default: {lost or unknowns} " in caplog.text


@pytest.mark.slow
def test_a_chat_tokenizer_is_copied_whole_and_its_markers_in_text_are_counted(tmp_path, caplog):
    text = "<|im_start|>user\nHi<|im_end|>"
    assert encode_one(tmp_path, text, tokenizer_name=CHAT).meta["sources"]["default"]["special_tokens_as_text"] == 2
    assert "--parse_special_tokens" in caplog.text
    original, copy = map(AutoTokenizer.from_pretrained, (CHAT, tmp_path / "tokens"))
    assert (copy.chat_template, copy.eos_token) == (original.chat_template, original.eos_token)
    caplog.clear()
    encode_one(tmp_path / "parsed", text, tokenizer_name=CHAT, parse_special_tokens=True)
    assert "--parse_special_tokens" not in caplog.text
