"""These are the names of a Hugging Face tokenizer's files."""

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SETTINGS_FILES = (CONFIG_FILE, "special_tokens_map.json", "added_tokens.json", "config.json")
SENTENCEPIECE_FILE = "tokenizer.model"
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
# What training writes.
TOKENIZER_FILES = (TOKENIZER_FILE, "vocab.json", "merges.txt", CONFIG_FILE)
# What it adds where it adapts another tokenizer.
NEW_TOKENS_FILE = "new_tokens.json"
OLD_IDS_FILE = "old_ids.json"
BASE_FILE = f"base/{TOKENIZER_FILE}"
# What a tokenizer.json can be built from, beside vocab.json and merges.txt.
OLDER_FILES = (SENTENCEPIECE_FILE, "spiece.model", "sentencepiece.bpe.model", "vocab.txt")
