"""Chooses seeds for requests that do not give one."""

import hashlib
import json
import secrets

# A reply carries its seed, and JavaScript clients read JSON integers as float64.
SEED_BITS = 53


def fresh_seed() -> int:
    return secrets.randbits(SEED_BITS)


def derived_seed(engine_seed: int, source: int | str | list[object]) -> int:
    """Derives a seed from the engine's seed and a request's name, prompt or repeat count."""
    digest = hashlib.sha256(json.dumps(["seed", engine_seed, source]).encode()).digest()
    return int.from_bytes(digest[:8]) >> (64 - SEED_BITS)


def repeated_seed(first: int, repeats: int) -> int:
    """Returns the seed of a prompt that has come so many times before."""
    return derived_seed(first, repeats) if repeats else first
