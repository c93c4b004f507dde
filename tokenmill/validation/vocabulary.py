"""Check a tokenizer's vocabulary, its files, and every id that those mention."""

import base64
import functools
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..storage.manifests import SWEEP_FOLDER, TokenManifest, TrainingManifest
from ..storage.store import Store
from ..tokenizer.backend import Backend
from ..tokenizer.files import (
    BASE_FILE,
    BYTE_OF,
    CONFIG_FILE,
    NEW_TOKENS_FILE,
    OLD_IDS_FILE,
    SYMBOLS,
    TOKENIZER_FILE,
    Json,
    flatten,
    missing_bytes,
)
from ..tokenizer.samples import EDGE_CASES
from .report import Check, CheckFailedError, run_check, verify
from .round_trip import LOSSY, as_advice, has_byte_fallback, training_of

MAX_IDS_FOR_EACH_TOKEN = 16
NOTHING_LEARNED = "training learned no token: no pair occurs --min_frequency times. Train on more text"
Pairs = set[tuple[str, int]]  # of a token and its id


class StoredVocabulary(NamedTuple):
    """This is the file's vocabulary as it stands. Loading keeps one token for each id, and renumbers added ones."""

    config: Json
    in_model: Pairs
    pairs: Pairs  # added tokens too

    @classmethod
    def of(cls, tokenizer: Backend) -> "StoredVocabulary":
        _ = tokenizer.steps  # which loads the file, so that it is known to have its usual shape
        config = json.loads(tokenizer.files.contents[TOKENIZER_FILE])
        vocab = config["model"]["vocab"]
        in_model = set(vocab.items()) if isinstance(vocab, dict) else {(token, i) for i, (token, _) in enumerate(vocab)}
        added = {(token["content"], token["id"]) for token in config.get("added_tokens") or []}
        return cls(config, in_model, in_model | added)

    @property
    def can_be_run(self) -> bool:
        """Return False if the model's tokens share an id, or a stray id would make tables by id take all memory."""
        ids = {token_id for _, token_id in self.in_model}
        return len(ids) == len(self.in_model) and max(ids, default=0) <= MAX_IDS_FOR_EACH_TOKEN * len(ids)

    def check_ids(self) -> Check:
        return run_check("ids_unique_and_dense", lambda: _ids_unique_and_dense(self.pairs))


def check_vocabulary(
    tokenizer: Backend, stored: StoredVocabulary, documents: Sequence[str], tokens: TokenManifest | None
) -> list[Check]:
    """Check the tokenizer's ids and files. `documents` are from the corpus, and `tokens` describes its token files."""
    lossy = None if tokenizer.is_byte_level or has_byte_fallback(tokenizer) else LOSSY
    training = training_of(tokenizer)
    is_inherited = not training or training.get("base")
    has_only_gaps = len(stored.pairs) == len(dict(stored.pairs)) == len({token_id for _, token_id in stored.pairs})
    mentions = functools.partial(check_mentioned_ids, tokenizer, stored.config, stored.pairs)
    mentioned = run_check("ids_in_vocabulary", mentions)
    if not training and not mentioned.passed:  # encoding reads no id from a model's own settings
        mentioned = as_advice(mentioned, when=run_check("", lambda: mentions(model_files=())).passed)
    coverage = run_check("byte_coverage", lambda: _byte_coverage(tokenizer), moot_because=lossy)
    agreement = run_check("tokenizer_files_agree", lambda: _files_agree(tokenizer, stored.in_model, stored.pairs))
    has_roles = all(token in tokenizer.vocab for token in tokenizer.roles.values())
    has_manifest = tokenizer.folder and Store(tokenizer.folder).exists(TrainingManifest.file_name)
    return [
        as_advice(stored.check_ids(), when=is_inherited and has_only_gaps),
        mentioned,
        as_advice(coverage, when=is_inherited and not coverage.passed and not _loses(tokenizer, documents, tokens)),
        as_advice(run_check("special_tokens", lambda: _special_tokens(tokenizer)), when=is_inherited and has_roles),
        as_advice(agreement, when=not has_manifest),
        *([Check("learned_tokens", False, NOTHING_LEARNED)] if _learned_nothing(tokenizer, training) else []),
    ]


def _loses(tokenizer: Backend, documents: Sequence[str], tokens: TokenManifest | None) -> bool:
    """Return whether the missing bytes touch this text. With no text at all, printable samples stand in."""
    if tokens and any(source.bytes_without_token or source.unknown_tokens for source in tokens.sources.values()):
        return True
    texts = documents or (() if tokens else ["".join(filter(str.isprintable, "".join(EDGE_CASES))), "\t\r\n"])
    return not set(missing_bytes(tokenizer.config)).isdisjoint("".join(texts).encode())


def _learned_nothing(tokenizer: Backend, training: Json) -> bool:
    """Return whether training was asked for new tokens, and found none."""
    asked = training.get("vocabulary", {}).get("vocab_size", 0)
    if training.get("arguments", {}).get("extend_tokenizer"):
        return bool(training["sources"]) and tokenizer.files.read_settings(NEW_TOKENS_FILE).get("new_tokens") == {}
    return bool(tokenizer.vocab_size < asked and not tokenizer.config["model"].get("merges"))


