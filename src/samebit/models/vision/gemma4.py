"""The encoder of Gemma 4. It keeps an image's shape, and scales it to a budget of positions."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PositiveInt, model_validator

from samebit.backends.base import Floats, Tensor, VisionOps
from samebit.models.base import Weights
from samebit.models.layers.norm import RMSNorm
from samebit.models.rope import PlainRope
from samebit.models.vision.base import (
    Json,
    Projector,
    Side,
    Size,
    Tiling,
    Tower,
    VisionConfig,
    attend,
    averaged,
    section,
)

_MOST_TOKENS = 1120


class Gemma4VisionConfig(VisionConfig):
    """Its `layer_norm_eps` is the checkpoint's `rms_norm_eps`."""

    placeholder = image_token = "<|image|>"
    options = ("max_soft_tokens",)

    hidden_size: PositiveInt = 768
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 16
    num_attention_heads: PositiveInt = 12
    head_dim: int = Field(64, gt=0, le=1024, multiple_of=4)
    patch_size: Side = 16
    merge_size: Side = 3
    position_embedding_size: PositiveInt = 10240
    rope_theta: float = Field(100.0, gt=1)
    attention_bias: Literal[False] = False
    use_clipped_linears: bool = False
    standardize: bool = False
    resample: Literal[1, 2, 3] = 3
    do_normalize: bool = False
    max_soft_tokens: Literal[70, 140, 280, 560, 1120] = 280

    @classmethod
    def fields_in(cls, config: Json, processor: Json) -> Json:
        vision, text = section(config, "vision_config"), section(config, "text_config")
        if vision.get("num_key_value_heads", 12) != vision.get("num_attention_heads", 12):
            raise ValueError("num_key_value_heads must be num_attention_heads")
        if text.get("pad_token_id", 0) != 0:
            raise ValueError("pad_token_id must be 0")
        return {
            "image_mean": (0, 0, 0),
            "image_std": (1, 1, 1),
            **processor,
            **vision | section(vision, "rope_parameters"),
            "merge_size": vision.get("pooling_kernel_size", 3),
            "layer_norm_eps": vision.get("rms_norm_eps", 1e-6),
            "hidden_act": vision.get("hidden_activation", "gelu_pytorch_tanh"),
            "is_two_way": text.get("use_bidirectional_attention") == "vision",
        }

    @model_validator(mode="after")
    def _check_positions(self) -> Self:
        if self.position_embedding_size < self.max_soft_tokens * self.merge_size:
            raise ValueError("position_embedding_size is too small for max_soft_tokens")
        return self

    @property
    def longest_uncut(self) -> int:
        return _MOST_TOKENS if self.is_two_way else 0

    def tiling(self, height: int, width: int) -> Tiling:
        unit, budget = self.patch_size * self.merge_size, self.max_soft_tokens
        scale = math.sqrt(budget * unit**2 / (height * width))
        rows, columns = (math.floor(scale * side / unit) for side in (height, width))
        if not rows:
            rows, columns = 1, min(width // height, budget)
        elif not columns:
            rows, columns = min(height // width, budget), 1
        return Tiling([(rows * unit, columns * unit)], ["<|image>", "<image|>"])


class _ClippedLinear:
    """A linear layer that may clip its input and its output, as it did in training."""

    def __init__(self, weights: Weights, name: str, outputs: int, inputs: int, clips: bool) -> None:
        self.layer = weights.linear(f"{name}.linear", outputs, inputs, bias=False)
        self.limits = {
            side: [weights.vector(f"{name}.{side}_{end}", 1) for end in ("min", "max")]
            for side in ("input", "output") * clips
        }

    def __call__(self, ops: VisionOps, x: Tensor) -> Tensor:
        (product,) = ops.linear(self._clipped(ops, x, "input"), self.layer)
        return self._clipped(ops, product, "output")

    def _clipped(self, ops: VisionOps, x: Tensor, side: str) -> Tensor:
        return ops.clamp(x, *(own.item() for own in self.limits[side])) if self.limits else x


class _Layer:
    """A Gemma layer. One half of a head turns with a patch's column, and the other with its row."""

    def __init__(self, config: Gemma4VisionConfig, weights: Weights, name: str) -> None:
        size, inner, self.head_dim = config.hidden_size, config.intermediate_size, config.head_dim
        heads, self.epsilon = config.num_attention_heads * self.head_dim, config.layer_norm_eps
        shapes = {
            **{f"self_attn.{own}": (heads, size) for own in "qkv"},
            "self_attn.o": (size, heads),
            **dict.fromkeys(("mlp.gate", "mlp.up"), (inner, size)),
            "mlp.down": (size, inner),
        }
        *self.qkv, self.output, self.gate, self.up, self.down = (
            _ClippedLinear(weights, f"{name}.{own}_proj", *shape, config.use_clipped_linears)
            for own, shape in shapes.items()
        )
        self.norms = [
            RMSNorm(weights, f"{name}.{own}_layernorm", size, self.epsilon)
            for own in ("input", "post_attention", "pre_feedforward", "post_feedforward")
        ]
        self.head_norms = [
            RMSNorm(weights, f"{name}.self_attn.{own}_norm", self.head_dim, self.epsilon)
            for own in "qk"
        ]
        half = self.head_dim // 2
        plain = PlainRope(rope_type="default", rope_theta=config.rope_theta).rotary(half)
        self.rotaries = [
            plain._replace(axes=(axis,) * len(plain.turns), first=first)
            for axis, first in ((2, 0), (1, half))
        ]

    def __call__(self, ops: VisionOps, x: Tensor) -> Tensor:
        normed, size = self.norms[0](ops, x), self.head_dim
        *turned, values = (layer(ops, normed) for layer in self.qkv)
        turned = [norm(ops, own) for norm, own in zip(self.head_norms, turned, strict=True)]
        for rotary in self.rotaries:
            turned = [ops.rope(own, rotary, size) for own in turned]
        values = ops.norm("rms_norm", values, np.ones(size, np.float32), self.epsilon)
        queries = ops.scale(turned[0], math.sqrt(size))  # its scores are not scaled down
        attended = self.output(ops, attend(ops, x, (queries, turned[1], values), size))
        x = ops.elementwise("add", x, self.norms[1](ops, attended))
        normed = self.norms[2](ops, x)
        inner = ops.elementwise("geglu", self.gate(ops, normed), self.up(ops, normed))
        return ops.elementwise("add", x, self.norms[3](ops, self.down(ops, inner)))


class Gemma4Tower(Tower[Gemma4VisionConfig]):
    """It projects the mean of a position's patches."""

    config_class = Gemma4VisionConfig

    def __init__(self, config: Gemma4VisionConfig, weights: Weights, text_size: int) -> None:
        super().__init__(config, weights, text_size)
        size, name = config.hidden_size, "vision.patch_embedder"
        self.patch_embedding = weights.linear(
            f"{name}.input_proj", size, 3 * config.patch_size**2, bias=False, is_gate=True
        )
        self.positions = weights.vector(
            f"{name}.position_embedding_table", 2, config.position_embedding_size, size
        )
        self.layers = [
            _Layer(config, weights, f"vision.encoder.layers.{index}")
            for index in range(config.num_hidden_layers)
        ]
        names = ("bias", "scale") * config.standardize
        self.standard = [weights.vector(f"vision.std_{own}", size) for own in names]
        name = "projector.embedding_projection"
        self.projection = weights.linear(name, text_size, size, bias=False, is_gate=True)
        self.projectors = [Projector(len(self.layers), self._pooled, self._project)]

    def levels(self) -> Floats:
        return 2 * (super().levels() - np.float32(0.5))

    def flattened(self, patches: Floats) -> Floats:
        return patches.transpose(0, 2, 3, 1).reshape(len(patches), -1)

    def position_embeddings(self, y: NDArray[Any], x: NDArray[Any], size: Size) -> Floats:
        return np.asarray(self.positions[0, x] + self.positions[1, y])

    def _pooled(self, states: Floats) -> Floats:
        pooled = averaged(states) * np.float32(math.sqrt(self.config.hidden_size))
        return (pooled - self.standard[0]) * self.standard[1] if self.standard else pooled

    def _project(self, ops: VisionOps, x: Tensor) -> Tensor:
        ones = np.ones(self.config.hidden_size, np.float32)
        return ops.linear(
            ops.norm("rms_norm", x, ones, self.config.layer_norm_eps), self.projection
        )[0]
