"""BPE over characters with a fallback on bytes gets real checks."""

import pytest
from helpers import edit_json, encode, validate
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

LOSSLESS_CHECKS = ("round_trip_tokenizers", "round_trip_transformers", "transformers_same_ids", "byte_coverage")


@pytest.fixture(params=["normalizer", "metaspace"])
def file(request, tmp_path, documents):
    tokenizer = Tokenizer(models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    special = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=600, special_tokens=special, limit_alphabet=90, show_progress=False)
    tokenizer.train_from_iterator(documents[:100], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    if request.param == "normalizer":
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.save(str(tmp_path / "pieces.json"))
    edit_json(tmp_path / "pieces.json", lambda config: config.update(added_tokens=config["added_tokens"][:2]))
    return tmp_path / "pieces.json"


def statuses(folder, **options):
    return {check.name: check.status for check in validate(folder, max_eval_documents=20, **options).checks}


@pytest.mark.slow
def test_a_sound_one_passes_them(tmp_path, file, corpus):
    options = {"tokenizer_name": file, "train_file": corpus, "val_fraction": 0.1, "max_documents": 100}
    encode(tmp_path, **options)
    found = statuses(tmp_path, **options)
    assert {found[name] for name in (*LOSSLESS_CHECKS, "splits_disjoint", "documents_in_corpus")} == {"pass"}
    assert "fail" not in found.values()


def test_a_missing_byte_or_decoder_step_fails(tmp_path, file):
    edit_json(file, lambda config: config["decoder"]["decoders"].pop(1))
    assert statuses(tmp_path, tokenizer_name=file)["round_trip_tokenizers"] == "fail"
    edit_json(file, lambda config: config["model"]["vocab"].update(hole=config["model"]["vocab"].pop("<0xE4>")))
    assert statuses(tmp_path, tokenizer_name=file)["byte_coverage"] == "fail"
