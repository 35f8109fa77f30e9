"""The `config.json` fields that all model families share."""

from abc import abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, model_validator

from samebit.backends.base import Rotary
from samebit.models.rope import GROUP_KEYS, LongRope, RopeSettings, YarnRope, normalize_rope

Window = Annotated[int, Field(gt=0, lt=2**31)]
ExpertCount = Annotated[int, Field(gt=0, le=4096)]
Factor = Annotated[float, Field(ge=2**-40, le=2**40)]


class Wrapper(NamedTuple):
    """The multimodal model in whose `text_config` a family is published."""

    model_type: str
    architecture: str


class ExpertShape(NamedTuple):
    """The number and size of a layer's experts."""

    number: int
    chosen: int  # by each token
    hidden: int
    inner: int
    # A stacked checkpoint has the gate's and the up projection's outputs in turns, and its floats
    # are transposed.
    is_interleaved: bool = False


class ModelConfig(BaseModel):
    """A model's validated `config.json`, with transformers' names and defaults.

    Fingerprints hash the fields that differ from their defaults. So a field may be added, but a
    released name or default must never change.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    architecture: ClassVar[str]
    model_type: ClassVar[str]
    wrappers: ClassVar[tuple[Wrapper, ...]] = ()
    aliases: ClassVar[Mapping[str, str]] = {}  # other names that transformers reads for a field

    vocab_size: int = Field(gt=0, le=2**22)
    hidden_size: PositiveInt
    intermediate_size: PositiveInt
    num_hidden_layers: PositiveInt
    num_attention_heads: PositiveInt
    max_position_embeddings: PositiveInt

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Returns a `config.json` with the family's other spellings turned into its fields."""
        return {cls.aliases.get(key, key): value for key, value in given.items()}

    @property
    def max_ranks(self) -> int:
        return 1

    @property
    def takes_embeddings(self) -> bool:
        """Whether a position's embedding is all that the model reads of its token."""
        return False

    def within(self, max_model_len: int | None) -> Self:
        """Returns the config as it applies under `--max-model-len`."""
        return self

    @property
    def context_limit(self) -> int:
        return self.max_position_embeddings


class EncoderConfig(ModelConfig):
    """The config of BERT or a relative."""

    # The modules of its sequence classifier, before and after the tanh.
    classifier_names: ClassVar[tuple[str, str]] = ("classifier.dense", "classifier.out_proj")

    layer_norm_eps: float = Field(1e-12, ge=0)
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: Literal[False] = False

    @property
    def padding_id(self) -> int | None:
        """If set, positions count from the number after it."""
        return None

    @property
    def context_limit(self) -> int:
        skipped = 0 if self.padding_id is None else self.padding_id + 1
        return self.max_position_embeddings - skipped

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in given.items() if value is not None}

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("hidden_size must be a multiple of num_attention_heads")
        if self.context_limit < 1:
            raise ValueError("max_position_embeddings leaves no position after pad_token_id")
        return self


