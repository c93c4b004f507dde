"""Upload a tokenizer's own files and a card. Nothing else in its folder leaves the machine."""

import contextlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from .. import __version__
from ..corpus.source import DatasetSplit, Source
from ..errors import TokenmillError, printable
from ..storage.manifests import SWEEP_FOLDER, TrainingManifest
from ..storage.store import Store
from ..tokenizer.files import (
    BASE_FILE,
    NEW_TOKENS_FILE,
    OLD_IDS_FILE,
    OLDER_FILES,
    TEMPLATE_FILE,
    TEMPLATE_FOLDER,
    TOKENIZER_FILES,
)
from ..tokenizer.samples import text_with_other_ids
from .tiktoken import TIKTOKEN_FILES

logger = logging.getLogger(__name__)
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."
MARK = "<!-- Written by tokenmill, which replaces this file on each upload. -->"
_SAMPLING = ("max_train_bytes", "max_document_chars", "max_documents", "val_fraction", "split_seed", "seed")
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")
# Every file that a loader takes for a part of a repository's tokenizer.
_TOKENIZER_PARTS = {
    *(*TOKENIZER_FILES, *OLDER_FILES, *TIKTOKEN_FILES, NEW_TOKENS_FILE, OLD_IDS_FILE, TEMPLATE_FILE),
    *("special_tokens_map.json", "added_tokens.json", "chat_template.json", "tekken.json", "tiktoken.model"),
}


class Repository:
    """This is a repository on the Hub. Creating one checks the name and the credentials, and changes nothing."""

    def __init__(self, name: str, *, private: bool | None, overwrite: bool) -> None:
        """With `private` unset, a new repository is private, and one that exists stays as it is."""
        from huggingface_hub import HfApi, errors, get_token, utils

        self._private = private is not False
        self._overwrite = overwrite
        self._api = HfApi()
        try:
            utils.validate_repo_id(name)  # type: ignore[attr-defined]
        except errors.HFValidationError:
            raise TokenmillError(f"{name!r} is no valid repository name. Pass --hub_model_id USER/NAME.") from None
        if get_token() is None:
            raise TokenmillError(f"--push_to_hub needs credentials, and there are none. {LOG_IN}")
        with _explained("--push_to_hub cannot log in to the Hub", "Check the network and HF_ENDPOINT."):
            user = self._api.whoami()
            self.name = name if "/" in name else f"{user['name']}/{name}"
            is_public = self._api.repo_exists(self.name) and not self._api.model_info(self.name).private
        if user.get("auth", {}).get("accessToken", {}).get("role") == "read":
            raise TokenmillError(f"--push_to_hub was given a read-only token. {LOG_IN}")
        owners = [user["name"], *(organization["name"] for organization in user.get("orgs", ()))]
        if self.name.partition("/")[0].lower() not in map(str.lower, owners):
            raise TokenmillError(f"This login cannot write to {name}. Start --hub_model_id with {' or '.join(owners)}.")
        if is_public and private:
            raise TokenmillError(
                f"--hub_private_repo was passed, but {self.name} exists and is public. "
                "Make it private on the Hub, or choose another --hub_model_id."
            )
        if is_public:
            logger.info("%s exists and is public, so the tokenizer will be public too.", self.name)

    def upload(self, folder: Store, manifest: TrainingManifest, sources: Sequence[Source]) -> str:
        """Put the tokenizer in place of the repository's, in one commit. Returns the repository's address."""
        from huggingface_hub import CommitOperationAdd, CommitOperationDelete

        names = [name for name in manifest.files if not name.startswith((f"{SWEEP_FOLDER}/", BASE_FILE))]
        files = {name: folder.read_bytes(name) for name in names}
        safe = f"The tokenizer is safe in {folder}"
        with _explained(f"The upload to {self.name} failed", f"{safe}; run the same command to try the upload again."):
            url = self._api.create_repo(self.name, private=self._private, exist_ok=True)
            present = self._api.list_repo_files(self.name)
            parts = [name for name in present if name in _TOKENIZER_PARTS or name.startswith(f"{TEMPLATE_FOLDER}/")]
            if "config.json" in present and _changes_ids(self._read("config.json"), files):
                raise TokenmillError(
                    f"Beside the config.json of {self.name}, transformers would not give this tokenizer's ids. "
                    f"{safe}. Choose another --hub_model_id."
                )
            differing = (name for name in parts if name not in files or self._read(name) != files[name])
            if not self._overwrite and (other := next(differing, None)):
                raise TokenmillError(
                    f"{self.name} holds another tokenizer: its {other} differs. {safe}. "
                    "Pass --overwrite_output_dir to replace that one, or choose another --hub_model_id."
                )
            # A repository that holds a model has a card of its own, which must not be lost.
            has_own_card = "README.md" in present and MARK.encode() not in self._read("README.md")
            if has_own_card:
                logger.info("%s has its own README.md, so the card goes to TOKENIZER.md.", self.name)
            files["TOKENIZER.md" if has_own_card else "README.md"] = write_card(self.name, manifest, sources).encode()
            added = [CommitOperationAdd(name, content) for name, content in files.items()]
            stale = [CommitOperationDelete(name) for name in parts if name not in files]
            self._api.create_commit(self.name, [*added, *stale], commit_message="Upload tokenizer")
        return str(url)

    def _read(self, name: str) -> bytes:
        return Path(self._api.hf_hub_download(self.name, name)).read_bytes()


def _changes_ids(model_config: bytes, files: dict[str, bytes]) -> bool:
    """Return whether AutoTokenizer gives other ids beside a model's config.json, as it does for some model types."""
    with tempfile.TemporaryDirectory() as folder:
        for name, content in (files | {"config.json": model_config}).items():
            Store(Path(folder)).write_bytes(name, content)
        return text_with_other_ids(Path(folder)) is not None


@contextlib.contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except TokenmillError:
        raise
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise TokenmillError(f"{problem} ({cause}). {f'{LOG_IN} ' * (status in (401, 403))}{remedy}") from error


def _text(text: str) -> str:
    """Escape text as character references, which no Markdown reader takes for syntax."""
    return re.sub(r"[^A-Za-z0-9 ,/.-]", lambda match: f"&#{ord(match.group())};", printable(text))


def _hub_id(name: str | None) -> str | None:
    return name if name and _HUB_ID.fullmatch(name) and not os.path.lexists(name) else None


def write_card(repository: str, manifest: TrainingManifest, sources: Sequence[Source]) -> str:
    """Return the card that goes to the Hub with a tokenizer. It names no local path, and quotes no text."""
    from jinja2 import Environment

    environment = Environment(trim_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _text, "hub_id": _hub_id, "json": json.dumps, "number": "{:,}".format}
    settings = manifest.vocabulary | {name: manifest.arguments[name] for name in _SAMPLING}
    return environment.from_string(Path(__file__).with_name("card.md.jinja").read_text("utf-8")).render(
        manifest=manifest,
        repository=repository,
        datasets={each.name: _hub_id(each.train.name) for each in sources if isinstance(each.train, DatasetSplit)},
        settings={name: value for name, value in settings.items() if value not in (None, [], {})},
        mark=MARK,
        version=__version__,
    )
