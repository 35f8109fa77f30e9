"""The base of a request body that is answered by translating it to a chat's."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import ModelWrapValidatorHandler, model_validator

from samebit.entrypoints.server.openai.schemas import Body, ChatBody
from samebit.entrypoints.server.translation.fields import Json, pass_over
from samebit.processing.replies.tools import clean_tools


class TranslatedChat(ChatBody):
    """A chat that came by another route. It is always run as a stream."""

    clamps_max_tokens: ClassVar[bool] = True  # agents ask for more than most contexts hold

    offered_tools: list[dict[str, Any]] | None = None  # if its messages add to `tools` or take away

    def callable_tools(self, shown: list[Json]) -> list[Json]:
        return shown if self.offered_tools is None else clean_tools(self.offered_tools)

    def template_options(self) -> dict[str, Any]:
        return super().template_options() | {"later_system_as_user": True}


class TranslatedBody(Body):
    """The fields that mean the same in a chat, some of which the protocols themselves lack."""

    spellings: ClassVar[Mapping[str, str]] = {}  # this protocol's names for a chat's fields

    model: str | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache_salt: str | None = None
    priority: int = 0
    return_token_ids: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _without_unknown(cls, given: object, validate: ModelWrapValidatorHandler[Self]) -> Self:
        if isinstance(given, dict):
            known = cls.model_fields.keys() | cls.decisions.keys()
            pass_over(name for name in given if name not in known)
            given = {name: value for name, value in given.items() if name in known}
        return validate(given)

    def as_chat(self, **fields: Any) -> TranslatedChat:
        """Returns a chat with these `fields`, and the ones that need no translation."""
        shared = {name: getattr(self, name) for name in TranslatedBody.model_fields}
        fixed = {"stream": True, "return_tokens_as_token_ids": False}
        return TranslatedChat.model_validate(shared | fixed | fields)
