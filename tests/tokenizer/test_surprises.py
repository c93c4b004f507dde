"""Nothing is lost, and no special id is made, without a word."""

import pytest
import tokenizers
from helpers import encoded, train
from tokenizers import Regex, models, normalizers, pre_tokenizers

from tokenmill import Tokenizer, TokenmillError

LETTERS = {token: number for number, token in enumerate(["?", "</s>", *"milaf</s>", "</", "s>"])}
SPELLING_EOS = [("<", "/"), ("s", ">"), ("</", "s>")]


def load(folder, model, *, normalizer=None, split=None, **options):
    reference = tokenizers.Tokenizer(model)
    reference.normalizer = normalizer
    reference.pre_tokenizer = split or pre_tokenizers.WhitespaceSplit()
    reference.add_special_tokens(["</s>"])
    reference.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_pretrained(folder, **options)


def surprises(folder, model, *texts, **options):
    """What meta.json counts of these texts, where that is not 0."""
    tokens = encoded(folder / "out", dataset=texts, tokenizer_name=model, overwrite_output_dir=True, **options)
    source = tokens.meta["sources"]["default"]
    return {
        name: source[name]
        for name in ("bytes_without_token", "unknown_tokens", "special_tokens_as_text")
        if source[name]
    }


MODELS = {
    "merges": lambda: models.BPE(LETTERS, SPELLING_EOS, unk_token="?"),
    "ignore_merges": lambda: models.BPE(LETTERS, [], unk_token="?", ignore_merges=True),
    "unigram": lambda: models.Unigram([(token, -1.0) for token in LETTERS], unk_id=0),
    "word_level": lambda: models.WordLevel(LETTERS, unk_token="?"),
    "word_piece": lambda: models.WordPiece(LETTERS, unk_token="?"),
}


@pytest.mark.parametrize("model", MODELS)
def test_plain_text_never_becomes_a_special_id(tmp_path, model):
    tokenizer = load(tmp_path, MODELS[model]())
    text = "m </s> a"
    for ids in (tokenizer.encode(text), tokenizer.encode_batch([text])[0].as_py()):
        assert LETTERS["</s>"] not in ids
        assert (ids[0], ids[-1]) == (LETTERS["m"], LETTERS["a"])
    assert tokenizer.decode([LETTERS["</s>"]]) == "</s>"
    assert load(tmp_path, MODELS[model](), parse_special_tokens=True).encode(text) == [LETTERS[t] for t in text.split()]


def test_t5_spells_out_its_eos_and_changes_nothing_else(documents):
    tokenizer = Tokenizer.from_pretrained("google-t5/t5-small")
    assert tokenizer.eos_token_id == 1 not in tokenizer.encode("was <s>ten</s> now five")
    library = tokenizers.Tokenizer.from_pretrained("google-t5/t5-small")
    expected = [encoding.ids for encoding in library.encode_batch(documents[:200], add_special_tokens=False)]
    assert tokenizer.encode_batch(documents[:200]).to_pylist() == expected


@pytest.mark.parametrize("model", MODELS)
def test_unknown_tokens_are_counted(tmp_path, model):
    load(tmp_path, MODELS[model]())
    assert surprises(tmp_path, tmp_path, "m é a 語", "l") == {"unknown_tokens": 2}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "text", "lost"),
    [
        ({}, "mill café", len("cé".encode())),
        ({"normalizer": normalizers.Lowercase()}, "MILL", 0),
        ({"normalizer": normalizers.BertNormalizer()}, "mi\x01ll\ufffd", 4),
        ({"split": pre_tokenizers.Split(Regex("ll| "), "removed")}, "mill all l", 4),
        ({"split": pre_tokenizers.ByteLevel(add_prefix_space=False)}, "mill café", len(" cé".encode())),
    ],
)
def test_characters_that_vanish_are_counted(tmp_path, options, text, lost):
    load(tmp_path, models.BPE(LETTERS, []), **options)
    assert surprises(tmp_path, tmp_path, text, "a", text) == ({"bytes_without_token": 2 * lost} if lost else {})


def test_special_tokens_in_text_are_counted_unless_they_are_parsed(tmp_path, trained, caplog):
    texts = ["<s>" + "x" * padding + "</s><s [U1]" for padding in range(140)] + ["<s", ">"]
    assert surprises(tmp_path, trained, *texts, parse_special_tokens=True) == {}
    assert surprises(tmp_path, trained, *texts) == {"special_tokens_as_text": 3 * 140}
    assert "420 time(s)" in caplog.text
    assert "--parse_special_tokens" in caplog.text


@pytest.mark.parametrize("model", [models.WordLevel(LETTERS, unk_token="absent"), models.Unigram([("a", -1.0)])])
def test_a_failure_of_the_library_is_a_message(tmp_path, model):
    tokenizer = load(tmp_path, model)
    for encode in (tokenizer.encode, lambda text: tokenizer.encode_batch([text])):
        with pytest.raises(TokenmillError, match="cannot encode this text"):
            encode("é")


@pytest.mark.parametrize(
    ("pattern", "quoted"),
    [
        (r"\p{N}{1,3}+| ?\p{L}++|\s+|.", "has {1,3}+, "),
        (r"\d{2}+|.", "has {2}+, "),
        (r"a\d{2}?|.", "has {2}?, "),
        (r"\s+$|.", r"write \z"),
        (r"\p{L}+|[^{1}+$]|\{2}+|\$|\d{1,3}?|\x{41}+", None),
    ],
)
def test_a_pattern_that_tiktoken_reads_differently_gets_a_warning(tmp_path, corpus, caplog, pattern, quoted):
    train(tmp_path, train_file=corpus, vocab_size=290, split_pattern=pattern, max_documents=5)
    assert quoted in caplog.text if quoted else "tiktoken" not in caplog.text
