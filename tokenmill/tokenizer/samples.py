"""These texts break tokenizers, and so serve to check one."""

import random
from collections.abc import Iterable, Sequence
from pathlib import Path

from .loading import find_files
from .reference import load_reference

EXAMPLE = "Tokenizers aren't magic: 12345 naïve cafés, 東京\n    return x"
EDGE_CASES = (
    *("", " ", "\n", "a", " leading", "trailing ", "two  spaces , before . marks n't 's"),
    "def f(x):\n    if x:\n        return 1\n\n\n",
    "\tcolumn\tcolumn\t\t\n\t \tmixed",
    "one\r\ntwo\r\n\r\nthree\rfour\n\r",
    "".join(map(chr, range(0x20))) + "\x7f\x80\x85\x9f",
    "zero\u200bwidth\u200cnon\u200djoiner\u2060word\ufeffmark\xadsoft",
    "no\xa0break\u2003em\u3000wide\u2028line\u2029paragraph",
    "e\u0301 \xe9 a\u0323\u0307 \u0301alone Z\u0351\u036b\u0343a\u0300 \u1112\u1161\u11ab",
    "\ufb01ne \u2460 \uff21\uff22 x\xb2 \u212b \u017f",
    "\U0001f600 \U0001f44d\U0001f3fd \U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1ef\U0001f1f5 \u2764\ufe0f",
    "مرحبا بالعالم ١٢٣ שָׁלוֹם עולם \u202eoverride\u202c می\u200cخواهم",
    "吾輩は猫である。名前はまだ無い。龍 你好世界 안녕하세요 \U00020bb7",
    "नमस्ते दुनिया สวัสดีชาวโลก வணக்கம்",
    "0 7 007 1234567890 3.14159 -1e-10 1,000,000 0xDEADBEEF ½ ४२",
    "I'm sure they'LL say it's John'S, don't we've",
    "\u0120 \u010a \ufffd \uffff \U0010ffff \ue000",
    *("a" * 5000, " " * 3000, "\n" * 1000, "ab" * 2000, "9" * 1000, "=" * 999, "語" * 1000),
)
RANDOM_TEXTS = 500
_RANGES = ((0, 0x80), (0x20, 0x7F), (0x80, 0x800), (0x800, 0xD800), (0xE000, 0x10000), (0x10000, 0x110000))


def edge_cases(special_tokens: Sequence[str]) -> list[str]:
    """Return `EDGE_CASES`, and texts that quote these special tokens."""
    literal = [text for token in special_tokens[:64] for text in (token, f"a {token} b{token}{token}\n")]
    return [*EDGE_CASES, *literal]


def random_texts(seed: int) -> list[str]:
    """Return texts of Unicode scalar values of every encoded length, with spaces and newlines between."""
    rng = random.Random(seed)

    def char() -> str:
        return rng.choice(" \n") if rng.random() < 0.15 else chr(rng.randrange(*rng.choice(_RANGES)))

    return ["".join(char() for _ in range(rng.randrange(1, 80))) for _ in range(RANDOM_TEXTS)]


def text_with_other_ids(folder: Path, texts: Iterable[str] = ()) -> str | None:
    """Return a text for which AutoTokenizer does not give the ids of a folder's tokenizer.json, if one is found.

    Beside the config.json of some model types, transformers puts its own pipeline in place of the tokenizer's.
    """
    from transformers import AutoTokenizer

    own = load_reference(find_files(folder))
    size = own.get_vocab_size()
    spelling_all = (own.decode(list(range(first, size, 97)), False) for first in range(min(97, size)))
    texts = [*texts, *EDGE_CASES, *spelling_all]
    theirs = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    found = theirs(texts, add_special_tokens=False, verbose=False)["input_ids"]
    expected = own.encode_batch(texts, add_special_tokens=False)
    return next((text for text, ids, each in zip(texts, found, expected, strict=True) if ids != each.ids), None)
