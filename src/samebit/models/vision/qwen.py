"""The encoder of Qwen3-VL and Qwen3.5. It reads an image whole, at nearly its own size."""

import math
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from samebit.backends.base import Floats, Rotary, Tensor, VisionOps
from samebit.models.base import Weights
from samebit.models.layers.norm import LayerNorm
from samebit.models.rope import PlainRope
from samebit.models.vision.base import (
    Json,
    Projector,
    Side,
    Size,
    Tiling,
    Tower,
    VisionConfig,
    section,
    side_by_side,
)
from samebit.models.vision.siglip import VisionLayer

_LONGEST_RATIO = 200
_MODULES = ("norm1", "attn.qkv", "attn.proj", "norm2", "mlp.linear_fc1", "mlp.linear_fc2")
_NAMES = {
    "depth": "num_hidden_layers",
    "num_heads": "num_attention_heads",
    "in_channels": "num_channels",
}
_CLIP = {
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}


class QwenVisionConfig(VisionConfig):
    """The pixel limits default to those of the published models, since a GGUF has none."""

    placeholder = image_token = "<|image_pad|>"
    options = ("min_pixels", "max_pixels", "size")
    has_grid_rope = True

    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 4304
    num_hidden_layers: PositiveInt = 27
    num_attention_heads: PositiveInt = 16
    patch_size: Side = 16
    merge_size: Side = 2
    temporal_patch_size: int = Field(2, gt=0, le=16)
    num_position_embeddings: PositiveInt = 2304
    deepstack_visual_indexes: tuple[NonNegativeInt, ...] = ()
    rope_theta: float = Field(10000.0, gt=1)
    resample: Literal[1, 2, 3] = 3
    min_pixels: int = Field(2**16, gt=0, le=2**24)
    max_pixels: int = Field(2**24, gt=0, le=2**26)

    @classmethod
    def fields_in(cls, config: Json, processor: Json) -> Json:
        given = section(config, "vision_config")
        vision = {_NAMES.get(key, key): value for key, value in given.items()}
        is_deep = config["model_type"] == "qwen3_vl"
        deep = given.get("deepstack_visual_indexes", (8, 16, 24)) if is_deep else ()
        limits = {"min_pixels": 56**2, "max_pixels": 1280 * 28**2}
        fields = _limits_in(processor) | dict(processor)
        return {
            **_CLIP | limits | fields | vision | section(given, "rope_parameters"),
            "size": None,
            "merge_size": given.get("spatial_merge_size", 2),
            "deepstack_visual_indexes": deep,
        }

    @model_validator(mode="before")
    @classmethod
    def _without_size(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | _limits_in(given)

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % (4 * self.num_attention_heads):
            raise ValueError("a head needs a multiple of 4 channels")
        if math.isqrt(self.num_position_embeddings) ** 2 != self.num_position_embeddings:
            raise ValueError("num_position_embeddings must be a square")
        if max(self.deepstack_visual_indexes, default=0) >= self.num_hidden_layers:
            raise ValueError("deepstack_visual_indexes names a layer that it lacks")
        return self

    @property
    def parts(self) -> int:
        return 1 + len(self.deepstack_visual_indexes)

    def tiling(self, height: int, width: int) -> Tiling:
        if max(height, width) > _LONGEST_RATIO * min(height, width):
            raise ValueError(f"one side is over {_LONGEST_RATIO} times the other")
        unit, sides = self.patch_size * self.merge_size, (height, width)
        counts = [round(side / unit) for side in sides]
        if (area := math.prod(counts) * unit**2) > self.max_pixels:
            excess = math.sqrt(height * width / self.max_pixels)
            counts = [max(1, math.floor(side / excess / unit)) for side in sides]
        elif area < self.min_pixels:
            lack = math.sqrt(self.min_pixels / (height * width))
            counts = [math.ceil(side * lack / unit) for side in sides]
        return Tiling([(counts[0] * unit, counts[1] * unit)], ["", ""])


def _limits_in(given: Json) -> dict[str, Any]:
    """Reads `size`, which is the newer spelling of the two limits."""
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    if not (size := section(given, "size")).keys() <= {*names, *names.values()}:
        raise ValueError(f"size has only {' and '.join(names)}")
    return {names.get(key, key): value for key, value in size.items()}


class _Merger:
    """A norm and an MLP over the patches of a position."""

    def __init__(
        self, config: QwenVisionConfig, weights: Weights, name: str, normed: int, outputs: int
    ) -> None:
        width = config.hidden_size * config.merge_size**2
        self.norm = LayerNorm(weights, f"{name}.norm", normed, config.layer_norm_eps)
        self.up = weights.linear(f"{name}.linear_fc1", width, width, bias=True, is_gate=True)
        self.down = weights.linear(f"{name}.linear_fc2", outputs, width, bias=True, is_gate=True)

    def __call__(self, ops: VisionOps, x: Tensor) -> Tensor:
        inner = ops.activate("gelu", *ops.linear(self.norm(ops, x), self.up))
        return ops.linear(inner, self.down)[0]


class QwenTower(Tower[QwenVisionConfig]):
    """Qwen3-VL also projects some middle layers, for the text model's first ones (DeepStack)."""

    config_class = QwenVisionConfig

    def __init__(self, config: QwenVisionConfig, weights: Weights, text_size: int) -> None:
        super().__init__(config, weights, text_size)
        size, values = config.hidden_size, 3 * config.temporal_patch_size * config.patch_size**2
        self.patch_embedding = weights.linear(
            "vision.patch_embed.proj", size, values, bias=True, is_gate=True
        )
        self.positions = weights.vector(
            "vision.pos_embed.weight", config.num_position_embeddings, size
        )
        half = size // config.num_attention_heads // 2
        turns = PlainRope(rope_type="default", rope_theta=config.rope_theta).rotary(half).turns
        rotary = Rotary(2 * turns, axes=(*(axis for axis in (1, 2) for _ in turns),))
        self.layers = [
            VisionLayer(config, weights, [f"vision.blocks.{i}.{own}" for own in _MODULES], rotary)
            for i in range(config.num_hidden_layers)
        ]
        merger = _Merger(config, weights, "vision.merger", size, text_size)
        self.projectors = [Projector(len(self.layers), side_by_side, merger)]
        for number, index in sorted(
            enumerate(config.deepstack_visual_indexes), key=lambda own: own[1]
        ):
            name = f"vision.deepstack_merger_list.{number}"
            merger = _Merger(config, weights, name, size * config.merge_size**2, text_size)
            self.projectors.append(Projector(index + 1, side_by_side, merger))

    def flattened(self, patches: Floats) -> Floats:
        """An image is a video whose frames are all alike."""
        frames = np.repeat(patches[:, :, None], self.config.temporal_patch_size, axis=2)
        return frames.reshape(len(patches), -1)

    def position_embeddings(self, y: NDArray[Any], x: NDArray[Any], size: Size) -> Floats:
        """Stretches the square table over the tile, corner to corner."""
        side = math.isqrt(len(self.positions))
        table = self.positions.reshape(side, side, -1)
        for count in size:
            places = np.arange(count) * (side - 1) / max(1, count - 1)
            low = places.astype(int)
            share = (places - low).astype(np.float32)[:, None, None]
            mixed = table[low] * (1 - share) + table[np.minimum(low + 1, side - 1)] * share
            table = mixed.swapaxes(0, 1)
        return np.asarray(table[y, x])
