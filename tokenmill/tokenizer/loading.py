"""Find a tokenizer's files, in a folder, a lone file, a URL or on the Hub, and read them. No remote code is run.

Whatever else a tokenizer is saved as becomes a tokenizer.json here, through the libraries' own converters.
"""

import functools
import hashlib
import json
import logging
import operator
import os
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from ..errors import TokenmillError
from ..storage.downloads import cached_file
from ..storage.fingerprints import fingerprint
from ..storage.locations import cache_home, is_web, locate, parent, shown
from ..storage.manifests import TrainingManifest
from ..storage.network import thread_map
from ..storage.publishing import read_committed
from ..storage.store import Store, is_inside
from .files import (
    ALL_ROLES,
    BASE_FILE,
    BYTE_OF,
    CONFIG_FILE,
    OLDER_FILES,
    SENTENCEPIECE_FILE,
    SETTINGS_FILES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_FILE,
    TOKENIZER_FILES,
    BrokenTokenizerError,
    Json,
    TokenizerFiles,
    flatten,
    isolating_split,
    read_file,
)
from .patterns import GPT2_PATTERN, to_oniguruma
from .reference import library_errors

logger = logging.getLogger(__name__)
_USUAL_FILES = {*TOKENIZER_FILES, *SETTINGS_FILES, *OLDER_FILES, TEMPLATE_FILE}
_MANIFEST = TrainingManifest.file_name
_BRACKETED = re.compile(r"<.+>|\[.+\]")  # how special tokens are spelled
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_FILE_SUFFIXES = (".json", ".model")


def find_files(name: str | os.PathLike[str], cache_dir: str | None = None, flag: str = "name") -> TokenizerFiles:
    """Read a tokenizer from a path, a URL or, if `name` is a str, a Hub id. Messages call the name `flag`."""
    if not isinstance(name, str | os.PathLike) or not name:
        raise TokenmillError(f"{flag} must be a folder, a {TOKENIZER_FILE} or a Hub id, not {name!r:.60}.")
    location = locate(name, flag)
    if isinstance(location, str):
        copy = copy_to_cache(location, flag)
        files = find_files(copy, cache_dir, flag)
        url = parent(location) if files.folder and copy.is_file() else location
        return replace(files, name=shown(url).rstrip("/"))
    path = location.absolute()
    if os.path.isfile(path):
        return _read_folder(str(path.parent), path.parent, cache_dir, flag) if _stands_for_folder(path) else _lone(path)
    may_be_hub_id = isinstance(name, str) and _HUB_ID.fullmatch(name) and not name.endswith(_FILE_SUFFIXES)
    if may_be_hub_id and not os.path.exists(path):
        return _read_folder(str(name), download(str(name), cache_dir, flag), cache_dir, flag)
    return _read_folder(str(path), path, cache_dir, flag)


def _stands_for_folder(path: Path) -> bool:
    """Return whether the folder's tokenizer is the one that this file holds."""
    if path.name in (SENTENCEPIECE_FILE, "vocab.json", "merges.txt"):
        return not path.with_name(TOKENIZER_FILE).exists()
    return path.name == TOKENIZER_FILE


def _lone(path: Path) -> TokenizerFiles:
    content = read_file(path)
    if is_sentencepiece(content):
        return TokenizerFiles(str(path), None, from_sentencepiece(str(path), content))
    refuse_tiktoken_ranks(str(path), content)
    return TokenizerFiles(str(path), None, from_version_2(str(path), content))


def _read_folder(name: str, folder: Path, cache_dir: str | None, flag: str) -> TokenizerFiles:
    templates = [f"{TEMPLATE_FOLDER}/{each.name}" for each in sorted(folder.glob(f"{TEMPLATE_FOLDER}/*.jinja"))]
    wanted = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, *templates]
    contents = {each: read_file(folder / each) for each in wanted if os.path.lexists(folder / each)}
    if TOKENIZER_FILE not in contents:
        contents = _convert(TokenizerFiles(name, folder, contents), folder, cache_dir, flag) | contents
    rewritten = from_version_2(name, contents.pop(TOKENIZER_FILE))
    contents = rewritten | contents
    contents[TOKENIZER_FILE] = with_settings_tokens(TokenizerFiles(name, folder, contents))
    return TokenizerFiles(name, folder, contents)


