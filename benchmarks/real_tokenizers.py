"""A tokenizer.json for each family in use, for the benchmarks and the tests.

Where a family's own files cannot be had without a login, its pipeline is put over another's real vocabulary.
"""

import functools
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenmill.tokenizer.loading import find_files
from tokenmill.tokenizer.patterns import cl100k_pattern

from .harness import ROOT

Json = dict[str, Any]
LLAMA_3 = "HuggingFaceTB/SmolLM3-3B"  # which has Llama 3's vocabulary and pattern
MISTRAL_PACKAGE = "mistral-common==1.13.1"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_PREFIX = r"[^\r\n\p{L}\p{N}]?"
QWEN_3_5 = rf"{_CONTRACTION}|{_PREFIX}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
KIMI = (
    rf"[\p{{Han}}]+|{_PREFIX}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_PREFIX}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{_SPACES}"
)
NANOCHAT = (
    r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}{1,2}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+"
)
DEEPSEEK = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    rf"| ?[\p{{P}}\p{{S}}]+[\r\n]*|{_SPACES}",
)
BLOOM = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"


def _split(pattern: str) -> Json:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def _byte_level(*, use_regex: bool = False) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": use_regex}


def _in_turn(*steps: Json) -> Json:
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": list(steps)}}


_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
# What each family changes in Llama 3's tokenizer.json.
OVER_LLAMA_3 = {
    "Llama 3": _in_turn(_split(cl100k_pattern()), _byte_level()),
    "Qwen 3.5": _in_turn(_split(QWEN_3_5), _byte_level()) | {"normalizer": {"type": "NFC"}},
    "DeepSeek V3": _in_turn(*map(_split, DEEPSEEK), _byte_level()),
    "Kimi K2": _in_turn(_split(KIMI), _byte_level()),
    "nanochat": _in_turn(_split(NANOCHAT), _byte_level()),
    "BLOOM": _in_turn(_split(BLOOM), _byte_level()),
    "Falcon": _in_turn(
        {"type": "Punctuation", "behavior": "Contiguous"},
        _byte_level(use_regex=True),
        {"type": "Digits", "individual_digits": False},
        _split("[0-9][0-9][0-9]"),
    ),
}
# And in that of Mistral 7B's SentencePiece model.
OVER_MISTRAL: dict[str, Json] = {
    "Mistral 7B": {
        "normalizer": None,
        "pre_tokenizer": {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False},
    },
    "Llama 2": {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, _MARK_SPACES]},
        "pre_tokenizer": None,
    },
    "Gemma": {
        "normalizer": _MARK_SPACES,
        "pre_tokenizer": {
            "type": "Split",
            "pattern": {"String": " "},
            "behavior": "MergedWithPrevious",
            "invert": False,
        },
    },
}
FAMILIES = [*OVER_LLAMA_3, "Tekken", *OVER_MISTRAL]


def mistral_file(name: str) -> Path:
    """From Mistral's own package. It is unpacked aside, because as a dependency it would hold NumPy back."""
    folder = ROOT / ".envs" / "mistral-files"
    if not (folder / ".installed").exists():
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--upgrade", "--target", str(folder)]
        subprocess.run([*install, MISTRAL_PACKAGE], check=True)
        (folder / ".installed").touch()
    return folder / "mistral_common" / "data" / name


@functools.cache
def _stored(name: str | Path) -> bytes:
    return find_files(name).contents["tokenizer.json"]


def config_of(family: str) -> Json:
    if family in OVER_LLAMA_3:
        return json.loads(_stored(LLAMA_3)) | OVER_LLAMA_3[family]
    if family in OVER_MISTRAL:
        return json.loads(_stored(mistral_file("tokenizer.model.v1"))) | OVER_MISTRAL[family]
    return _tekken()


def _tekken() -> Json:
    from transformers.integrations.mistral.tokenizer import MistralConverter

    # The file leaves the names of its special tokens to Mistral's code, which the converter would import.
    names = ["<unk>", "<s>", "</s>"]
    special = [{"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)]
    tekken = json.loads(mistral_file("tekken_240911.json").read_bytes()) | {"special_tokens": special}
    with tempfile.TemporaryDirectory() as folder:
        path = write_tokenizer(tekken, Path(folder, "tekken.json"))
        return json.loads(MistralConverter(str(path)).converted().to_str())


def write_tokenizer(config: Json, path: Path) -> Path:
    path.write_text(json.dumps(config, ensure_ascii=False), "utf-8")
    return path
