"""The bodies of requests. A field that is not listed here is refused by name."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt, model_validator

from samebit.errors import InvalidRequestError, brief, did_you_mean
from samebit.sampling.params import RequestOutputKind, SamplingParams

# Options that samebit lacks, with the values at which they ask for nothing.
Neutral = Mapping[str, tuple[object, ...]]


Count = Annotated[int, Field(ge=0)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    neutral: ClassVar[Neutral] = {}

    @model_validator(mode="before")
    @classmethod
    def _drop_what_asks_nothing(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or value in cls.neutral.get(name, ()):
                continue
            if name in cls.neutral:
                raise InvalidRequestError(f"{name}={brief(value)} is not supported.", name)
            if name not in cls.model_fields:
                hint = did_you_mean(name, cls.model_fields)
                raise InvalidRequestError(
                    f"The field {brief(name)} is not supported.{hint}", name[:80]
                )
            if isinstance(value, bool) and name not in _switches(cls):
                raise InvalidRequestError(f"{name} cannot be {str(value).lower()}.", name)
            kept[name] = value
        return kept


@cache
def _switches(body: type[Body]) -> set[str]:
    """pydantic would also take a boolean for a number."""
    return {
        name for name, field in body.model_fields.items() if field.annotation in (bool, bool | None)
    }


class StreamOptions(Body):
    neutral: ClassVar[Neutral] = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body):
    """What both endpoints take. A sampling field left unset takes the model's default."""

    neutral: ClassVar[Neutral] = {
        "response_format": ({"type": "text"},),
        "use_beam_search": (False,),
        "length_penalty": (1,),
        "bad_words": ([],),
        "priority": (0,),
        "spaces_between_special_tokens": (True, False),  # in vLLM too, only for slow tokenizers
    }

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()  # a whole reply always has its usage
    n: int = 1
    best_of: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[StrictInt] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    prompt_logprobs: Count | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None
    user: str | None = None  # the caller's own label, which asks nothing of the server

    def sampling_params(self, defaults: Mapping[str, Any], **resolved: Any) -> SamplingParams:
        """`resolved` holds what the two endpoints spell differently."""
        if self.best_of not in (None, self.n):
            raise InvalidRequestError("best_of is supported only where it equals n.", "best_of")
        names = SamplingParams.__dataclass_fields__.keys() & GenerationBody.model_fields.keys()
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        return SamplingParams(**{**defaults, **given, **resolved}, output_kind=kind)


class SpanBody(Body):
    start: StrictInt
    end: StrictInt
    data: str


class CompletionBody(GenerationBody):
    neutral: ClassVar[Neutral] = {**GenerationBody.neutral, "suffix": ("",)}

    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]] | None = None
    prompt_embeds: str | list[str] = ""
    input_embeddings: list[SpanBody] = []
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True


class ChatBody(GenerationBody):
    neutral: ClassVar[Neutral] = {
        **GenerationBody.neutral,
        "echo": (False,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "store": (False,),
        "service_tier": ("auto", "default"),
    }

    messages: list[dict[str, Any]]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Count | None = None
    add_special_tokens: bool = False
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    # More labels of the caller's own.
    metadata: dict[str, Any] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None


class LoadAdapterBody(Body):
    neutral: ClassVar[Neutral] = {"load_inplace": (True, False)}  # a name is always replaced

    lora_name: str
    lora_path: str


class UnloadAdapterBody(Body):
    lora_name: str
    lora_int_id: int | None = None  # the caller's own label
