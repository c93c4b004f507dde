"""Checks of a tokenizer's vocabulary and files."""

import json
from collections import Counter

from ..storage.manifests import SWEEP_FOLDER
from ..tokenizer.alphabet import BYTE_OF, SYMBOLS
from ..tokenizer.names import CONFIG_FILE, TOKENIZER_FILE
from ..tokenizer.recognise import flatten, missing_bytes
from ..tokenizer.tokenizer import Tokenizer
from .report import Check, CheckFailedError, run_check, verify
from .round_trip import LOSSY


def check_vocabulary(tokenizer: Tokenizer) -> list[Check]:
    lossy = None if tokenizer.is_byte_level else LOSSY
    return [
        run_check("byte_coverage", lambda: _byte_coverage(tokenizer), only_a_figure=lossy),
        run_check("ids_unique_and_dense", lambda: _ids_unique_and_dense(tokenizer)),
        run_check("special_tokens", lambda: _special_tokens(tokenizer)),
        run_check("tokenizer_files_agree", lambda: _files_agree(tokenizer)),
    ]


def _byte_coverage(tokenizer: Tokenizer) -> str:
    vocab = tokenizer.vocab
    if not tokenizer.is_byte_level:
        covered = sum(f"<0x{byte:02X}>" in vocab or (byte < 0x80 and chr(byte) in vocab) for byte in range(256))
        verify(covered == 256, f"{covered} of 256 bytes have a token")
        return "all 256 bytes have a token"
    covered, missing = sum(symbol in vocab for symbol in SYMBOLS), missing_bytes(tokenizer.config)
    listing = " ".join(f"0x{byte:02X}" for byte in missing[:16])
    verify(not missing, f"{covered} of 256 bytes have a token; text loses the bytes {listing}")
    # Some published vocabularies leave out bytes that no text can hold. One of ours that does is damaged.
    training = tokenizer.files.read_settings("training.json")
    verify(covered == 256 or not training or training.get("base"), f"{covered} of 256 bytes have a token")
    return "all 256 bytes have a token" if covered == 256 else f"{covered} of 256; the others never occur in UTF-8"


def _ids_unique_and_dense(tokenizer: Tokenizer) -> str:
    # From the file as stored: loading keeps only one token for each id, and renumbers added tokens.
    stored = json.loads(tokenizer.files.contents[TOKENIZER_FILE])
    vocab = stored["model"]["vocab"]
    pairs = set(vocab.items()) if isinstance(vocab, dict) else {(token, i) for i, (token, _) in enumerate(vocab)}
    pairs |= {(token["content"], token["id"]) for token in stored.get("added_tokens") or []}
    ids = Counter(token_id for _, token_id in pairs)
    if shared := [token_id for token_id, count in ids.items() if count > 1]:
        tokens = " and ".join(sorted(repr(token) for token, token_id in pairs if token_id == min(shared)))
        raise CheckFailedError(f"{len(shared):,} id(s) are shared, such as {min(shared)} by {tokens}")
    if twice := [token for token, count in Counter(token for token, _ in pairs).items() if count > 1]:
        raise CheckFailedError(f"{len(twice):,} token(s) have two ids, such as {min(twice)!r}")
    if unused := sorted(set(range(len(ids))) - ids.keys()):
        raise CheckFailedError(f"the ids have gaps: {unused[0]} is unused, and the largest is {max(ids)}")
    return f"{len(ids):,} tokens have the ids 0 to {len(ids) - 1:,}"


def _special_tokens(tokenizer: Tokenizer) -> str:
    for role, token in tokenizer.roles.items():
        verify(token in tokenizer.vocab, f"the {role} {token!r} is not in the vocabulary")
    if tokenizer.is_byte_level:
        ordinary = {left + right for left, right in tokenizer.config["model"].get("merges", ())} | BYTE_OF.keys()
        for token in tokenizer.special_tokens:
            verify(token not in ordinary, f"the special token {token!r} shares its id with ordinary text")
    roles = ", ".join(f"{role.removesuffix('_token')} {token}" for role, token in sorted(tokenizer.roles.items()))
    return f"{len(tokenizer.special_tokens)} special token(s); {roles or 'none has a role'}"


def _files_agree(tokenizer: Tokenizer) -> str:
    folder, model = tokenizer.folder, tokenizer.config["model"]
    present = [name for name in ("vocab.json", "merges.txt", CONFIG_FILE) if folder and (folder / name).is_file()]
    if training := tokenizer.files.read_settings("training.json"):
        for name in training.get("files", ()):
            if not name.startswith(f"{SWEEP_FOLDER}/"):  # a tokenizer is whole without its sweep
                verify(folder and (folder / name).is_file(), f"{name} is missing")
        recorded = training.get("vocab_size")
        verify(
            recorded == tokenizer.vocab_size,
            f"training.json has {recorded} tokens, tokenizer.json {tokenizer.vocab_size}",
        )
        trained_with = training.get("vocabulary", {}).get("normalizer")
        normalizers = [step["type"].lower() for step in flatten(tokenizer.config["normalizer"])]
        verify(
            training.get("base") or normalizers == [trained_with] * bool(trained_with),
            "training.json and tokenizer.json differ in the normalizer",
        )
        present.append("training.json")
    if "vocab.json" in present and model["type"] == "BPE":
        vocab = tokenizer.files.read_settings("vocab.json")
        differing = [token for token, token_id in model["vocab"].items() if vocab.get(token) != token_id]
        differing += [token for token, token_id in vocab.items() if tokenizer.vocab.get(token) != token_id]
        verify(not differing, f"vocab.json and tokenizer.json differ, as for {differing[:1]}")
    if folder and "merges.txt" in present and model["type"] == "BPE":
        lines = (
            (folder / "merges.txt").read_bytes().decode(errors="replace").replace("\r\n", "\n").rstrip("\n").split("\n")
        )
        merges = [line.split(" ") for line in lines[lines[0].startswith("#version:") :]]
        verify(
            merges == model["merges"], f"merges.txt ({len(merges):,} merges) and tokenizer.json list different merges"
        )
    for token_id, token in tokenizer.files.read_settings(CONFIG_FILE).get("added_tokens_decoder", {}).items():
        content = token.get("content")
        verify(
            str(tokenizer.vocab.get(content)) == token_id, f"{CONFIG_FILE} and tokenizer.json differ for {content!r}"
        )
    return f"tokenizer.json agrees with {', '.join(present)}" if present else "tokenizer.json stands alone"
