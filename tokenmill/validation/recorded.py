"""How token files were encoded, from their meta.json and their copy of the tokenizer."""

from ..conversations.spec import Chat
from ..conversations.template import find_template
from ..encoding.spec import Encoding, Packing
from ..errors import TokenmillError
from ..formats.reading import TokenFolder
from ..storage.manifests import TokenManifest
from ..storage.store import is_inside
from ..tokenizer.files import TokenizerFiles
from ..tokenizer.names import TOKENIZER_FILE


def recorded_encoding(stored: TokenFolder) -> Encoding:
    manifest = stored.manifest
    return Encoding(
        tokenizer_sha256=manifest.tokenizer_sha256,
        parse_special_tokens=manifest.parse_special_tokens,
        delimiters=manifest.delimiters,
        dtype=manifest.dtype,
        hash_seed=manifest.split_seed if manifest.val_fraction else None,
        chat=Chat(template=find_template(copied_settings(stored)), loss_on=manifest.loss_on)
        if manifest.loss_on
        else None,
        packing=_packing(manifest),
    )


def holds_its_template(stored: TokenFolder) -> bool:
    try:
        return bool(find_template(copied_settings(stored)))
    except TokenmillError:
        return False


def copied_settings(stored: TokenFolder) -> TokenizerFiles:
    """The files of the tokenizer's copy that are as they were written, but for the large one."""
    folder = stored.folder
    listed = [file for file in stored.manifest.tokenizer_files if file.path != TOKENIZER_FILE and is_inside(file.path)]
    names = [file.path for file in listed if folder.is_file(file.path) and folder.sha256(file.path) == file.sha256]
    return TokenizerFiles(str(folder), None, {name: folder.read_bytes(name) for name in names})


def _packing(manifest: TokenManifest) -> Packing | None:
    if manifest.packing is None:
        return None
    actions = {each.is_conversations: each.overlong.action for each in manifest.sources.values() if each.overlong}
    return Packing(
        length=manifest.packing.length,
        overlong_text=actions.get(False, "split"),
        overlong_conversations=actions.get(True, "drop"),
    )
