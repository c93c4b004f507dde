"""Export a tokenizer for tiktoken, in which a token's id is also its priority among the merges."""

import base64
import itertools
from pathlib import Path

from ..errors import TokenmillError
from ..kernels.split import GPT2, GPT2_PHRASES, Splitter
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import SYMBOLS, Json, NotNativeError, missing_bytes, to_bytes
from ..tokenizer.patterns import dialect_warnings
from ..tokenizer.recognise import recognise
from ..tokenizer.samples import EDGE_CASES
from ..tokenizer.steps import SCANNERS, Normalize, Prepend, Replace, Scan, Split

TIKTOKEN_FILES = RANKS_FILE, SETTINGS_FILE = "tokenizer.tiktoken", "tokenizer.tiktoken.json"
TOKENS_PER_TEXT = 50


def _refusal(reason: str) -> TokenmillError:
    return TokenmillError(
        f"--export_tiktoken: tiktoken cannot express this tokenizer, because {reason}. Leave one out."
    )


def tiktoken_pattern(config: Json) -> str:
    """Return the one regex that cuts text as the whole pipeline does. `config` may be trained or not."""
    try:
        pre_tokenizer = recognise(config)
    except NotNativeError as reason:
        raise _refusal(str(reason)) from None
    if not pre_tokenizer.yields_bytes:
        raise _refusal("it is not byte-level")
    _require_plain_model(config)
    match pre_tokenizer.steps:
        case [Scan(splitter)]:
            return _scanner_pattern(splitter)
        case [Split() as split]:
            return _own_pattern(split)
        case [Normalize() | Replace(), *_]:
            raise _refusal("it has a normalizer")
        case [Prepend(), *_]:
            raise _refusal("it adds a prefix space")
    raise _refusal("it does not split by a single pattern")


def _scanner_pattern(splitter: Splitter) -> str:
    """Return a scanner's regex. Digits that a step of their own isolates become a part of it."""
    has_digits = splitter.digits_before or splitter.digits_after
    is_gpt2 = splitter.family in (GPT2, GPT2_PHRASES)
    plain = splitter._replace(digits_before=False, digits_after=False)
    if has_digits and not is_gpt2:
        plain = plain._replace(max_digits=1)
    pattern = next(pattern for pattern, scanner in SCANNERS.items() if scanner == plain)
    if has_digits and is_gpt2:
        before_digit = r"\s+(?=\p{N})" if splitter.digits_before else r" (?=\p{N})"
        return pattern.replace(r" ?\p{N}+", rf"\p{{N}}|{before_digit}")
    return pattern


def _own_pattern(split: Split) -> str:
    import tiktoken

    keeps_matches = split.behavior == "Isolated" or (split.behavior == "Removed" and split.invert)
    if split.pattern.kind != "regex" or split.pattern.on_symbols or not keeps_matches:
        raise _refusal("its split is not a plain regex")
    if not split.automaton.leaves_no_gaps:
        raise _refusal("its pattern may leave text unmatched, which tiktoken would drop")
    if dialect_warnings(split.pattern.text):
        raise _refusal("it reads the pattern differently")
    try:
        tiktoken.Encoding("trial", pat_str=split.pattern.text, mergeable_ranks={b"a": 0}, special_tokens={})
    except ValueError as error:
        raise _refusal(f"it cannot read the pattern ({error})") from None
    return split.pattern.text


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

    tokenizer = Backend.from_pretrained(folder)
    pattern = tiktoken_pattern(tokenizer.config)
    vocab = tokenizer.vocab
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
    Store(folder).write_json(SETTINGS_FILE, {"format_version": 1, "pat_str": pattern, "special_tokens": special})
