"""MPNet: RoBERTa without token types, and with a bias on attention scores by distance."""

from typing import Literal

import numpy as np

from samebit.backends.base import Floats
from samebit.models.base import Weights
from samebit.models.config import EncoderConfig
from samebit.models.layers.encoder import AttentionNames, Encoder

_BUCKETS, _REACH = 32, 128


class MPNetConfig(EncoderConfig):
    """The `config.json` of an MPNet model."""

    architecture = "MPNetModel"
    model_type = "mpnet"

    relative_attention_num_buckets: Literal[32] = 32

    @property
    def padding_id(self) -> int:
        return 1


class MPNet(Encoder):
    """The MPNet model family."""

    config_class = MPNetConfig
    attention_names = AttentionNames("attn.q", "attn.k", "attn.v", "attn.o", "LayerNorm")

    def __init__(self, config: MPNetConfig, weights: Weights) -> None:
        super().__init__(config, weights)
        shape = (_BUCKETS, config.num_attention_heads)
        self.biases = weights.vector("encoder.relative_attention_bias.weight", *shape)

    def distance_bias(self) -> Floats:
        return np.ascontiguousarray(self.biases[[*map(_bucket, range(-_REACH, _REACH + 1))]].T)


def _bucket(distance: int) -> int:
    """Each direction has 16: one for each distance below 8, and then two for each doubling."""
    size = abs(distance)
    bucket = size if size < 8 else min(15, (size * size).bit_length() + 1)
    return bucket + 16 * (distance > 0)