class DecoderConfig(ModelConfig):
    """The config of a decoder, with RoPE and grouped-query attention."""

    default_rope_theta: ClassVar[float] = 10000.0
    has_partial_rope: ClassVar[bool] = False

    num_key_value_heads: PositiveInt
    head_dim: int = Field(gt=0, le=1024, multiple_of=2)
    rms_norm_eps: float = Field(1e-6, ge=0)
    tie_word_embeddings: bool = False
    rope_parameters: RopeSettings
    hidden_act: Literal["silu"] = "silu"
    rope_interleaved: Literal[False] = False
    is_causal: Literal[True] = True

    @property
    def rope_head_dim(self) -> int:
        return self.head_dim

    @cached_property
    def rotary(self) -> Rotary:
        return self.rope_parameters.rotary(self.rope_head_dim)

    @property
    def max_ranks(self) -> int:
        return min(self.num_attention_heads, self.intermediate_size, self.vocab_size)

    @property
    def takes_embeddings(self) -> bool:
        return True

    def within(self, max_model_len: int | None) -> Self:
        """As in vLLM, LongRoPE uses its short factors if `--max-model-len` stays within them."""
        rope, longest = self.rope_parameters, max_model_len or self.max_position_embeddings
        if not isinstance(rope, LongRope) or longest > rope.original_max_position_embeddings:
            return self
        short = rope.model_copy(update={"long_factor": rope.short_factor})
        return self.model_copy(update={"rope_parameters": short})

    @property
    def context_limit(self) -> int:
        """The longest context. YaRN extends it, even if max_position_embeddings is unchanged."""
        rope = self.rope_parameters
        if not isinstance(rope, YarnRope):
            return self.max_position_embeddings
        stretched = int(rope.original_max_position_embeddings * rope.factor)
        return max(self.max_position_embeddings, stretched)

    @model_validator(mode="before")
    @classmethod
    def _fill_in(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fills in defaults. Null means unset, except for `sliding_window`, where it means off."""
        keeps_null = {"sliding_window"} & cls.model_fields.keys()
        settings = {k: v for k, v in given.items() if v is not None or k in keeps_null}
        hidden, heads = settings.get("hidden_size"), settings.get("num_attention_heads")
        if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:
            if cls.model_fields["num_key_value_heads"].is_required():
                settings.setdefault("num_key_value_heads", heads)
            if cls.model_fields["head_dim"].is_required():
                settings.setdefault("head_dim", hidden // heads)
        return normalize_rope(settings, cls.default_rope_theta)

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        self.rope_parameters.check(self.rope_head_dim, may_be_partial=self.has_partial_rope)
        return self


class LayerTypesConfig(DecoderConfig):
    """A config in which some layers may have a sliding window, as `layer_types` lists."""

    use_sliding_window: bool = False
    sliding_window: Window | None = 4096
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] | None = None

    @property
    def has_window(self) -> bool:
        return self.use_sliding_window and self.sliding_window is not None

    @abstractmethod
    def slides_by_default(self, index: int) -> bool:
        """The family's rule for a config that has no `layer_types`."""

    def window(self, index: int) -> int | None:
        if self.layer_types is None:
            slides = self.slides_by_default(index)
        else:
            slides = self.layer_types[index] == "sliding_attention"
        return self.sliding_window if slides and self.has_window else None

    @model_validator(mode="after")
    def _check_layer_types(self) -> Self:
        if self.layer_types is None:
            return self
        if len(self.layer_types) != self.num_hidden_layers:
            raise ValueError("layer_types must have num_hidden_layers entries")
        if "sliding_attention" in self.layer_types and not self.has_window:
            raise ValueError("layer_types slides, but use_sliding_window or sliding_window is off")
        return self


class AlwaysSlidingConfig(LayerTypesConfig):
    """The same, for families that have no switch for the window."""

    use_sliding_window: bool = Field(True, exclude=True)  # transformers does not read it

    @property
    def has_window(self) -> bool:
        return self.sliding_window is not None


class ExpertsConfig(DecoderConfig):
    """A config whose layers all have experts of `intermediate_size`, under Mixtral's names."""

    aliases = {"num_experts": "num_local_experts"}

    num_local_experts: ExpertCount = 8
    num_experts_per_tok: ExpertCount = 2

    @property
    def expert_shape(self) -> ExpertShape:
        counts = (self.num_local_experts, self.num_experts_per_tok)
        return ExpertShape(*counts, self.hidden_size, self.intermediate_size)


class GridRopeConfig(DecoderConfig):
    """A config whose RoPE has three axes in images (M-RoPE), which the pairs take in turns."""

    # How many pairs each axis has. The vision encoder's part of the fingerprint covers it.
    mrope_section: tuple[int, int, int] = Field((24, 20, 20), exclude=True)
    mrope_interleaved: Literal[True] = Field(True, exclude=True)

    @classmethod
    def respelled(cls, given: dict[str, Any]) -> dict[str, Any]:
        given = super().respelled(given)
        for spelling in GROUP_KEYS:
            if isinstance(rope := given.get(spelling), dict):
                own = {key: value for key, value in rope.items() if key.startswith("mrope_")}
                given |= own | {spelling: {key: rope[key] for key in rope if key not in own}}
        return given

    @cached_property
    def rotary(self) -> Rotary:
        plain, counts = self.rope_parameters.rotary(self.rope_head_dim), self.mrope_section
        pairs = range(len(plain.turns))
        return plain._replace(axes=(*(i % 3 if i // 3 < counts[i % 3] else 0 for i in pairs),))
