"""Documents -> word counts -> merges -> tokenizer files."""
