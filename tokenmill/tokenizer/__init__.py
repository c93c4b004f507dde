"""Tokenizers as the reference defines them: building, loading, and recognising those that run natively."""
