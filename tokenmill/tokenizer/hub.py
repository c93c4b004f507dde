"""Fetch a tokenizer's files from the Hugging Face Hub. Only the Hub's own "not found" means that a file is absent."""

import logging
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, errors, hf_hub_download, list_repo_tree
from huggingface_hub import try_to_load_from_cache as look_in_cache

from ..errors import TokenmillError
from .names import CONFIG_FILE, OLDER_FILES, SETTINGS_FILES, TEMPLATE_FILE, TEMPLATE_FOLDER, TOKENIZER_FILE

logger = logging.getLogger(__name__)


def download(repository: str, cache_dir: str | None, flag: str) -> Path:
    """Returns the folder in the Hub's cache that holds the files."""
    try:
        names = [TOKENIZER_FILE, *SETTINGS_FILES, TEMPLATE_FILE, "vocab.json", "merges.txt"]
        paths = {name: _fetch(repository, name, cache_dir) for name in names}
        if paths[TOKENIZER_FILE] is None:
            paths |= {name: _fetch(repository, name, cache_dir) for name in OLDER_FILES}
        folders = [path.parent for path in paths.values() if path]
        if paths[TEMPLATE_FILE] and not constants.HF_HUB_OFFLINE:
            for name in _other_templates(repository):
                _fetch(repository, name, cache_dir)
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
    """They change no id, so a machine that cannot reach the Hub goes on with those in its cache."""
    try:
        return [entry.path for entry in list_repo_tree(repository, TEMPLATE_FOLDER) if entry.path.endswith(".jinja")]
    except Exception as error:
        if not _is_not_found(error):
            logger.warning("The Hub did not list %s of %s, so only cached ones are used.", TEMPLATE_FOLDER, repository)
        return []


def _is_not_found(error: BaseException | None) -> bool:
    return isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404


def _fetch(repository: str, name: str, cache_dir: str | None) -> Path | None:
    try:
        return Path(hf_hub_download(repository, name, cache_dir=cache_dir))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # the fetch failed, and the cache lacks the file
        if _is_not_found(error.__cause__):
            return None  # a mirror's, which lacks the header that the client looks for
        if look_in_cache(repository, name, cache_dir) is _CACHED_NO_EXIST:
            return None
        # Offline, the user vouches for a cache that other tools filled. The file that names the EOS must be known.
        if constants.HF_HUB_OFFLINE and name != CONFIG_FILE:
            return None
        raise
