"""Pydantic models of request bodies. The policy decides on every field that they lack."""

from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    StrictInt,
    ValidationError,
    model_validator,
)

from samebit.entrypoints.server.errors import failure_of
from samebit.entrypoints.server.limits import MAX_MESSAGES, MAX_SEQUENCES, MAX_TOOLS
from samebit.errors import InvalidRequestError, brief
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions
from samebit.policy.screening import Screen
from samebit.processing.replies.tools import clean_tools
from samebit.sampling_params import RequestOutputKind, SamplingParams
from samebit.structured_outputs import OutputFormat, StructuredOutputsParams, parse_output_format
from samebit.validation import DICT_FAILS_FAST

Count = Annotated[int, Field(ge=0)]
# Validation stops at the first bad item, or a long list would get an error for each.
_Item = TypeVar("_Item")
Items: TypeAlias = Annotated[list[_Item], Field(fail_fast=True)]
Effort: TypeAlias = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Messages = Annotated[Items[dict[str, Any]], Field(max_length=MAX_MESSAGES)]


class Body(BaseModel):
    """The base of all request bodies. A null field is the same as none."""

    model_config = ConfigDict(extra="forbid")

    decisions: ClassVar[Decisions] = {}

    def check_values(self) -> None:
        """Raises for the bad values that can be told without a model."""

    @model_validator(mode="wrap")
    @classmethod
    def _screen(cls, given: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if not isinstance(given, dict):
            return validate(given)
        given = {name: value for name, value in given.items() if value is not None}
        with Screen("field", cls.decisions).options(given, _field_names(cls)) as kept:
            for name, value in kept.items():
                if isinstance(value, bool) and name not in _boolean_fields(cls):
                    raise InvalidRequestError(f"{name} cannot be {str(value).lower()}.", name)
            if len(kept) == len(given):
                return validate(kept)
            try:
                body = validate(kept)
            except ValidationError as error:
                failure = failure_of(error)
                raise InvalidRequestError(failure.message, failure.param) from None
            body.check_values()  # now, in case one of the other fields is refused
        return body


@cache
def _field_names(body: type[Body]) -> set[str]:
    return {field.alias or name for name, field in body.model_fields.items()}


@cache
def _boolean_fields(body: type[Body]) -> set[str]:
    """Returns the fields that accept a boolean. pydantic would accept one for a number too."""
    return {
        name for name, field in body.model_fields.items() if field.annotation in (bool, bool | None)
    }


class StreamOptions(Body):
    """The `stream_options` field, which says when a stream reports token usage."""

    decisions: ClassVar[Decisions] = policy.STREAM_OPTIONS

    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchemaFormat(Body):
    """The `json_schema` field of a `response_format`."""

    json_schema: dict[str, Any] = Field({"type": "object"}, alias="schema")
    strict: bool = True  # schemas are always enforced
    # Labels for the caller's use, which the server ignores.
    name: str | None = None
    description: str | None = None


class ResponseFormat(Body):
    """OpenAI's `response_format` field: plain text, any JSON object, or a JSON schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def output_format(self) -> OutputFormat | None:
        field = "response_format"
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = f"{field} needs a json_schema if its type is json_schema, and only then."
            raise InvalidRequestError(message, field)
        if self.json_schema:
            return parse_output_format(field, "json", self.json_schema.json_schema)
        return (
            parse_output_format(field, "json_object", True) if self.type == "json_object" else None
        )


class StructuredOutputs(Body):
    """vLLM's `structured_outputs` field: a JSON schema, regex, list of choices or grammar."""

    decisions: ClassVar[Decisions] = policy.STRUCTURED_OUTPUTS

    json_schema: dict[str, Any] | str | None = Field(None, alias="json")
    regex: str | None = None
    choice: Items[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None

    def output_format(self) -> OutputFormat | None:
        fields = type(self).model_fields
        given = {fields[name].alias or name: value for name, value in self if value is not None}
        return (
            StructuredOutputsParams(**given).output_format("structured_outputs") if given else None
        )


class GenerationBody(Body):
    """The fields that chat and completions share. Unset sampling fields take model defaults."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()  # only streams can omit usage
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
    logit_bias: Annotated[dict[int, float], DICT_FAILS_FAST] | None = None
    allowed_token_ids: Items[StrictInt] | None = None
    bad_words: Items[str] | None = None
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Items[str] | None = None
    stop_token_ids: Items[StrictInt] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_logprobs: Count | None = None
    trace_decode_token_ids: Items[StrictInt] | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: dict[str, Any] | str | None = None
    guided_regex: str | None = None
    guided_choice: Items[str] | None = None
    guided_grammar: str | None = None
    cache_salt: str | None = None
    request_id: str | None = Field(None, max_length=256, pattern=r"^\P{C}*$")
    priority: int = 0

    @property
    def prompt_count(self) -> int:
        return 1

    @property
    def has_structure(self) -> bool:
        """Whether structured output is requested. Unlike `output_format`, it validates nothing."""
        guided = (self.guided_json, self.guided_regex, self.guided_choice, self.guided_grammar)
        is_formatted = self.response_format is not None and self.response_format.type != "text"
        return is_formatted or any(part is not None for part in (self.structured_outputs, *guided))

    @property
    def listed_ids(self) -> int:
        """The number of token ids that the request lists. A bad word's characters count as ids."""
        lists = (
            self.logit_bias,
            self.allowed_token_ids,
            self.stop_token_ids,
            self.trace_decode_token_ids,
        )
        return sum(len(ids or ()) for ids in (*lists, *(self.bad_words or ())))

    def check_values(self) -> None:
        self.sampling_params({"max_tokens": None})

    def sequences(self) -> int:
        """Returns the number of prompts times `n`. Raises if that is over the limit."""
        if (count := self.prompt_count * self.n) > MAX_SEQUENCES:
            message = f"n times the number of prompts is {brief(count)}, over {MAX_SEQUENCES}."
            raise InvalidRequestError(message, "n" if self.prompt_count == 1 else "prompt")
        return max(1, count)

    def output_format(self) -> OutputFormat | None:
        """Returns the structured output that any field asks for. Raises if two disagree."""
        parts = (self.response_format, self.structured_outputs)
        given = [part.output_format() for part in parts if part]
        for kind in ("json", "regex", "choice", "grammar"):
            if (value := getattr(self, f"guided_{kind}")) is not None:
                given.append(parse_output_format(f"guided_{kind}", kind, value))
        first = next(filter(None, given), None)
        for other in filter(None, given):
            if first and other[1:] != first[1:]:
                raise InvalidRequestError(f"{first.field} and {other.field} disagree.", other.field)
        return first

    def sampling_params(self, defaults: Mapping[str, Any], **resolved: Any) -> SamplingParams:
        """Builds `SamplingParams`. `resolved` has the values whose fields differ by endpoint."""
        names = SamplingParams.__dataclass_fields__.keys() & GenerationBody.model_fields.keys()
        names -= {"structured_outputs"}  # handled by `output_format`, with its aliases
        given = {name: value for name in names if (value := getattr(self, name)) is not None}
        if self.stop == "":
            del given["stop"]
        kind = RequestOutputKind.DELTA if self.stream else RequestOutputKind.FINAL_ONLY
        values = {**defaults, **given, **resolved}
        if "min_tokens" not in given and (max_tokens := values.get("max_tokens")) is not None:
            values["min_tokens"] = max(0, min(values.get("min_tokens", 0), max_tokens))
        return SamplingParams(**values, output_kind=kind)


class SpanBody(Body):
    """Prompt embeddings, in base64, that replace the prompt's tokens in [start, end)."""

    start: StrictInt
    end: StrictInt
    data: str


class CompletionBody(GenerationBody):
    """The body of /v1/completions."""

    decisions: ClassVar[Decisions] = policy.COMPLETION

    prompt: str | Items[StrictInt] | Items[str] | Items[Items[StrictInt]] | None = None
    prompt_embeds: str | Items[str] = ""
    input_embeddings: Items[SpanBody] = []
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True

    @property
    def prompts(self) -> list[Any]:
        prompt = self.prompt
        is_list = isinstance(prompt, list) and prompt and not isinstance(prompt[0], int)
        return list(prompt or ()) if is_list else [prompt]

    @property
    def payloads(self) -> list[str]:
        given = self.prompt_embeds or []
        return [given] if isinstance(given, str) else given

    @property
    def prompt_count(self) -> int:
        return len(self.payloads or self.prompts)


class TemplateBody(Body):
    """The fields besides `messages` that are passed to the chat template."""

    tools: Annotated[Items[dict[str, Any]], Field(max_length=MAX_TOOLS)] = []
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] | None = None
    documents: Items[dict[str, Any]] = []
    reasoning_effort: Effort | None = None
    mm_processor_kwargs: dict[str, Any] | None = None

    def template_options(self) -> dict[str, Any]:
        add_prompt, continues = self.add_generation_prompt, self.continue_final_message
        documents = {"documents": self.documents} if self.documents else {}
        return {
            "tools": clean_tools(self.tools),
            "add_generation_prompt": not continues if add_prompt is None else add_prompt,
            "continue_final_message": continues,
            "variables": (self.chat_template_kwargs or {}) | documents,
            "reasoning_effort": self.reasoning_effort,
            "image_options": self.mm_processor_kwargs,
        }


class FunctionName(Body):
    """The function that a `tool_choice` names."""

    name: str


class NamedToolChoice(Body):
    """A `tool_choice` that forces a call to one function."""

    type: Literal["function"] = "function"
    function: FunctionName


class AllowedTools(Body):
    """The tools that a reply may call, or must call one of."""

    mode: Literal["auto", "required"]
    tools: Annotated[Items[NamedToolChoice], Field(max_length=MAX_TOOLS)]


class AllowedToolsChoice(Body):
    """A `tool_choice` that limits calls to some of the tools. The prompt still shows them all."""

    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


class ChatBody(GenerationBody, TemplateBody):
    """The body of /v1/chat/completions."""

    decisions: ClassVar[Decisions] = policy.CHAT

    messages: Messages
    tool_choice: Literal["auto", "none", "required"] | NamedToolChoice | AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: Count | None = None
    add_special_tokens: bool = False
    include_reasoning: bool = True

    clamps_max_tokens: ClassVar[bool] = False  # to the room in the context, in place of a 400

    def callable_tools(self, shown: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Returns the tools that the reply may call, given those that the template shows."""
        return shown


class TokenizeBody(TemplateBody):
    """The body of /tokenize, with either a prompt or chat messages."""

    decisions: ClassVar[Decisions] = policy.TOKENIZE

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    """The body of /detokenize."""

    model: str | None = None
    tokens: Items[StrictInt]


class LoadAdapterBody(Body):
    """The body of /v1/load_lora_adapter."""

    decisions: ClassVar[Decisions] = policy.LORA_REQUEST

    lora_name: str
    lora_path: str


class UnloadAdapterBody(Body):
    """The body of /v1/unload_lora_adapter."""

    lora_name: str
    lora_int_id: int | None = None  # a label that the server ignores