def _convert(files: TokenizerFiles, folder: Path, cache_dir: str | None, flag: str) -> dict[str, bytes]:
    if (folder / SENTENCEPIECE_FILE).is_file():
        refuse_tiktoken_ranks(str(folder / SENTENCEPIECE_FILE), read_file(folder / SENTENCEPIECE_FILE))
    if not (folder / "training.json").exists():  # one of ours that has lost the file is damaged, not older
        if "tokenizer_class" in files.read_settings(CONFIG_FILE) or "model_type" in files.read_settings("config.json"):
            return {TOKENIZER_FILE: from_class(files.name, cache_dir)}
        if (folder / SENTENCEPIECE_FILE).is_file():
            return from_sentencepiece(files.name, read_file(folder / SENTENCEPIECE_FILE))
        if (folder / "vocab.json").is_file() and (folder / "merges.txt").is_file():
            add_prefix_space = files.read_settings(CONFIG_FILE).get("add_prefix_space") is True
            return {TOKENIZER_FILE: from_vocab_and_merges(folder, add_prefix_space=add_prefix_space)}
    raise TokenmillError(
        f"There is no {TOKENIZER_FILE} in {folder}. Train a tokenizer into that folder first, "
        f"or pass {flag} with a folder, a tokenizer.json, a SentencePiece model or a Hub id."
    )


def download(repository: str, cache_dir: str | None, flag: str) -> Path:
    """Fetch a tokenizer's files, and return their folder in the Hub's cache. Only a 404 means that one is absent."""
    from huggingface_hub import constants, errors

    fetch = functools.partial(_fetch, repository, cache_dir=cache_dir)
    try:
        names = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, "vocab.json", "merges.txt"]
        paths = dict(zip(names, thread_map(fetch, names), strict=True))
        if paths[TOKENIZER_FILE] is None:
            paths |= zip(OLDER_FILES, thread_map(fetch, OLDER_FILES), strict=True)
        folders = [path.parent for path in paths.values() if path]
        if paths[TEMPLATE_FILE] and not constants.HF_HUB_OFFLINE:
            for name in _other_templates(repository):
                fetch(name)
    except Exception as error:  # the client lets its HTTP library's own errors through
        cause = "is gated" if isinstance(error, errors.GatedRepoError) else "could not be fetched from the Hub"
        raise TokenmillError(
            f"{flag} {repository} is no local path, and {cause} ({type(error).__name__}). "
            "Check the name and the network; for a private or gated model, run `hf auth login`; "
            "to go by the cache alone, set HF_HUB_OFFLINE=1."
        ) from None
    if not folders:
        raise TokenmillError(
            f"{flag} {repository} is no local path, and the Hub has no such tokenizer. Check the name."
        )
    return folders[0]


def _other_templates(repository: str) -> list[str]:
    """List the named chat templates. A machine that cannot reach the Hub goes on with those in its cache."""
    from huggingface_hub import list_repo_tree

    try:
        return [entry.path for entry in list_repo_tree(repository, TEMPLATE_FOLDER) if entry.path.endswith(".jinja")]
    except Exception as error:
        if not _is_not_found(error):
            logger.warning("The Hub did not list %s of %s, so only cached ones are used.", TEMPLATE_FOLDER, repository)
        return []


def _is_not_found(error: BaseException | None) -> bool:
    return getattr(getattr(error, "response", None), "status_code", None) == 404


def _fetch(repository: str, name: str, cache_dir: str | None) -> Path | None:
    from huggingface_hub import constants, errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name, cache_dir=cache_dir))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # the fetch failed, and the cache lacks the file
        if _is_not_found(error.__cause__):
            return None  # a mirror's, which lacks the header that the client looks for
        if try_to_load_from_cache(repository, name, cache_dir) is not None:
            return None  # no path, or the download would have used it: the cache knows that the Hub has none
        # Offline, the user vouches for a cache that other tools filled. The file that names the EOS must be known.
        if constants.HF_HUB_OFFLINE and name != CONFIG_FILE:
            return None
        raise


