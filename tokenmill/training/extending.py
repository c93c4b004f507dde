"""The tokenizer that `extend_tokenizer` names, and its files once it has more merges."""

import json
import shutil
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.implementations.base_tokenizer import BaseTokenizer

from ..arguments.scripts import TrainArguments, output_folder
from ..arguments.vocabulary import Vocabulary
from ..errors import TokenmillError
from ..storage.files import fingerprint, sha256_of, write_json
from ..tokenizer.building import Merges, save_tokenizer, transformers_config
from ..tokenizer.loading import CONFIG_FILE, load_tokenizer
from ..tokenizer.recognise import Json, NotNativeError, recognise
from .counting import Cutting

NEW_TOKENS_FILE = "new_tokens.json"
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates/*.jinja")
# What a saved config may hold of the machine that it came from, or of code that it would have run.
_LOCAL_SETTINGS = ("name_or_path", "auto_map", "is_local", "local_files_only", "backend")
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")


class Base:
    """Creating one checks that the tokenizer can be extended as asked."""

    def __init__(self, arguments: TrainArguments, vocabularies: list[Vocabulary]) -> None:
        name, folder, self._cache_dir = arguments.extend_tokenizer, output_folder(arguments), arguments.cache_dir
        self.tokenizer = base = load_tokenizer(name, folder, arguments.cache_dir, "--extend_tokenizer")
        try:
            pipeline = recognise(base.config)
        except NotNativeError as reason:
            raise TokenmillError(
                f"--extend_tokenizer {name} cannot be extended: {reason}. "
                "Pass a byte-level BPE tokenizer with the gpt2, cl100k or o200k pattern, such as GPT-2's."
            ) from None
        if base.folder and base.folder.resolve() == folder.resolve():
            raise TokenmillError(f"--extend_tokenizer {name} would be overwritten. Choose another --output_dir.")
        if (smallest := min(vocabulary.vocab_size for vocabulary in vocabularies)) <= base.vocab_size:
            raise TokenmillError(
                f"A vocabulary of {smallest:,} adds nothing to the {base.vocab_size:,} ids of {name}. "
                "--vocab_size and --sweep_vocab_sizes count the old ids too, so raise them."
            )
        for role, token in vocabularies[0].roles.items():
            if token not in base.vocab:
                raise TokenmillError(f"--{role} {token!r} is not in the vocabulary of {name}. Pass one that is.")
        added = base.config["added_tokens"]
        self.cutting = Cutting(pipeline, added if any(not token["special"] for token in added) else [])
        self.added_tokens = [token["content"] for token in added]
        # On loading, the library numbers an added token that the model lacks after the model's last id.
        self.model = base.config["model"] | {"vocab": base.vocab}
        self._templates = [path for pattern in _TEMPLATES if base.folder for path in sorted(base.folder.glob(pattern))]

    @property
    def identity(self) -> str:
        base = self.tokenizer
        return fingerprint(
            [base.sha256, base.roles, base.read_settings(CONFIG_FILE), [*map(sha256_of, self._templates)]]
        )

    def save_extended(self, merges: Merges, vocabulary: Vocabulary, folder: Path) -> None:
        base, vocab, spellings = self.tokenizer, dict(self.model["vocab"]), dict[int, list[int]]()
        for new, (left, right) in enumerate(merges, base.vocab_size):
            vocab[left + right] = new
            spellings[new] = [old for half in (left, right) for old in spellings.get(vocab[half], [vocab[half]])]
        model = self.model | {"vocab": vocab, "merges": self.model["merges"] + merges}
        config: Json = json.loads(Tokenizer.from_buffer(base.serialized).to_str()) | {"model": model}
        save_tokenizer(BaseTokenizer(Tokenizer.from_str(json.dumps(config))), self._settings(vocabulary), folder)
        for template in self._templates:
            copy = folder / template.relative_to(base.folder or "")
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(template, copy)
        new_tokens = {"format_version": 1, "base_vocab_size": base.vocab_size, "new_tokens": spellings}
        write_json(folder / NEW_TOKENS_FILE, new_tokens)

    def _settings(self, vocabulary: Vocabulary) -> Json:
        base = self.tokenizer
        stored = base.read_settings(CONFIG_FILE)
        kept = {key: value for key, value in stored.items() if key not in _LOCAL_SETTINGS and not key.endswith("_file")}
        named = base.read_settings("special_tokens_map.json") | stored
        roles = {role: named[role] for role in _ROLES if named.get(role)}
        roles = {role: token["content"] if isinstance(token, dict) else token for role, token in roles.items()}
        if stored.get("tokenizer_class", base.read_settings("config.json")) not in ("PreTrainedTokenizerFast", {}):
            roles = self._class_roles() | roles
        kept.pop("extra_special_tokens", None)  # transformers 5's name for the additional ones
        return kept | transformers_config(
            base.config, base.roles | roles | vocabulary.roles, vocabulary.model_max_length
        )

    def _class_roles(self) -> dict[str, str]:
        """Many tokenizers leave some roles to their transformers class, which the new files do not name."""
        from transformers import AutoTokenizer

        try:
            loaded = AutoTokenizer.from_pretrained(
                self.tokenizer.name, cache_dir=self._cache_dir, trust_remote_code=False
            )
        except (OSError, ValueError):  # it needs remote code, so its files are all that we go by
            return {}
        return {role: token for role in _ROLES if (token := getattr(loaded, role)) in self.tokenizer.vocab}
