"""What a tokenizer is like, beyond being right: figures, advice, and the page that shows them."""
