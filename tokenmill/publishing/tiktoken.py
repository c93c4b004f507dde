"""Export a tokenizer for tiktoken, in which a token's id is also its priority among the merges."""

import base64
import itertools
from pathlib import Path

from ..errors import TokenmillError
from ..kernels.patterns import CL100K, GPT2, GPT2_PHRASES, O200K
from ..storage.folder import Folder
from ..tokenizer import patterns
from ..tokenizer.alphabet import SYMBOLS, to_bytes
from ..tokenizer.files import Json
from ..tokenizer.recognise import NotNativeError, missing_bytes, recognise
from ..tokenizer.samples import EDGE_CASES
from ..tokenizer.steps import Normalize, Scan
from ..tokenizer.tokenizer import Tokenizer

TIKTOKEN_FILES = RANKS_FILE, SETTINGS_FILE = "tokenizer.tiktoken", "tokenizer.tiktoken.json"
TOKENS_PER_TEXT = 50


def _refusal(reason: str) -> TokenmillError:
    return TokenmillError(
        f"--export_tiktoken: tiktoken cannot express this tokenizer, because {reason}. Leave one out."
    )


def tiktoken_pattern(config: Json) -> str:
    """The one regex that cuts text as the whole pipeline does. `config` may be trained or not."""
    try:
        *others, scan = recognise(config).steps
    except NotNativeError as reason:
        raise _refusal(str(reason)) from None
    _require_plain_model(config)
    if others or not isinstance(scan, Scan):
        raise _refusal("it has a normalizer" if isinstance(others[0], Normalize) else "it adds a prefix space")
    splitter = scan.splitter
    has_digits = splitter.digits_before or splitter.digits_after
    if splitter.family in (GPT2, GPT2_PHRASES):
        pattern = patterns.GPT2_PATTERN if splitter.family == GPT2 else patterns.GPT2_PHRASE_PATTERN
        before_digit = r"\s+(?=\p{N})" if splitter.digits_before else r" (?=\p{N})"
        return pattern.replace(r" ?\p{N}+", rf"\p{{N}}|{before_digit}") if has_digits else pattern
    digits = r"\p{N}" if has_digits or splitter.max_digits == 1 else rf"\p{{N}}{{1,{splitter.max_digits}}}"
    families = {CL100K: patterns.cl100k_pattern, O200K: patterns.o200k_pattern}
    return families.get(splitter.family, patterns.cl100k_phrase_pattern)(digits)


def _require_plain_model(config: Json) -> None:
    vocab = config["model"]["vocab"]
    if any(not token["special"] for token in config["added_tokens"]):
        raise _refusal("it has added tokens that are not special")
    if vocab and missing_bytes(config):
        raise _refusal("some bytes have no token")
    made = [vocab[left + right] for left, right in config["model"]["merges"]]
    if not config["model"]["ignore_merges"] and any(a >= b for a, b in itertools.pairwise(made)):
        raise _refusal("its ids are not in the order of its merges")


def export_tiktoken(folder: Path) -> None:
    """Write the two files beside tokenizer.json, once tiktoken gives the same ids from what they hold."""
    import tiktoken

    tokenizer = Tokenizer.from_pretrained(folder)
    pattern, vocab = tiktoken_pattern(tokenizer.config), tokenizer.vocab
    special = {token: vocab[token] for token in tokenizer.special_tokens}
    ordinary = sorted(vocab.keys() - special.keys(), key=vocab.__getitem__)
    ranks = {spelled: vocab[token] for token in ordinary if (spelled := to_bytes(token))}
    encoding = tiktoken.Encoding("export", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special)
    spellings = list(ranks)[len(SYMBOLS) :]
    runs = (spellings[start : start + TOKENS_PER_TEXT] for start in range(0, len(spellings), TOKENS_PER_TEXT))
    texts = [*EDGE_CASES, *(b"".join(run).decode(errors="ignore") for run in runs)]
    for text, expected in zip(texts, tokenizer.reference.encode_batch_fast(texts), strict=True):
        if encoding.encode_ordinary(text) != expected.ids:
            raise _refusal(f"it gives other ids for {text[:40]!r}")
    (folder / RANKS_FILE).write_bytes(b"".join(b"%s %d\n" % (base64.b64encode(text), i) for text, i in ranks.items()))
    Folder(folder).write_json(SETTINGS_FILE, {"format_version": 1, "pat_str": pattern, "special_tokens": special})
