"""The decoder-only transformer: a token embedding, a stack of layers, a norm and an LM head."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar, Generic, Protocol, TypeAlias, TypeVar

from samebit.backends.base import CacheLayer, CacheSpec, Ops, Tensor
from samebit.models.base import GgufTraits, Weights
from samebit.models.config import DecoderConfig
from samebit.models.layers.norm import RMSNorm

Config = TypeVar("Config", bound=DecoderConfig)
FeedForward: TypeAlias = Callable[[Ops, Tensor], Tensor]


class Mixer(Protocol):
    """The block of a layer that looks at earlier positions: attention, or a recurrence."""

    @property
    def spec(self) -> CacheSpec: ...

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor: ...


class DecoderLayer:
    """A pre-norm residual block: attention, and then an MLP."""

    mlp_norm_name = "post_attention_layernorm"

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        name: str,
        attention: Mixer,
        mlp: FeedForward,
        norm_class: type[RMSNorm] = RMSNorm,
    ) -> None:
        size, epsilon = config.hidden_size, config.rms_norm_eps
        self.attention_norm = norm_class(weights, f"{name}.input_layernorm", size, epsilon)
        self.mlp_norm = norm_class(weights, f"{name}.{self.mlp_norm_name}", size, epsilon)
        self.attention, self.mlp = attention, mlp

    def __call__(self, ops: Ops, x: Tensor, cache: CacheLayer) -> Tensor:
        x = self.add(ops, x, self.attention(ops, self.attention_norm(ops, x), cache))
        return self.add(ops, x, self.mlp(ops, self.mlp_norm(ops, x)))

    def add(self, ops: Ops, x: Tensor, update: Tensor) -> Tensor:
        return ops.elementwise("add", x, update)


class Decoder(ABC, Generic[Config]):
    """A `Model` with Llama's outer structure. A family supplies its layers."""

    config_class: ClassVar[type[DecoderConfig]]
    gguf: ClassVar[GgufTraits | None] = None
    norm_class: ClassVar[type[RMSNorm]] = RMSNorm
    logit_cap: float | None = None
    # How many rows the vision encoder gives for a position: its embedding, and then what is added
    # after each of the first layers. Zero without images.
    image_parts = 0

    def __init__(self, config: Config, weights: Weights) -> None:
        self.config = config
        shape, tied = (config.vocab_size, config.hidden_size), config.tie_word_embeddings
        self.embed_tokens = weights.matrix("model.embed_tokens.weight", *shape, is_head=tied)
        self.layers = [
            self.make_layer(config, weights, f"model.layers.{index}", index)
            for index in range(config.num_hidden_layers)
        ]
        self.norm = self.norm_class(weights, "model.norm", config.hidden_size, config.rms_norm_eps)
        if tied:
            weights.tie("lm_head.weight", "model.embed_tokens.weight")
        self.lm_head = self.embed_tokens if tied else weights.head("lm_head", *shape)
        self.cache_specs: Sequence[CacheSpec] = [layer.attention.spec for layer in self.layers]

    @abstractmethod
    def make_layer(self, config: Config, weights: Weights, name: str, index: int) -> DecoderLayer:
        """Builds layer `index`, whose tensors' names start with `name`."""

    def draft_layer(self, weights: Weights, name: str) -> DecoderLayer | None:
        """Builds the layer of the family's multi-token head, if it has one."""
        return None

    def embed(self, ops: Ops) -> Tensor:
        return ops.embed(self.embed_tokens)

    def with_images(self, ops: Ops, x: Tensor, part: int) -> Tensor:
        return ops.image_features(x, part, self.image_parts) if part < self.image_parts else x

    def __call__(self, ops: Ops, caches: Sequence[CacheLayer]) -> Tensor:
        x = self.with_images(ops, self.embed(ops), 0)
        for count, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), 1):
            x = self.with_images(ops, layer(ops, x, cache), count)
        return self.norm(ops, x)
