"""The digest of a model's weights, which its fingerprint covers.

Each slab is hashed apart. Ranks that read only their own slabs thus arrive at the digest of one
process that reads them all, and it covers exactly the bytes that were loaded.
"""

import hashlib
import json
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from samebit.errors import ModelError
from samebit.loading.checkpoint import StoredTensor

Digests: TypeAlias = dict[str, dict[int, str]]  # by tensor, and by a slab's first row


def slab_digest(tensor: StoredTensor, treatment: object, slab: NDArray[np.uint8]) -> str:
    digest = hashlib.sha256(json.dumps([tensor.dtype, tensor.shape, treatment]).encode())
    digest.update(slab.data)
    return digest.hexdigest()


def whole_digest(*shares: Digests) -> str:
    """It ignores how the tensors were dealt among files or ranks."""
    whole: Digests = {}
    for share in shares:
        for name, slabs in share.items():
            known = whole.setdefault(name, {})
            if any(known.setdefault(first, digest) != digest for first, digest in slabs.items()):
                raise ModelError(f"The ranks have different checkpoints: {name} is not the same.")
    return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()