def copy_to_cache(url: str, flag: str) -> Path:
    """Copy a folder or a file into the user's cache, and return the copy. A usual file comes with its neighbours."""
    try:
        given = Store(url).pinned()
        info = given.info()
        is_file = info is not None and not info.is_folder
        name = given.name if is_file else ""
        contents = {name: given.read_bytes("")} if is_file else {}
        is_signed = shown(url) != url  # for that one file
        if not is_file or (name in _USUAL_FILES and not is_signed):
            contents |= read_committed(given.parent if is_file else given, _MANIFEST, _read_files)
    except FileNotFoundError:
        contents = {}
    if not contents:
        raise TokenmillError(
            f"There is no tokenizer at {shown(url)}. Train one into that folder first, or pass {flag} with another."
        )
    digests = {each: hashlib.sha256(content).hexdigest() for each, content in sorted(contents.items())}
    copy = cache_home() / "tokenizers" / fingerprint(digests)[:32]
    try:
        for each, content in contents.items():
            cached_file(copy / each, operator.methodcaller("write", content), digests[each])
    except OSError as error:
        raise TokenmillError(
            f"{shown(url)} cannot be copied to {copy} ({error.strerror}). Set XDG_CACHE_HOME."
        ) from None
    return copy / name


def _read_files(folder: Store) -> dict[str, bytes]:
    def read(name: str) -> bytes | None:
        try:
            return folder.read_bytes(name)
        except FileNotFoundError:
            return None

    folder = folder.snapshot()
    manifest = TrainingManifest.read(folder)
    names = {*_USUAL_FILES, BASE_FILE, _MANIFEST}
    names.update(manifest.checksums() if manifest else ())
    if not is_web(str(folder)):
        names.update(name for name in folder.files() if name.startswith(f"{TEMPLATE_FOLDER}/") and is_inside(name))
    found = zip(names, thread_map(read, names), strict=True)
    return {name: content for name, content in found if content is not None}


def is_sentencepiece(content: bytes) -> bool:
    """Return whether this is a SentencePiece model: a protocol buffer that starts with its first piece."""
    return content[:1] == content[2:3] == b"\n" and not content.lstrip().startswith(b"{")


def refuse_tiktoken_ranks(name: str, content: bytes) -> None:
    """Say what to pass in place of a tiktoken ranks file, whose lines are a token in base64 and its rank."""
    if re.match(rb"([A-Za-z0-9+/=]+ \d+\r?\n){2}", content):
        raise TokenmillError(
            f"{name} is a tiktoken ranks file, which holds neither the split pattern nor the special tokens. "
            f"Pass the model's {TOKENIZER_FILE}, or the folder or Hub id that has it."
        )


