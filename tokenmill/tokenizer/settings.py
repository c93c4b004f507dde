"""Read the roles of special tokens from tokenizer_config.json, and write that file."""

from collections.abc import Mapping

from .files import CONFIG_FILE, Json, TokenizerFiles, flatten
from .vocabulary import USUAL_NAMES

ALL_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
# What a saved config may hold of the machine that it came from, or of code that it would have run.
_LOCAL_SETTINGS = ("name_or_path", "auto_map", "is_local", "local_files_only", "backend")


def named_roles(files: TokenizerFiles) -> dict[str, str]:
    """Return the roles that the settings spell out: {"eos_token": "</s>", ...}."""
    settings = files.read_settings("special_tokens_map.json") | files.read_settings(CONFIG_FILE)
    named = {role: settings[role] for role in ALL_ROLES if settings.get(role)}
    return {role: str(token.get("content") if isinstance(token, dict) else token) for role, token in named.items()}


def find_roles(files: TokenizerFiles, special_ids: Mapping[str, int]) -> dict[str, str]:
    """Return the roles that the settings spell out, or else those that the special tokens' usual names suggest."""
    named = named_roles(files)
    roles = {role: named[role] for role in USUAL_NAMES if role in named}
    if roles and "tokenizer_class" in files.read_settings(CONFIG_FILE):
        return roles
    # GPT-2 and RoBERTa leave their roles to their transformers class; the model's config has the ids.
    model = files.read_settings("config.json")
    for role, names in USUAL_NAMES.items():
        candidates = [token for token, token_id in special_ids.items() if token_id == model.get(f"{role}_id")]
        candidates += [name for name in names if name in special_ids]
        if candidates:
            roles.setdefault(role, candidates[0])
    if len(special_ids) == 1:
        roles.setdefault("eos_token", next(iter(special_ids)))
    return roles


def portable_settings(files: TokenizerFiles) -> Json:
    """Return what a copy of the tokenizer keeps of its tokenizer_config.json, such as the chat template."""
    stored = files.read_settings(CONFIG_FILE)
    kept = {key: value for key, value in stored.items() if key not in _LOCAL_SETTINGS and not key.endswith("_file")}
    if not isinstance(kept.get("extra_special_tokens"), dict):
        kept.pop("extra_special_tokens", None)  # as a list, it is transformers 5's name for the additional ones
    return kept


def transformers_config(config: Json, roles: Mapping[str, str], max_length: int | None = None) -> Json:
    """Return a tokenizer_config.json under which transformers 4 and 5 both use tokenizer.json as it stands.

    The GPT-2 classes rebuild the pre-tokenizer, and transformers 4 lacks the class name that 5 would save.
    """
    special = [token["content"] for token in config["added_tokens"] if token["special"]]
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "add_prefix_space": any(step.get("add_prefix_space") for step in flatten(config["pre_tokenizer"])),
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
        **roles,
        "additional_special_tokens": [token for token in special if token not in roles.values()],
        **({"model_max_length": max_length} if max_length else {}),
    }
