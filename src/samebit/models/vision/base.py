"""What every vision encoder has: a config that lays out an image, and a tower of layers.

The NumPy code here uses only single IEEE operations on each element, so its bits are fixed.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Annotated, Any, ClassVar, Generic, Literal, NamedTuple, Self, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, PositiveInt, model_validator

from samebit.backends.base import Floats, Linear, Tensor, VisionOps
from samebit.models.base import Weights

Json: TypeAlias = Mapping[str, Any]
Pixels: TypeAlias = NDArray[np.uint8]  # [height, width, 3]
Size: TypeAlias = tuple[int, int]  # a height and a width
Resize: TypeAlias = Callable[[Pixels, Size], Pixels]
Side = Annotated[int, Field(gt=0, le=2**14)]


class Tiling(NamedTuple):
    """How an image enters a prompt: its tiles' sizes, and the text before, between and after."""

    sizes: Sequence[Size]
    texts: Sequence[str]


class VisionConfig(BaseModel, ABC):
    """A vision encoder's sizes, with the settings of its image processor.

    Fingerprints hash the fields that differ from their defaults, as with `ModelConfig`.
    """

    model_config = ConfigDict(extra="ignore", frozen=True, allow_inf_nan=False, defer_build=True)

    placeholder: ClassVar[str]  # which a chat template writes for an image
    image_token: ClassVar[str]  # which stands at each of its positions
    options: ClassVar[tuple[str, ...]] = ()  # the fields that mm_processor_kwargs may set
    has_grid_rope: ClassVar[bool] = False

    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    patch_size: Side
    merge_size: Side  # a square of so many patches a side becomes one position
    layer_norm_eps: float = Field(1e-6, ge=0)
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    num_channels: Literal[3] = 3
    is_two_way: bool = False  # the language model lets an image's positions see each other

    resample: Literal[1, 2, 3]  # Pillow's numbers for Lanczos, bilinear and bicubic
    image_mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    image_std: tuple[PositiveFloat, PositiveFloat, PositiveFloat] = (0.5, 0.5, 0.5)
    do_resize: Literal[True] = True
    do_rescale: Literal[True] = True
    do_normalize: bool = True
    rescale_factor: PositiveFloat = 1 / 255

    @classmethod
    @abstractmethod
    def fields_in(cls, config: Json, processor: Json) -> Json:
        """Returns the fields that a checkpoint's config.json and image processor's config give."""

    @abstractmethod
    def tiling(self, height: int, width: int) -> Tiling:
        """It raises `ValueError` for a shape that the model cannot take."""

    def cut(self, pixels: Pixels, resize: Resize) -> Sequence[Pixels]:
        """Returns an image's tiles."""
        return [resize(pixels, size) for size in self.tiling(*pixels.shape[:2]).sizes]

    def grid(self, size: Size) -> Size:
        """Returns the rows and columns of a tile's positions."""
        side = self.patch_size * self.merge_size
        return size[0] // side, size[1] // side

    @property
    def parts(self) -> int:
        """See `Decoder.image_parts`."""
        return 1

    @property
    def longest_uncut(self) -> int:
        """The most positions of an image that must be in one chunk."""
        return 0

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        return self


Config = TypeVar("Config", bound=VisionConfig)


class Projector(NamedTuple):
    """Turns the patches' states after some layers into one part of the features."""

    layers: int
    merge: Callable[
        [Floats], Floats
    ]  # from [positions, patches of one, hidden] to [positions, ...]
    forward: Callable[[VisionOps, Tensor], Tensor]


class Tower(ABC, Generic[Config]):
    """A vision encoder. Its patches are ordered by position, so those that merge lie together.

    Each layer pauses twice: before its attention, with its input, and after it.
    """

    config_class: ClassVar[type[VisionConfig]]
    patch_embedding: Linear
    layers: Sequence[Callable[[VisionOps, Tensor], Tensor]]
    projectors: Sequence[Projector]

    def __init__(self, config: Config, weights: Weights, text_size: int) -> None:
        self.config = config

    def inputs(self, pixels: Pixels) -> tuple[Floats, list[int]]:
        """Returns each patch's values beside its position's embedding, and RoPE's coordinates."""
        config, (rows, columns) = self.config, self.config.grid(pixels.shape[:2])
        size, merge = config.patch_size, config.merge_size
        used = pixels[: rows * merge * size, : columns * merge * size]
        squares = used.reshape(rows, merge, size, columns, merge, size, 3)
        ordered = squares.transpose(0, 3, 1, 4, 6, 2, 5).reshape(-1, 3, size, size)
        levels = self.levels()
        patches = np.stack([levels[c][ordered[:, c]] for c in range(3)], axis=1)
        row, column, down, across = np.indices((rows, columns, merge, merge)).reshape(4, -1)
        y, x = row * merge + down, column * merge + across
        placed = self.position_embeddings(y, x, (rows * merge, columns * merge))
        coordinates = np.stack([0 * y, y, x], axis=1).reshape(-1).tolist()
        return np.hstack([self.flattened(patches), placed]), coordinates

    def levels(self) -> Floats:
        """Returns the value of each byte in each channel."""
        config = self.config
        values = np.tile(np.arange(256) * config.rescale_factor, (3, 1))
        if config.do_normalize:
            mean, spread = (np.array(own)[:, None] for own in (config.image_mean, config.image_std))
            values = (values - mean) / spread
        return values.astype(np.float32)

    def flattened(self, patches: Floats) -> Floats:
        """Takes [patches, channel, y, x], and returns rows as `patch_embedding` reads them."""
        return patches.reshape(len(patches), -1)

    @abstractmethod
    def position_embeddings(self, y: NDArray[Any], x: NDArray[Any], size: Size) -> Floats:
        """Returns a row for each patch, given its place in a tile of `size` patches."""

    def __call__(self, ops: VisionOps, given: Tensor) -> Tensor:
        edge = self.patch_embedding.weight.inputs
        width = edge + self.config.hidden_size
        (x,) = ops.linear(ops.columns(given, range(edge), width), self.patch_embedding)
        x = ops.elementwise("add", x, ops.columns(given, range(edge, width), width))
        for layer in self.layers:
            x = layer(ops, x)
        return self.finish(ops, x)

    def finish(self, ops: VisionOps, x: Tensor) -> Tensor:
        return x


def attend(ops: VisionOps, x: Tensor, qkv: Sequence[Tensor], head_dim: int) -> Tensor:
    """Runs the attention of a layer whose input is `x`, as a stage of its own."""
    queries, keys, values = qkv
    ops.pause(x)
    attended = ops.encoder_attention(queries, keys, values, head_dim)
    ops.pause(attended)
    return attended


def side_by_side(states: Floats) -> Floats:
    return states.reshape(len(states), -1)


def averaged(states: Floats) -> Floats:
    """Adds in order, unlike `mean`, whose order NumPy may change."""
    total: Floats = reduce(np.add, states.swapaxes(0, 1))
    return total / np.float32(states.shape[1])


def section(config: Json, key: str) -> dict[str, Any]:
    """Returns an object of a config, without its nulls."""
    if not isinstance(own := config.get(key) or {}, Mapping):
        raise ValueError(f"{key} must be an object")
    return {name: value for name, value in own.items() if value is not None}
