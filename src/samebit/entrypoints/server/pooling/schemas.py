"""Pydantic models of the bodies that ask for embeddings, scores and rankings."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Annotated, Any, ClassVar, Literal, TypeAlias

from pydantic import Field, StrictInt, StrictStr

from samebit.entrypoints.server.limits import MAX_SEQUENCES
from samebit.entrypoints.server.openai.schemas import Body, Count, Items
from samebit.errors import InvalidRequestError
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions
from samebit.pooling_params import PoolingParams

_Texts: TypeAlias = StrictStr | Items[StrictStr]


class PoolingBody(Body):
    """The fields that all pooling routes share."""

    task: ClassVar[Literal["embed", "score"]]

    model: str | None = None
    use_activation: bool | None = None
    add_special_tokens: bool | None = None
    truncate_prompt_tokens: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    prompt_name: str | None = None
    cache_salt: str | None = None
    request_id: str | None = Field(None, max_length=256, pattern=r"^\P{C}*$")
    priority: int = 0

    @property
    def count(self) -> int:
        """The number of results."""
        raise NotImplementedError

    def check_values(self) -> None:
        self.params()
        if self.count > MAX_SEQUENCES:
            message = f"The request has {self.count} texts, and the limit is {MAX_SEQUENCES}."
            raise InvalidRequestError(f"{message} Split it.", self.count_field)

    @property
    def count_field(self) -> str:
        return "input" if self.task == "embed" else "documents"

    def params(self, **changes: Any) -> PoolingParams:
        given = {own.name: getattr(self, own.name, None) for own in fields(PoolingParams)} | changes
        return PoolingParams(**{name: value for name, value in given.items() if value is not None})


class EmbeddingBody(PoolingBody):
    """The body of /v1/embeddings."""

    decisions: ClassVar[Decisions] = policy.EMBEDDING
    task = "embed"

    input: StrictStr | Items[StrictStr] | Items[StrictInt] | Items[Items[StrictInt]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None
    input_type: str | None = None  # another name for `prompt_name`

    @property
    def inputs(self) -> list[str | list[int]]:
        given: Any = self.input
        return [given] if isinstance(given, str) or (given and isinstance(given[0], int)) else given

    @property
    def count(self) -> int:
        return len(self.inputs)

    def check_values(self) -> None:
        if not self.inputs:
            raise InvalidRequestError("input is an empty list. Give at least one text.", "input")
        super().check_values()

    def params(self, **changes: Any) -> PoolingParams:
        name = self.input_type and self.input_type.removeprefix("search_")
        if name and self.prompt_name not in (None, name):
            raise InvalidRequestError("input_type and prompt_name disagree.", "input_type")
        return super().params(prompt_name=name or self.prompt_name, **changes)


class PairsBody(PoolingBody):
    """The fields that scoring and reranking share."""

    decisions: ClassVar[Decisions] = policy.SCORE
    task = "score"

    instruction: str | None = None
    max_tokens_per_query: Count | None = None
    max_tokens_per_doc: Count | None = None

    @property
    def pairs(self) -> tuple[list[str], list[str]]:
        """The queries and the documents."""
        raise NotImplementedError

    @property
    def count(self) -> int:
        return len(self.pairs[1])


class ScoreBody(PairsBody):
    """The body of /v1/score, in each of vLLM's spellings."""

    queries: _Texts | None = None
    documents: _Texts | None = None
    items: _Texts | None = None
    text_1: _Texts | None = None
    text_2: _Texts | None = None
    data_1: _Texts | None = None
    data_2: _Texts | None = None

    @property
    def pairs(self) -> tuple[list[str], list[str]]:
        queries = self._one_of("queries", "text_1", "data_1")
        return queries, self._one_of("documents", "text_2", "data_2", "items")

    def _one_of(self, *names: str) -> list[str]:
        given = [value for name in names if (value := getattr(self, name)) is not None]
        if len(given) != 1:
            raise InvalidRequestError(f"Give exactly one of {', '.join(names)}.", names[0])
        return [given[0]] if isinstance(given[0], str) else given[0]


class Document(Body):
    """A document in the form of an object."""

    text: StrictStr


class RerankBody(PairsBody):
    """The body of /v1/rerank and /v2/rerank."""

    query: StrictStr
    documents: StrictStr | Annotated[list[StrictStr | Document], Field(fail_fast=True)]
    top_n: Count = 0  # all
    return_documents: bool = True

    @property
    def pairs(self) -> tuple[list[str], list[str]]:
        given = [self.documents] if isinstance(self.documents, str) else self.documents
        return [self.query], [own if isinstance(own, str) else own.text for own in given]


POOLING_BODIES: Mapping[str, type[PoolingBody]] = {
    "/v1/embeddings": EmbeddingBody,
    **dict.fromkeys(("/v1/score", "/score"), ScoreBody),
    **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), RerankBody),
}
