"""Gemma 3: five windowed layers in six, GELU, and a norm on each side of every block."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from samebit.backends.base import CacheLayer, Ops, Rotary, Tensor
from samebit.models.base import GgufTraits, Weights
from samebit.models.config import AlwaysSlidingConfig, DecoderConfig, Factor, Wrapper
from samebit.models.layers.attention import NormedAttention
from samebit.models.layers.decoder import Decoder, DecoderLayer, FeedForward, Mixer
from samebit.models.layers.mlp import GatedMLP
from samebit.models.layers.norm import RMSNorm, ZeroCenteredRMSNorm
from samebit.models.rope import PlainRope, RopeSettings

GGUF_MODULES = {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}


class GemmaConfig(AlwaysSlidingConfig):
    """What Gemma 3 and 4 share. `rope_parameters` is for the layers without a window."""

    default_rope_theta = 1_000_000.0

    hidden_size: PositiveInt = 2304
    intermediate_size: PositiveInt = 9216
    num_attention_heads: PositiveInt = 8
    num_key_value_heads: PositiveInt = 4
    head_dim: int = Field(256, gt=0, le=1024, multiple_of=2)
    max_position_embeddings: PositiveInt = 131072
    tie_word_embeddings: bool = True
    hidden_act: Annotated[Any, Field(exclude=True)] = None  # transformers reads the next one
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: bool = False
    final_logit_softcapping: Factor | None = None
    local_rope_parameters: RopeSettings = PlainRope(rope_type="default")

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Takes apart RoPE's settings by layer type, or their older spelling."""
        given = super().respelled(given)
        if (theta := given.pop("rope_local_base_freq", None)) is not None:
            given["local_rope_parameters"] = {"rope_type": "default", "rope_theta": theta}
        rope = given.get("rope_parameters")
        if isinstance(rope, dict) and rope.keys() <= {"full_attention", "sliding_attention"}:
            given["rope_parameters"] = rope.get("full_attention")
            if isinstance(local := rope.get("sliding_attention"), dict):
                earlier = given.get("local_rope_parameters") or {"rope_type": "default"}
                given["local_rope_parameters"] = earlier | local
        return given

    @model_validator(mode="after")
    def _check_local_rope(self) -> Self:
        self.local_rope_parameters.check(self.head_dim, may_be_partial=False)
        return self

    @cached_property
    def local_rotary(self) -> Rotary:
        return self.local_rope_parameters.rotary(self.head_dim)


class Gemma3Config(GemmaConfig):
    """The `config.json` of a Gemma 3 model, or its `text_config`."""

    architecture = "Gemma3ForCausalLM"
    model_type = "gemma3_text"
    wrappers = (Wrapper("gemma3", "Gemma3ForConditionalGeneration"),)

    vocab_size: int = Field(262208, gt=0, le=2**22)
    num_hidden_layers: PositiveInt = 26
    query_pre_attn_scalar: Factor = 256
    sliding_window_pattern: PositiveInt = 6
    attn_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] = False

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % self.sliding_window_pattern != 0


class GemmaLayer(DecoderLayer):
    """A residual block whose attention and MLP each have a norm before and after them."""

    mlp_norm_name = "pre_feedforward_layernorm"

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        name: str,
        attention: Mixer,
        mlp: FeedForward,
        norm_class: type[RMSNorm],
    ) -> None:
        super().__init__(config, weights, name, attention, mlp, norm_class)
        self.after_attention, self.after_mlp = (
            norm_class(
                weights, f"{name}.post_{own}_layernorm", config.hidden_size, config.rms_norm_eps
            )
            for own in ("attention", "feedforward")
        )

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        attended = self.attention(ops, self.attention_norm(ops, x), cache)
        x = self.add(ops, x, self.after_attention(ops, attended))
        return self.add(ops, x, self.after_mlp(ops, self.feed_forward(ops, x)))

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        return self.mlp(ops, self.mlp_norm(ops, x))


class Gemma3(Decoder[Gemma3Config]):
    """The Gemma 3 model family."""

    config_class = Gemma3Config
    gguf = GgufTraits(
        architecture="gemma3",
        stop_tokens=("<eos>", "<end_of_turn>"),
        adds_one_to_norms=True,
        config_fields={
            "final_logit_softcapping": "final_logit_softcapping",
            "rope.freq_base_swa": "rope_local_base_freq",
        },
        modules=GGUF_MODULES,
    )
    norm_class = ZeroCenteredRMSNorm

    def __init__(self, config: Gemma3Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.logit_cap = config.final_logit_softcapping

    def make_layer(
        self, config: Gemma3Config, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        window = config.window(index)
        attention = NormedAttention(
            config,
            weights,
            f"{name}.self_attn",
            rotary=config.local_rotary if window else config.rotary,
            window=window,
            scale=1 / math.sqrt(config.query_pre_attn_scalar),
            bias=config.attention_bias,
            norm_class=self.norm_class,
        )
        attention.spec = attention.spec._replace(is_two_way=True)
        mlp = GatedMLP(config, weights, f"{name}.mlp", activation="geglu")
        return GemmaLayer(config, weights, name, attention, mlp, self.norm_class)

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embed_tokens, math.sqrt(self.config.hidden_size))