def from_version_2(name: str, content: bytes) -> dict[str, bytes]:
    """Rewrite a tokenizer.json that tokenizers 1.0 saved for 0.23, with any roles as settings. Others are kept."""
    try:
        if bytes(msgspec.json.decode(content, type=dict[str, msgspec.Raw]).get("version", b"")) != b'"2.0"':
            return {TOKENIZER_FILE: content}
    except msgspec.DecodeError:  # loading it will say so
        return {TOKENIZER_FILE: content}
    config = msgspec.json.decode(content)
    roles = config.pop("role_to_token", None)
    try:
        steps = [_with_old_patterns(step) for step in flatten(config.get("pre_tokenizer"))]
        steps = _old_pre_tokenizers(
            config.pop("piece_normalizer", None) or {}, steps, config["model"].pop("byte_level", False)
        )
        config |= {"version": "1.0", "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps} if steps else None}
        config |= {stage: _with_old_patterns(config.get(stage)) for stage in ("normalizer", "decoder")}
        config["post_processor"] = config.get("post_processor") and _old_template(config)
        converted = tokenizers.Tokenizer.from_buffer(msgspec.json.encode(config)).to_str().encode()
    except Exception as error:  # which is all that the library raises
        raise BrokenTokenizerError(
            f"{name} was saved by tokenizers 1.0, and has a part that 0.23 cannot run ({error}). "
            f"Pass the {TOKENIZER_FILE} that it was made from."
        ) from None
    return {TOKENIZER_FILE: converted} | ({CONFIG_FILE: json.dumps(roles).encode()} if roles else {})


def _old_pre_tokenizers(piece_normalizer: Json, steps: list[Json], is_byte_level: bool) -> list[Json]:
    """Put back the Metaspace or ByteLevel that version 2 takes apart."""
    kind = piece_normalizer.get("type")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
    if is_byte_level:
        is_gpt2 = steps[-1:] == [isolating_split(GPT2_PATTERN)]
        steps = [*steps[: len(steps) - is_gpt2], byte_level | {"use_regex": is_gpt2}]
    if kind == "Metaspace":
        scheme = {"replacement": piece_normalizer["replacement"], "prepend_scheme": piece_normalizer["prepend"]}
        at_any_space = [{"type": "WhitespaceSplit"}] * (piece_normalizer["whitespace_match"] == "any_unicode")
        return [*at_any_space, {"type": "Metaspace", **scheme, "split": False}, *steps]
    if kind == "PrefixSpace" and is_byte_level and len(steps) == 1:
        return [steps[0] | {"add_prefix_space": True}]
    if kind:
        raise ValueError(f"{kind} before these steps")
    return steps


def _with_old_patterns(value: Any) -> Any:
    """Write each regex as a string in Oniguruma's syntax, and spell out what version 2 leaves out of a Split."""
    if isinstance(value, list):
        return list(map(_with_old_patterns, value))
    if not isinstance(value, dict):
        return value
    if isinstance(regex := value.get("Regex"), dict):
        return {"Regex": regex["pattern"] if regex["syntax"] == "oniguruma" else to_oniguruma(regex["pattern"])}
    defaults = isolating_split("") if value.get("type") == "Split" else {}
    return defaults | {key: _with_old_patterns(each) for key, each in value.items()}


def _old_template(config: Json) -> Json:
    """Name the post-processor's ids by their tokens."""
    vocab = config["model"]["vocab"]
    tokens = (
        {i: token for token, i in vocab.items()} if isinstance(vocab, dict) else dict(enumerate(t for t, _ in vocab))
    )
    tokens |= {token["id"]: token["content"] for token in config.get("added_tokens", ())}
    template: Json = {"type": "TemplateProcessing", "single": [], "pair": [], "special_tokens": {}}
    for key in ("single", "pair"):
        for piece in config["post_processor"][key]:
            type_id = piece.get("type_id", 0)
            template[key] += [{"Sequence": {"id": piece["seq"], "type_id": type_id}}] if "seq" in piece else []
            for token_id in piece.get("ids", ()):
                token = tokens[token_id]
                template[key].append({"SpecialToken": {"id": token, "type_id": type_id}})
                template["special_tokens"][token] = {"id": token, "ids": [token_id], "tokens": [token]}
    return template


def from_sentencepiece(name: str, content: bytes) -> dict[str, bytes]:
    """Convert a SentencePiece model by its own settings, so that the files give SentencePiece's ids."""
    from transformers import TokenizersBackend

    if not is_sentencepiece(content):
        raise BrokenTokenizerError(f"{name} has no SentencePiece model. Pass the tokenizer's {TOKENIZER_FILE}.")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, SENTENCEPIECE_FILE).write_bytes(content)
        converted = _through_transformers(name, TokenizersBackend, folder)
    roles = {role: token for role in ("bos_token", "eos_token", "unk_token") if (token := getattr(converted, role))}
    return {TOKENIZER_FILE: converted.backend_tokenizer.to_str().encode(), CONFIG_FILE: json.dumps(roles).encode()}


def from_class(name: str, cache_dir: str | None) -> bytes:
    """Build tokenizer.json from older files, such as vocab.txt, whose settings name a transformers class."""
    from transformers import AutoTokenizer

    converted = _through_transformers(name, AutoTokenizer, name, cache_dir=cache_dir, trust_remote_code=False)
    return str(converted.backend_tokenizer.to_str()).encode()


def _through_transformers(name: str, kind: Any, location: str, **options: Any) -> Any:
    try:
        converted = kind.from_pretrained(location, **options)
        backend = converted.backend_tokenizer
    except Exception as error:
        cause = " ".join(str(error).split())[:200]
        raise BrokenTokenizerError(
            f"{name} has no {TOKENIZER_FILE}, and transformers cannot build one ({cause}). "
            "Pass a tokenizer that has that file."
        ) from None
    if backend.get_vocab_size() <= len(backend.get_added_tokens_decoder()):
        raise BrokenTokenizerError(f"{name} has no {TOKENIZER_FILE} and no vocabulary. Check the name.")
    return converted