def _ids_unique_and_dense(pairs: Pairs) -> str:
    ids = Counter(token_id for _, token_id in pairs)
    if shared := [token_id for token_id, count in ids.items() if count > 1]:
        tokens = " and ".join(sorted(repr(token) for token, token_id in pairs if token_id == min(shared)))
        raise CheckFailedError(f"{len(shared):,} id(s) are shared, such as {min(shared)} by {tokens}")
    if twice := [token for token, count in Counter(token for token, _ in pairs).items() if count > 1]:
        raise CheckFailedError(f"{len(twice):,} token(s) have two ids, such as {min(twice)!r}")
    if unused := sorted(set(range(len(ids))) - ids.keys()):
        token, largest = max(pairs, key=lambda pair: pair[1])
        raise CheckFailedError(f"the ids have gaps: {unused[0]} is unused, and {token!r} has {largest}")
    return f"{len(ids):,} tokens have the ids 0 to {len(ids) - 1:,}"


def _byte_coverage(tokenizer: Backend) -> str:
    missing = missing_bytes(tokenizer.config)
    listing = " ".join(f"0x{byte:02X}" for byte in missing[:16]) + " ..." * (len(missing) > 16)
    verify(not missing, f"{len(missing)} byte(s) that text can hold have no token: {listing}")
    # Some published vocabularies leave out bytes that no text can hold. One of ours that does is damaged.
    training = training_of(tokenizer)
    if training and not training.get("base"):
        covered = sum(symbol in tokenizer.vocab for symbol in SYMBOLS)
        verify(covered == len(SYMBOLS), f"{covered} of 256 bytes have a token")
    return "every byte that text can hold has a token"


def _special_tokens(tokenizer: Backend) -> str:
    for role, token in tokenizer.roles.items():
        verify(token in tokenizer.vocab, f"the {role} {token!r} is not in the vocabulary")
    if tokenizer.is_byte_level:
        ordinary = {left + right for left, right in tokenizer.config["model"].get("merges", ())} | BYTE_OF.keys()
        for token in tokenizer.special_tokens:
            verify(token not in ordinary, f"the special token {token!r} shares its id with ordinary text")
    roles = ", ".join(f"{role.removesuffix('_token')} {token}" for role, token in sorted(tokenizer.roles.items()))
    return f"{len(tokenizer.special_tokens)} special token(s); {roles or 'none has a role'}"


def _files_agree(tokenizer: Backend, in_model: Pairs, pairs: Pairs) -> str:
    if tokenizer.folder is None:
        return f"{TOKENIZER_FILE} stands alone"
    folder = Store(tokenizer.folder)
    names = ("vocab.json", "merges.txt", CONFIG_FILE, TrainingManifest.file_name)
    present = list(filter(folder.is_file, names))
    model = tokenizer.config["model"]
    if TrainingManifest.file_name in present:
        _training_agrees(tokenizer, folder, len({token for token, _ in pairs}))
    if "vocab.json" in present and model["type"] == "BPE":
        listed = tokenizer.files.read_settings("vocab.json")
        differing = [token for token, token_id in in_model if listed.get(token) != token_id]
        differing += [
            token
            for token, token_id in listed.items()
            if not isinstance(token_id, int) or (token, token_id) not in pairs
        ]
        verify(not differing, f"vocab.json and {TOKENIZER_FILE} differ, as for {min(differing, default='')!r}")
    if "merges.txt" in present and model["type"] == "BPE":
        lines = folder.read_bytes("merges.txt").decode(errors="replace").replace("\r\n", "\n").rstrip("\n").split("\n")
        merges = [line.split(" ") for line in lines[lines[0].startswith("#version:") :]]
        verify(
            merges == model["merges"], f"merges.txt ({len(merges):,} merges) and {TOKENIZER_FILE} list different merges"
        )
    return f"{TOKENIZER_FILE} agrees with {', '.join(present)}" if present else f"{TOKENIZER_FILE} stands alone"


def _training_agrees(tokenizer: Backend, folder: Store, tokens: int) -> None:
    training = TrainingManifest.read(folder)
    if training is None:
        raise CheckFailedError("training.json is damaged, or was not written by tokenmill")
    for name in training.checksums():
        if not name.startswith((f"{SWEEP_FOLDER}/", BASE_FILE)):  # a tokenizer is whole without those
            verify(folder.is_file(name), f"{name} is missing")
    verify(
        training.vocab_size in (tokens, tokenizer.vocab_size),
        f"training.json has {training.vocab_size} tokens, {TOKENIZER_FILE} {tokens}",
    )
    trained_with = training.vocabulary.get("normalizer")
    normalizers = [step["type"].lower() for step in flatten(tokenizer.config["normalizer"])]
    verify(
        training.base or normalizers == ([trained_with] if trained_with else []),
        f"training.json and {TOKENIZER_FILE} differ in the normalizer",
    )


MODEL_FILES = ("config.json", "generation_config.json")
UNSET_IDS = (None, -1)  # as model configs write "no such token"


class Mention(NamedTuple):
    where: str
    token_id: Any = None  # None where a token is named alone
    token: Any = None  # None where an id stands alone


def check_mentioned_ids(
    tokenizer: Backend, stored: Json, pairs: set[tuple[str, int]], model_files: tuple[str, ...] = MODEL_FILES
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


def _in_settings(tokenizer: Backend, model_files: tuple[str, ...]) -> Iterator[Mention]:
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
    """Yield the tokens in a setting: texts or objects with `content`, alone, in a list or under names."""
    if isinstance(value, dict) and "content" in value:
        yield value["content"]
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tokens_in(each)
    elif value:
        yield value


def _in_our_files(tokenizer: Backend) -> Iterator[Mention]:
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
