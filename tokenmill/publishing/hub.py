"""Upload a tokenizer's own files and a card. Nothing else in its folder leaves the machine."""

import contextlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

from ..corpus.spec import Source
from ..errors import TokenmillError
from ..storage.manifests import SWEEP_FOLDER, TrainingManifest
from ..storage.store import Store
from ..tokenizer.names import BASE_FILE
from .card import MARK, write_card

logger = logging.getLogger(__name__)
LOG_IN = "Run `hf auth login`, or set HF_TOKEN, with a token that may write."


class Repository:
    """Creating one checks the name and the credentials, and changes nothing on the Hub."""

    def __init__(self, name: str, *, private: bool) -> None:
        from huggingface_hub import HfApi, errors, get_token, utils

        self._private = private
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

    def upload(self, folder: Store, manifest: TrainingManifest, sources: Sequence[Source]) -> str:
        """Returns the repository's address."""
        from huggingface_hub import CommitOperationAdd

        names = [name for name in manifest.files if not name.startswith((f"{SWEEP_FOLDER}/", BASE_FILE))]
        card = write_card(self.name, manifest, sources).encode()
        retry = f"The tokenizer is safe in {folder}; run the same command to try the upload again."
        with _explained(f"The upload to {self.name} failed", retry):
            url = self._api.create_repo(self.name, private=self._private, exist_ok=True)
            operations = [CommitOperationAdd(name, folder.read_bytes(name)) for name in names]
            operations.append(CommitOperationAdd(self._card_name(), card))
            self._api.create_commit(self.name, operations, commit_message="Upload tokenizer")
        return str(url)

    def _card_name(self) -> str:
        """A repository that holds a model has a card of its own, which must not be lost."""
        if self._api.file_exists(self.name, "README.md"):
            card = Path(self._api.hf_hub_download(self.name, "README.md")).read_bytes()
            if MARK.encode() not in card:
                logger.info("%s has its own README.md, so the card goes to TOKENIZER.md.", self.name)
                return "TOKENIZER.md"
        return "README.md"


@contextlib.contextmanager
def _explained(problem: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the client raises its own errors and those of its HTTP library
        status = getattr(getattr(error, "response", None), "status_code", None)
        cause = f"HTTP {status}" if status else type(error).__name__
        raise TokenmillError(f"{problem} ({cause}). {f'{LOG_IN} ' * (status in (401, 403))}{remedy}") from error
