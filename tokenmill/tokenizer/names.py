"""The files of a Hugging Face tokenizer."""

TOKENIZER_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
SETTINGS_FILES = (CONFIG_FILE, "special_tokens_map.json", "config.json")
TEMPLATE_FILE = "chat_template.jinja"
TEMPLATE_FOLDER = "additional_chat_templates"
# What training writes.
TOKENIZER_FILES = (TOKENIZER_FILE, "vocab.json", "merges.txt", CONFIG_FILE)
# What a tokenizer.json can be built from, beside vocab.json and merges.txt.
OLDER_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "vocab.txt", "added_tokens.json")
