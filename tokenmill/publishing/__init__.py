"""A trained tokenizer for others to use: on the Hub, and in tiktoken."""
