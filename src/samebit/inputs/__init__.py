"""Supplied embeddings: reading them from what callers and clients send."""
