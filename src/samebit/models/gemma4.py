"""Gemma 4: Gemma 3 with wider global heads, shared caches, per-layer inputs and maybe experts."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar, Literal, Self

import numpy as np
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from samebit.backends.base import AttentionSpec, CacheLayer, Ops, Routing, Tensor
from samebit.errors import ModelError
from samebit.models.base import GgufTraits, Heads, Weights
from samebit.models.config import ExpertCount, ExpertShape, Window, Wrapper
from samebit.models.gemma3 import GGUF_MODULES, GemmaConfig, GemmaLayer
from samebit.models.layers.decoder import Decoder, DecoderLayer
from samebit.models.layers.experts import Experts
from samebit.models.layers.mlp import GatedMLP
from samebit.models.layers.norm import RMSNorm

_GLOBAL_KEYS = {"head_dim": "global_head_dim", "num_key_value_heads": "num_global_key_value_heads"}


class Gemma4Config(GemmaConfig):
    """The `config.json` of a Gemma 4 model, or its `text_config`."""

    architecture = "Gemma4ForCausalLM"
    model_type = "gemma4_text"
    wrappers = (Wrapper("gemma4", "Gemma4ForConditionalGeneration"),)
    aliases: ClassVar = {"expert_intermediate_size": "moe_intermediate_size"}

    vocab_size: int = Field(262144, gt=0, le=2**22)
    num_hidden_layers: PositiveInt = 30
    sliding_window: Window = 512
    global_head_dim: int = Field(512, gt=0, le=1024, multiple_of=2)
    num_global_key_value_heads: PositiveInt | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False
    use_bidirectional_attention: Literal["vision"] | None = Field(None, exclude=True)
    vocab_size_per_layer_input: PositiveInt | None = Field(None, exclude=True)
    hidden_size_per_layer_input: NonNegativeInt = 256
    enable_moe_block: bool = False
    num_experts: ExpertCount | None = None
    top_k_experts: ExpertCount | None = None
    moe_intermediate_size: PositiveInt | None = None

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """transformers saves the global layers' sizes in `per_layer_config`, once for each."""
        given = super().respelled(given)
        if given.get("rope_parameters") is None and given.get("rope_scaling") is None:
            given["rope_parameters"] = {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        layers, kinds = given.get("per_layer_config"), given.get("layer_types")
        if not isinstance(layers, dict) or not isinstance(kinds, list):
            return given
        own: Any = next(iter(layers.values()), {})
        full = [str(index) for index, kind in enumerate(kinds) if kind == "full_attention"]
        found = {str(index).lstrip("0") or "0": sizes for index, sizes in layers.items()}
        is_usual = isinstance(own, dict) and own.keys() <= _GLOBAL_KEYS.keys()
        if is_usual and found == dict.fromkeys(full if own else (), own):
            del given["per_layer_config"]
            sizes = {"head_dim": given.get("head_dim", 256), "num_key_value_heads": None} | own
            given |= {_GLOBAL_KEYS[key]: size for key, size in sizes.items()}
        return given

    @property
    def rope_head_dim(self) -> int:
        return self.global_head_dim

    @property
    def takes_embeddings(self) -> bool:
        return not self.hidden_size_per_layer_input

    @property
    def first_shared_layer(self) -> int:
        return self.num_hidden_layers - self.num_kv_shared_layers

    @cached_property
    def expert_shape(self) -> ExpertShape | None:
        count, chosen, inner = self.num_experts, self.top_k_experts, self.moe_intermediate_size
        if not self.enable_moe_block:
            return None
        if not (count and chosen and inner):
            raise ValueError("experts need num_experts, top_k_experts and moe_intermediate_size")
        return ExpertShape(count, chosen, self.hidden_size, inner)

    def slides_by_default(self, index: int) -> bool:
        return (index + 1) % 6 != 0

    def window(self, index: int) -> int | None:
        """The last layer never has one."""
        return super().window(index) if index < self.num_hidden_layers - 1 else None

    def attention_spec(self, index: int) -> AttentionSpec:
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        if window := self.window(index):
            return AttentionSpec(heads, kv_heads, self.head_dim, window, scale=1.0, is_two_way=True)
        if self.attention_k_eq_v:
            kv_heads = self.num_global_key_value_heads or kv_heads
        return AttentionSpec(heads, kv_heads, self.global_head_dim, scale=1.0)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.num_attention_heads % (self.num_global_key_value_heads or 1):
            raise ValueError("num_attention_heads must be a multiple of num_global_key_value_heads")
        has_other_vocabulary = self.vocab_size_per_layer_input not in (None, self.vocab_size)
        if self.hidden_size_per_layer_input and has_other_vocabulary:
            raise ValueError("vocab_size_per_layer_input must be vocab_size")
        if self.first_shared_layer < 1:
            raise ValueError("num_kv_shared_layers must be below num_hidden_layers")
        _ = self.expert_shape
        return self


class Gemma4Attention:
    """Attention with normed queries, keys and values. A late layer reads an earlier one's cache."""

    def __init__(self, config: Gemma4Config, weights: Weights, name: str, index: int) -> None:
        self.spec = spec = config.attention_spec(index)
        hidden, size, bias = config.hidden_size, spec.head_dim, config.attention_bias
        q_size, kv_size = spec.num_heads * size, spec.num_kv_heads * size
        q, kv = Heads("query", spec), Heads("kv", spec)
        self.in_proj = [weights.linear(f"{name}.q_proj", q_size, hidden, bias=bias, heads=q)]
        self.o_proj = weights.linear(f"{name}.o_proj", hidden, q_size, bias=bias)
        self.q_norm = RMSNorm(weights, f"{name}.q_norm", size, config.rms_norm_eps)
        self.rotary = config.local_rotary if spec.window else config.rotary
        if index >= config.first_shared_layer:
            weights.skip(f"{name}.k_", f"{name}.v_")
            return
        self.k_norm = RMSNorm(weights, f"{name}.k_norm", size, config.rms_norm_eps)
        self.in_proj += (
            weights.linear(f"{name}.{own}_proj", kv_size, hidden, bias=bias, heads=kv)
            for own in ("k" if config.attention_k_eq_v and not spec.window else "kv")
        )

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        size, keys, values = self.spec.head_dim, None, None
        queries, *own = ops.linear(x, *self.in_proj)
        queries = ops.rope(self.q_norm(ops, queries), self.rotary, size)
        if own:
            keys = ops.rope(self.k_norm(ops, own[0]), self.rotary, size)
            values = ops.norm("rms_norm", own[-1], np.ones(size, np.float32), self.k_norm.epsilon)
        (out,) = ops.linear(ops.attention(queries, keys, values, cache, self.spec), self.o_proj)
        return out


class ParallelExperts:
    """A mixture of experts that runs beside a layer's MLP, with norms of its own."""

    def __init__(self, weights: Weights, name: str, shape: ExpertShape, epsilon: float) -> None:
        self.experts = Experts(weights, f"{name}.mlp", shape, activation="geglu")
        self.router_gain = weights.vector(f"{name}.router.scale", shape.hidden)
        scales = weights.vector(f"{name}.router.per_expert_scale", shape.number)
        self.routing = Routing(shape.chosen, scales=scales)
        self.after_mlp, self.before, self.after = (
            RMSNorm(weights, f"{name}.{side}_feedforward_layernorm_{number}", shape.hidden, epsilon)
            for side, number in (("post", 1), ("pre", 2), ("post", 2))
        )

    def __call__(self, ops: Ops, x: Tensor, dense: Tensor) -> Tensor:
        normed = ops.norm("rms_norm", x, self.router_gain, self.before.epsilon)
        routed_by = ops.scale(normed, 1 / math.sqrt(len(self.router_gain)))
        sparse = self.experts(ops, self.before(ops, x), routed_by, self.routing)
        return ops.elementwise("add", self.after_mlp(ops, dense), self.after(ops, sparse))


class Gemma4Layer(GemmaLayer):
    """A Gemma layer that may have experts, and may take an input of its own for each token."""

    def __init__(self, config: Gemma4Config, weights: Weights, name: str, index: int) -> None:
        hidden, own, epsilon = (
            config.hidden_size,
            config.hidden_size_per_layer_input,
            config.rms_norm_eps,
        )
        is_wide = config.use_double_wide_mlp and index >= config.first_shared_layer
        inner = config.intermediate_size * (2 if is_wide else 1)
        mlp = GatedMLP(config, weights, f"{name}.mlp", inner=inner, activation="geglu")
        attention = Gemma4Attention(config, weights, f"{name}.self_attn", index)
        super().__init__(config, weights, name, attention, mlp, RMSNorm)
        shape = config.expert_shape
        self.experts = ParallelExperts(weights, name, shape, epsilon) if shape else None
        self.scalar = weights.vector(f"{name}.layer_scalar", 1)
        if own:
            self.gate = weights.linear(f"{name}.per_layer_input_gate", own, hidden, bias=False)
            self.projection = weights.linear(
                f"{name}.per_layer_projection", hidden, own, bias=False
            )
            self.after_input = RMSNorm(
                weights, f"{name}.post_per_layer_input_norm", hidden, epsilon
            )

    def feed_forward(self, ops: Ops, x: Tensor) -> Tensor:
        dense = super().feed_forward(ops, x)
        return self.experts(ops, x, dense) if self.experts else dense

    def finish(self, ops: Ops, x: Tensor, own_input: Tensor | None) -> Tensor:
        if own_input is not None:
            gated = ops.elementwise("geglu", ops.linear(x, self.gate)[0], own_input)
            x = self.add(ops, x, self.after_input(ops, *ops.linear(gated, self.projection)))
        return ops.scale(x, float(self.scalar[0]))


class PerLayerInputs:
    """Gives each layer a small input for each token, from a second table and from the embedding."""

    def __init__(self, config: Gemma4Config, weights: Weights) -> None:
        self.size, self.hidden = config.hidden_size_per_layer_input, config.hidden_size
        self.width = config.num_hidden_layers * self.size
        name = "model.embed_tokens_per_layer.weight"
        self.table = weights.matrix(name, config.vocab_size, self.width)
        name = "model.per_layer_model_projection"
        self.projection = weights.linear(name, self.width, self.hidden, bias=False)
        name = "model.per_layer_projection_norm"
        self.norm = RMSNorm(weights, name, self.size, config.rms_norm_eps)

    def __call__(self, ops: Ops, x: Tensor) -> Tensor:
        """Returns all layers' inputs, side by side."""
        projected = ops.scale(ops.linear(x, self.projection)[0], 1 / math.sqrt(self.hidden))
        looked_up = ops.embed(self.table, math.sqrt(self.size))
        return ops.scale(
            ops.elementwise("add", self.norm(ops, projected), looked_up), math.sqrt(0.5)
        )

    def of_layer(self, ops: Ops, inputs: Tensor, index: int) -> Tensor:
        return ops.columns(inputs, range(index * self.size, (index + 1) * self.size), self.width)


class Gemma4(Decoder[Gemma4Config]):
    """The Gemma 4 model family."""

    config_class = Gemma4Config
    gguf = GgufTraits(
        architecture="gemma4",
        stop_tokens=("<eos>", "<turn|>"),
        config_fields={
            "final_logit_softcapping": "final_logit_softcapping",
            "rope.freq_base_swa": "rope_local_base_freq",
            "attention.shared_kv_layers": "num_kv_shared_layers",
            "embedding_length_per_layer_input": "hidden_size_per_layer_input",
            "expert_count": "num_experts",
            "expert_used_count": "top_k_experts",
            "expert_feed_forward_length": "moe_intermediate_size",
        },
        modules=GGUF_MODULES
        | {
            "per_layer_token_embd": "model.embed_tokens_per_layer",
            "per_layer_model_proj": "model.per_layer_model_projection",
            "per_layer_proj_norm": "model.per_layer_projection_norm",
            "inp_gate": "per_layer_input_gate",
            "proj": "per_layer_projection",
            "post_norm": "post_per_layer_input_norm",
            "layer_output_scale.weight": "layer_scalar",
            "ffn_gate_inp.scale": "router.scale",
            "ffn_down_exps.scale": "router.per_expert_scale",
            "post_ffw_norm_1": "post_feedforward_layernorm_1",
            "post_ffw_norm_2": "post_feedforward_layernorm_2",
            "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
        },
    )

    def __init__(self, config: Gemma4Config, weights: Weights) -> None:
        super().__init__(config, weights)
        self.logit_cap = config.final_logit_softcapping
        self.inputs = (
            PerLayerInputs(config, weights) if config.hidden_size_per_layer_input else None
        )
        own = self.cache_specs[: config.first_shared_layer]
        last = {spec: index for index, spec in enumerate(own)}
        if not last.keys() >= set(self.cache_specs):
            raise ModelError("num_kv_shared_layers leaves a type of layer without any cache.")
        self._cache_indexes = [
            *range(len(own)),
            *map(last.__getitem__, self.cache_specs[len(own) :]),
        ]
        self.cache_specs = own

    def make_layer(
        self, config: Gemma4Config, weights: Weights, name: str, index: int
    ) -> DecoderLayer:
        return Gemma4Layer(config, weights, name, index)

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        x = ops.embed(self.embed_tokens, math.sqrt(self.config.hidden_size))
        x = self.with_images(ops, x, 0)
        inputs = self.inputs and self.inputs(ops, x)
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, Gemma4Layer)
            x = layer(ops, x, caches[self._cache_indexes[index]])
            x = layer.finish(ops, x, self.inputs and self.inputs.of_layer(ops, inputs, index))
        return self.norm(ops, x)
