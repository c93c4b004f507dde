"""Find every id that a tokenizer's files mention outside its vocabulary, and check it against the vocabulary."""

import base64
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..storage.store import Store
from ..tokenizer.alphabet import SYMBOLS
from ..tokenizer.files import Json
from ..tokenizer.names import CONFIG_FILE, NEW_TOKENS_FILE, OLD_IDS_FILE, TOKENIZER_FILE
from ..tokenizer.tokenizer import Tokenizer
from .checks import CheckFailedError, verify

MODEL_FILES = ("config.json", "generation_config.json")
UNSET_IDS = (None, -1)  # as model configs write "no such token"


class Mention(NamedTuple):
    where: str
    token_id: Any = None  # None where a token is named alone
    token: Any = None  # None where an id stands alone


def check_mentioned_ids(
    tokenizer: Tokenizer, stored: Json, pairs: set[tuple[str, int]], model_files: tuple[str, ...] = MODEL_FILES
) -> str:
    """Raise unless every mention agrees. `stored` is tokenizer.json, and `pairs` has each of its tokens with its id."""
    ids = dict(pairs)
    known = {token_id for _, token_id in pairs}
    try:
        mentions = [*_in_tokenizer_json(stored), *_in_settings(tokenizer, model_files), *_in_our_files(tokenizer)]
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise CheckFailedError(f"a file beside {TOKENIZER_FILE} lacks its usual shape ({error!r:.80})") from None
    for where, token_id, token in mentions:
        if token_id is not None:
            is_known = isinstance(token_id, int) and token_id in known
            verify(is_known, f"{where} has the id {token_id!r}, and the vocabulary's go from 0 to {max(known)}")
        if token is not None:
            verify(isinstance(token, str) and token in ids, f"{where} names {token!r}, which is not in the vocabulary")
        if token is not None and token_id is not None:
            verify(
                (token, token_id) in pairs,
                f"{where} gives {token!r} the id {token_id}, and the vocabulary {ids[token]}",
            )
    return f"{len(mentions):,} mention(s) of a token or an id agree with the vocabulary"


def _in_tokenizer_json(stored: Json) -> Iterator[Mention]:
    model = stored["model"]
    yield Mention(f"The model's unknown token in {TOKENIZER_FILE}", model.get("unk_id"), model.get("unk_token"))
    if padding := stored.get("padding"):
        yield Mention(f"The padding in {TOKENIZER_FILE}", padding["pad_id"], padding["pad_token"])
    yield from _in_post_processor(stored.get("post_processor") or {})


def _in_post_processor(step: Json) -> Iterator[Mention]:
    where = f"The post-processor in {TOKENIZER_FILE}"
    for inner in step.get("processors", ()):
        yield from _in_post_processor(inner)
    for token, token_id in (step[key] for key in ("cls", "sep") if key in step):
        yield Mention(where, token_id, token)
    defined = step.get("special_tokens", {})
    for special in defined.values():
        verify(len(special["ids"]) == len(special["tokens"]), f"{where} has unequal lists of ids and tokens")
        yield from (Mention(where, *pair) for pair in zip(special["ids"], special["tokens"], strict=True))
    for piece in (*step.get("single", ()), *step.get("pair", ())):
        name = piece.get("SpecialToken", {}).get("id")
        verify(name is None or name in defined, f"{where} uses {name!r}, and gives it no id")


def _in_settings(tokenizer: Tokenizer, model_files: tuple[str, ...]) -> Iterator[Mention]:
    read = tokenizer.files.read_settings
    for token_id, token in read(CONFIG_FILE).get("added_tokens_decoder", {}).items():
        yield Mention(CONFIG_FILE, int(token_id), token["content"])
    for token, token_id in read("added_tokens.json").items():
        yield Mention("added_tokens.json", token_id, token)
    for name in (CONFIG_FILE, "special_tokens_map.json"):
        for key, value in read(name).items():
            if key.endswith(("_token", "_special_tokens")) and not isinstance(value, bool):
                yield from (Mention(f"{key} in {name}", token=token) for token in _tokens_in(value))
    for name in (CONFIG_FILE, *model_files):
        for key, value in read(name).items():
            if key.endswith("_token_id") or key in ("suppress_tokens", "begin_suppress_tokens"):
                listed = value if isinstance(value, list) else [value]
                yield from (Mention(f"{key} in {name}", each) for each in listed if each not in UNSET_IDS)


def _tokens_in(value: Any) -> Iterator[Any]:
    """A token is its text or an object with `content`, and may stand in a list or under a name."""
    if isinstance(value, dict) and "content" in value:
        yield value["content"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tokens_in(each)
    elif value:
        yield value


def _in_our_files(tokenizer: Tokenizer) -> Iterator[Mention]:
    read = tokenizer.files.read_settings
    for new_id, old_ids in read(NEW_TOKENS_FILE).get("new_tokens", {}).items():
        yield from (Mention(NEW_TOKENS_FILE, each) for each in (int(new_id), *old_ids))
    if listed := len(read(OLD_IDS_FILE).get("old_ids", ())):
        verify(listed == tokenizer.vocab_size, f"{OLD_IDS_FILE} lists {listed:,} of the {tokenizer.vocab_size:,} ids")
    for token, token_id in read("tokenizer.tiktoken.json").get("special_tokens", {}).items():
        yield Mention("tokenizer.tiktoken.json", token_id, token)
    if tokenizer.folder and Store(tokenizer.folder).is_file("tokenizer.tiktoken"):
        for line in Store(tokenizer.folder).read_bytes("tokenizer.tiktoken").splitlines():
            spelling, token_id = line.split()
            token = "".join(SYMBOLS[byte] for byte in base64.b64decode(spelling))
            yield Mention("tokenizer.tiktoken", int(token_id), token)
