"""SigLIP, the encoder of Idefics3, SmolVLM and Gemma 3. It reads square tiles of one size."""

import math
from collections.abc import Sequence
from typing import Any, Literal, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field, PositiveInt, model_validator

from samebit.backends.base import Floats, Rotary, Tensor, VisionOps
from samebit.models.base import Weights
from samebit.models.layers.norm import LayerNorm, ZeroCenteredRMSNorm
from samebit.models.vision.base import (
    Json,
    Pixels,
    Projector,
    Resize,
    Side,
    Size,
    Tiling,
    Tower,
    VisionConfig,
    attend,
    averaged,
    section,
    side_by_side,
)

_EDGE, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096


class SiglipConfig(VisionConfig):
    """What its users share."""

    image_size: Side = 224
    intermediate_size: PositiveInt = 3072
    num_hidden_layers: PositiveInt = 12

    @model_validator(mode="after")
    def _check_grid(self) -> Self:
        if (side := self.image_size // self.patch_size) % self.merge_size or not side:
            raise ValueError("a tile's patches must merge evenly")
        return self


class LongestEdge(BaseModel, frozen=True, extra="forbid", defer_build=True):
    longest_edge: Side


class Idefics3Config(SiglipConfig):
    """Idefics3 and SmolVLM cut an image into a grid of tiles, and add one of the whole."""

    placeholder = image_token = "<image>"
    options = ("size", "do_image_splitting")

    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: Side = 32
    resample: Literal[1, 2, 3] = 1
    size: LongestEdge
    do_image_splitting: bool = True

    @classmethod
    def fields_in(cls, config: Json, processor: Json) -> Json:
        vision, tile = section(config, "vision_config"), section(processor, "max_image_size")
        if tile.get("longest_edge", 364) != vision.get("image_size", 224):
            raise ValueError("max_image_size must be the encoder's image_size")
        size = processor.get("size", {"longest_edge": 4 * 364})
        return {**vision, **processor, "size": size, "merge_size": config.get("scale_factor", 2)}

    def tiling(self, height: int, width: int) -> Tiling:
        rows, columns = self._split(self._fitted(height, width))
        texts, pending = [], ""
        for row in range(1, rows + 1):
            for column in range(1, columns + 1):
                texts.append(f"{pending}{_EDGE}<row_{row}_col_{column}>")
                pending = "\n" * (column == columns)
        texts += [f"{pending * 2}{_EDGE}{_WHOLE}", _EDGE]
        return Tiling([(self.image_size, self.image_size)] * (rows * columns + 1), texts)

    def cut(self, pixels: Pixels, resize: Resize) -> Sequence[Pixels]:
        pixels, side = resize(pixels, self._fitted(*pixels.shape[:2])), self.image_size
        rows, columns = self._split(pixels.shape[:2])
        if rows:
            pixels = resize(pixels, (rows * side, columns * side))
        corners = ((y * side, x * side) for y in range(rows) for x in range(columns))
        tiles = [pixels[y : y + side, x : x + side] for y, x in corners]
        return [*tiles, resize(pixels, (side, side))]

    def _fitted(self, height: int, width: int) -> Size:
        """Scales the longer side to `size`, and makes the other even."""
        longer = self.size.longest_edge
        shorter = _shorter_side(height, width, longer)
        shorter = max(1, shorter + shorter % 2)
        size = (shorter, longer) if width >= height else (longer, shorter)
        if max(size) <= _LONGEST_EDGE:
            return size
        shorter = max(1, _shorter_side(*size, _LONGEST_EDGE))
        return (shorter, _LONGEST_EDGE) if size[1] >= size[0] else (_LONGEST_EDGE, shorter)

    def _split(self, size: Size) -> Size:
        """Returns the rows and columns of tiles, or zeros if only the whole is read."""
        longer = math.ceil(max(size) / self.image_size)
        if longer == 1 or not self.do_image_splitting:
            return 0, 0
        shorter = math.ceil(_shorter_side(*size, longer * self.image_size) / self.image_size)
        return (max(1, shorter), longer) if size[1] >= size[0] else (longer, max(1, shorter))


def _shorter_side(height: int, width: int, longer: int) -> int:
    """It rounds as transformers does, since a pixel more can mean another row of tiles."""
    return int(longer / (width / height) if width >= height else longer * (width / height))


class Gemma3VisionConfig(SiglipConfig):
    """Gemma 3 stretches an image to one tile."""

    placeholder, image_token = "<start_of_image>", "<image_soft_token>"
    options = ("do_pan_and_scan",)

    hidden_size: PositiveInt = 768
    num_attention_heads: PositiveInt = 12
    patch_size: Side = 16
    resample: Literal[1, 2, 3] = 2
    is_two_way: bool = True
    do_pan_and_scan: Literal[False] = Field(False, exclude=True)

    @classmethod
    def fields_in(cls, config: Json, processor: Json) -> Json:
        vision, tokens = section(config, "vision_config"), config.get("mm_tokens_per_image", 256)
        side = vision.get("image_size", 224)
        if {*section(processor, "size").values()} not in ({side}, set()):
            raise ValueError("the processor's size must be the encoder's image_size")
        merge = side // vision.get("patch_size", 16) // math.isqrt(tokens)
        return {**vision, **processor, "merge_size": merge}

    @property
    def longest_uncut(self) -> int:
        return math.prod(self.grid((self.image_size, self.image_size)))

    def tiling(self, height: int, width: int) -> Tiling:
        texts = [f"\n\n{self.placeholder}", "<end_of_image>\n\n"]
        return Tiling([(self.image_size, self.image_size)], texts)


class VisionLayer:
    """A pre-norm block with biases. `names` are its norms, projections and MLP, in order of use."""

    def __init__(
        self,
        config: VisionConfig,
        weights: Weights,
        names: Sequence[str],
        rotary: Rotary | None = None,
    ) -> None:
        first, *qkv, output, second, up, down = names
        size, inner = config.hidden_size, config.intermediate_size
        self.norms = [LayerNorm(weights, n, size, config.layer_norm_eps) for n in (first, second)]
        self.qkv = [weights.linear(n, 3 * size // len(qkv), size, bias=True) for n in qkv]
        self.output = weights.linear(output, size, size, bias=True)
        self.up = weights.linear(up, inner, size, bias=True)
        self.down = weights.linear(down, size, inner, bias=True)
        self.size, self.head_dim, self.rotary = size, size // config.num_attention_heads, rotary

    def __call__(self, ops: VisionOps, x: Tensor) -> Tensor:
        qkv, size = [*ops.linear(self.norms[0](ops, x), *self.qkv)], self.size
        if len(qkv) == 1:
            qkv = [ops.columns(qkv[0], range(i * size, (i + 1) * size), 3 * size) for i in range(3)]
        if self.rotary:
            qkv[:2] = [ops.rope(own, self.rotary, self.head_dim) for own in qkv[:2]]
        x = ops.elementwise("add", x, *ops.linear(attend(ops, x, qkv, self.head_dim), self.output))
        inner = ops.activate("gelu_tanh", *ops.linear(self.norms[1](ops, x), self.up))
        return ops.elementwise("add", x, *ops.linear(inner, self.down))


Config = TypeVar("Config", bound=SiglipConfig)
_MODULES = (
    *("layer_norm1", *(f"self_attn.{own}_proj" for own in ("q", "k", "v", "out"))),
    *("layer_norm2", "mlp.fc1", "mlp.fc2"),
)


class Siglip(Tower[Config]):
    """The tower without its projector."""

    def __init__(self, config: Config, weights: Weights, text_size: int) -> None:
        super().__init__(config, weights, text_size)
        size, side = config.hidden_size, config.image_size // config.patch_size
        self.patch_embedding = weights.linear(
            "vision.embeddings.patch_embedding",
            size,
            3 * config.patch_size**2,
            bias=True,
            is_gate=True,
        )
        self.positions = weights.vector(
            "vision.embeddings.position_embedding.weight", side**2, size
        )
        self.layers = [
            VisionLayer(config, weights, [f"vision.encoder.layers.{i}.{own}" for own in _MODULES])
            for i in range(config.num_hidden_layers)
        ]
        self.norm = LayerNorm(weights, "vision.post_layernorm", size, config.layer_norm_eps)
        weights.skip("vision.head.")

    def position_embeddings(self, y: NDArray[Any], x: NDArray[Any], size: Size) -> Floats:
        return np.asarray(self.positions[y * size[1] + x])

    def finish(self, ops: VisionOps, x: Tensor) -> Tensor:
        return self.norm(ops, x)


class Idefics3Tower(Siglip[Idefics3Config]):
    """It projects the patches of a position side by side."""

    config_class = Idefics3Config

    def __init__(self, config: Idefics3Config, weights: Weights, text_size: int) -> None:
        super().__init__(config, weights, text_size)
        name, width = (
            "projector.modality_projection.proj",
            config.hidden_size * config.merge_size**2,
        )
        layer = weights.linear(name, text_size, width, bias=False, is_gate=True)
        self.projectors = [
            Projector(len(self.layers), side_by_side, lambda ops, x: ops.linear(x, layer)[0])
        ]


class Gemma3Tower(Siglip[Gemma3VisionConfig]):
    """It projects the mean of a position's patches."""

    config_class = Gemma3VisionConfig

    def __init__(self, config: Gemma3VisionConfig, weights: Weights, text_size: int) -> None:
        super().__init__(config, weights, text_size)
        size = config.hidden_size
        norm = ZeroCenteredRMSNorm(
            weights, "projector.mm_soft_emb_norm", size, config.layer_norm_eps
        )
        layer = weights.linear("projector.projection", text_size, size, bias=False, is_gate=True)
        self.projectors = [
            Projector(len(self.layers), averaged, lambda ops, x: ops.linear(norm(ops, x), layer)[0])
        ]
