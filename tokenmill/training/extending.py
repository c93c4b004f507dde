"""The tokenizer that `extend_tokenizer` names, and its files once it has more merges."""

import json
from pathlib import Path

import tokenizers
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..errors import TokenmillError
from ..storage.folder import Folder
from ..tokenizer.building import Merges, save_tokenizer
from ..tokenizer.files import Json
from ..tokenizer.names import CONFIG_FILE, TOKENIZER_FILE
from ..tokenizer.recognise import NotNativeError, recognise
from ..tokenizer.settings import ALL_ROLES, named_roles, portable_settings, transformers_config
from ..tokenizer.tokenizer import Tokenizer
from ..tokenizer.vocabulary import Vocabulary

NEW_TOKENS_FILE = "new_tokens.json"


class Base:
    """Creating one checks that the tokenizer can be extended as asked."""

    def __init__(self, name: str, vocabularies: list[Vocabulary], output_dir: Path, *, cache_dir: str | None) -> None:
        self._cache_dir = cache_dir
        self.tokenizer = base = Tokenizer.from_pretrained(name, cache_dir=self._cache_dir, flag="--extend_tokenizer")
        try:
            if not recognise(base.config).yields_bytes:
                raise NotNativeError("its model does not start from bytes")
        except NotNativeError as reason:
            raise TokenmillError(
                f"--extend_tokenizer {name} cannot be extended: {reason}. "
                "Pass a byte-level BPE tokenizer that runs natively, such as GPT-2's."
            ) from None
        if base.folder and base.folder.resolve() == output_dir.resolve():
            raise TokenmillError(f"--extend_tokenizer {name} would be overwritten. Choose another --output_dir.")
        smallest = min(vocabulary.vocab_size for vocabulary in vocabularies)
        if smallest <= base.vocab_size:
            raise TokenmillError(
                f"A vocabulary of {smallest:,} adds nothing to the {base.vocab_size:,} ids of {name}. "
                "--vocab_size and --sweep_vocab_sizes count the old ids too, so raise them."
            )
        for role, token in vocabularies[0].roles.items():
            if token not in base.vocab:
                raise TokenmillError(f"--{role} {token!r} is not in the vocabulary of {name}. Pass one that is.")
        self.added_tokens = [token["content"] for token in base.config["added_tokens"]]
        # On loading, the library numbers an added token that the model lacks after the model's last id.
        self.model = base.config["model"] | {"vocab": base.vocab}

    def save_extended(self, merges: Merges, vocabulary: Vocabulary, folder: Path) -> None:
        """Write the base's files with `merges` appended, and new_tokens.json, which spells each new id in old ones."""
        base = self.tokenizer
        vocab = dict(self.model["vocab"])
        spellings: dict[int, list[int]] = {}
        for new, (left, right) in enumerate(merges, base.vocab_size):
            vocab[left + right] = new
            spellings[new] = [old for half in (left, right) for old in spellings.get(vocab[half], [vocab[half]])]
        # Not `base.config`, which has lost the post-processor and the other settings that encoding ignores.
        config: Json = json.loads(base.files.contents[TOKENIZER_FILE])
        config["model"] = self.model | {"vocab": vocab, "merges": self.model["merges"] + merges}
        extended = BaseTokenizer(tokenizers.Tokenizer.from_str(json.dumps(config)))
        save_tokenizer(extended, self._settings(vocabulary), folder)
        for name, template in base.files.templates.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(template)
        new_tokens = {"format_version": 1, "base_vocab_size": base.vocab_size, "new_tokens": spellings}
        Folder(folder).write_json(NEW_TOKENS_FILE, new_tokens)

    def _settings(self, vocabulary: Vocabulary) -> Json:
        base = self.tokenizer
        stored = base.files.read_settings(CONFIG_FILE)
        roles = named_roles(base.files)
        names_class = stored.get("tokenizer_class", base.files.read_settings("config.json"))
        if names_class and names_class != "PreTrainedTokenizerFast":
            roles = self._class_roles() | roles
        roles = base.roles | roles | vocabulary.roles
        return portable_settings(base.files) | transformers_config(base.config, roles, vocabulary.model_max_length)

    def _class_roles(self) -> dict[str, str]:
        """Many tokenizers leave some roles to their transformers class, which the new files do not name."""
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(
                self.tokenizer.name, cache_dir=self._cache_dir, trust_remote_code=False
            )
        except (OSError, ValueError):  # it needs remote code, so its files are all that we go by
            return {}
        return {role: token for role in ALL_ROLES if (token := getattr(loaded, role)) in self.tokenizer.vocab}
