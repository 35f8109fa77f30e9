"""Granite 3: Llama with constant factors on its embeddings, scores, residuals and logits."""

from collections.abc import Sequence

from pydantic import Field

from samebit.backends.base import CacheLayer, Ops, Tensor
from samebit.models.base import GgufTraits, Weights
from samebit.models.config import ExpertsConfig, Factor
from samebit.models.layers.attention import Attention
from samebit.models.layers.decoder import Decoder, DecoderLayer, FeedForward
from samebit.models.layers.experts import SparseMLP
from samebit.models.layers.mlp import GatedMLP
from samebit.models.llama import LlamaConfig

_GGUF_FIELDS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}


class GraniteConfig(LlamaConfig):
    """The `config.json` of a dense Granite model."""

    architecture = "GraniteForCausalLM"
    model_type = "granite"

    attention_multiplier: Factor = 1.0
    embedding_multiplier: Factor = 1.0
    residual_multiplier: Factor = 1.0
    logits_scaling: Factor = 1.0


class GraniteMoeConfig(GraniteConfig, ExpertsConfig):
    """The `config.json` of a Granite mixture of experts."""

    architecture = "GraniteMoeForCausalLM"
    model_type = "granitemoe"

    mlp_bias: bool = Field(False, exclude=True)  # transformers does not read it


class GraniteLayer(DecoderLayer):
    """A layer whose blocks are scaled before they join the residual stream."""

    multiplier: float

    def add(self, ops: Ops, x: Tensor, update: Tensor) -> Tensor:
        return super().add(ops, x, ops.scale(update, self.multiplier))


class Granite(Decoder[GraniteConfig]):
    """The dense Granite model family."""

    config_class = GraniteConfig
    gguf = GgufTraits(interleaves_rope=True, config_fields=_GGUF_FIELDS)

    def make_layer(
        self, config: GraniteConfig, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        attention = Attention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.rotary,
            scale=config.attention_multiplier,
            qkv_bias=config.attention_bias,
            output_bias=config.attention_bias,
        )
        mlp: FeedForward
        if isinstance(config, GraniteMoeConfig):
            mlp = SparseMLP(weights, f"{name}.mlp", config.expert_shape)
        else:
            mlp = GatedMLP(config, weights, f"{name}.mlp", bias=config.mlp_bias)
        layer = GraniteLayer(config, weights, name, attention, mlp)
        layer.multiplier = config.residual_multiplier
        return layer

    def embed(self, ops: Ops) -> Tensor:
        """As in transformers, prompt embeddings are scaled too."""
        return ops.scale(super().embed(ops), self.config.embedding_multiplier)

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        """The logits are scaled by way of the head's input."""
        return ops.scale(super().__call__(ops, caches), 1 / self.config.logits_scaling)


class GraniteMoe(Granite):
    """The Granite family of mixtures of experts."""

    config_class = GraniteMoeConfig
    gguf = GgufTraits(
        interleaves_rope=True,
        config_fields=_GGUF_FIELDS
        | {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"},
    )
