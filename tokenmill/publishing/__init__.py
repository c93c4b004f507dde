"""Publish a trained tokenizer for others to use: on the Hub, and in tiktoken."""