def from_vocab_and_merges(folder: Path, *, add_prefix_space: bool) -> bytes:
    """Build tokenizer.json with GPT-2's pipeline. Bracketed tokens that no merge makes are special."""
    problem = f"vocab.json and merges.txt in {folder} are not a usable tokenizer"
    with library_errors(problem, "Fetch them again.", BrokenTokenizerError):
        vocab, merges = tokenizers.models.BPE.read_file(str(folder / "vocab.json"), str(folder / "merges.txt"))
        tokenizer = tokenizers.ByteLevelBPETokenizer(vocab, merges, add_prefix_space=add_prefix_space)
    made = {left + right for left, right in merges}
    if "Ġ" not in vocab or not BYTE_OF.keys() >= set("".join(made)) or "a</w>" in vocab.keys() - made:
        raise BrokenTokenizerError(f"vocab.json in {folder} is not byte-level BPE. Pass a {TOKENIZER_FILE}.")
    unmade = sorted(vocab.keys() - made, key=vocab.__getitem__)
    tokenizer.add_special_tokens(list(filter(_BRACKETED.fullmatch, unmade)))
    return str(tokenizer.to_str()).encode()


def with_settings_tokens(files: TokenizerFiles) -> bytes:
    """Return tokenizer.json with the tokens that only the settings beside it add, or unchanged if none do.

    They get the next free ids, in the order in which transformers adds them.
    """
    stored = files.contents[TOKENIZER_FILE]
    try:
        listed = msgspec.convert(files.read_steps().get("added_tokens", []), list[Json])
        known = {str(token.get("content")) for token in listed}
        wanted = _settings_tokens(files)
    except (msgspec.DecodeError, BrokenTokenizerError):  # whatever needs the broken file will say so
        return stored
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise BrokenTokenizerError(
            f"The settings of {files.name} list an added token that cannot be read ({error}). Mend {CONFIG_FILE}."
        ) from None
    new = []
    for token in wanted:
        if token.content not in known:
            known.add(token.content)
            new.append(token)
    if not new:
        return stored
    with library_errors(f"{files.name} is not a usable tokenizer", "Train or fetch it again.", BrokenTokenizerError):
        tokenizer = tokenizers.Tokenizer.from_buffer(files.tokenizer_json)
    # An ordinary token, such as a newline, may have a role and still be ordinary text.
    new = [token for token in new if not token.special or not _is_ordinary(token.content, tokenizer)]
    if not new:
        return stored
    tokenizer.add_tokens(new)
    logger.info("The settings of %s add %d token(s), such as %r.", files.name, len(new), new[0].content)
    return str(tokenizer.to_str()).encode()


def _is_ordinary(content: str, tokenizer: tokenizers.Tokenizer) -> bool:
    return tokenizer.token_to_id(content) is not None and not _BRACKETED.fullmatch(content)


def _settings_tokens(files: TokenizerFiles) -> list[tokenizers.AddedToken]:
    """Return the settings' tokens: those listed by id, then those with a role, then other special ones."""
    settings = files.read_settings(CONFIG_FILE)
    if "added_tokens_decoder" not in settings:
        settings |= files.read_settings("special_tokens_map.json")
    keys = dict.fromkeys([*ALL_ROLES, *(key for key in settings if key.endswith("_token"))])
    roles = [settings[key] for key in keys if isinstance(settings.get(key), str | dict)]
    others = settings.get("extra_special_tokens") or settings.get("additional_special_tokens") or []
    entries = [*roles, *(others.values() if isinstance(others, dict) else others)]
    special = [_added_token(entry, special=True) for entry in entries]
    names = {token.content for token in special}
    by_id = {int(token_id): entry for token_id, entry in (settings.get("added_tokens_decoder") or {}).items()}
    if "added_tokens_decoder" not in settings:
        older = files.read_settings("added_tokens.json")
        by_id = {token_id: {"content": content, "special": content in names} for content, token_id in older.items()}
    has_role = {token.content for token in special[: len(roles)]}
    listed = [_added_token(by_id[each], special=by_id[each]["content"] in has_role) for each in sorted(by_id)]
    if files.folder and (files.folder / "training.json").exists():
        special = special[len(roles) :]  # training gave each role a token, so one that has none is a slip
    return [token for token in (*listed, *special) if token.content]


def _added_token(entry: str | Json, *, special: bool) -> tokenizers.AddedToken:
    if isinstance(entry, str):
        return tokenizers.AddedToken(entry, special=special)
    flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
    return tokenizers.AddedToken(entry["content"], **flags | {"special": special or flags.get("special", False)})
