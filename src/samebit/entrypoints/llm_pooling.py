"""The methods with which `LLM` embeds texts and scores pairs."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

from samebit.engine.inputs.pooling import PoolingInputs
from samebit.engine.inputs.prompts import Prompt, fields_of
from samebit.engine.outputs.pooling import (
    EmbeddingOutput,
    EmbeddingRequestOutput,
    PooledOutput,
    ScoringOutput,
    ScoringRequestOutput,
    embedding,
    score,
)
from samebit.entrypoints.llm_base import (
    LLMBase,
    as_batch,
    check_arguments,
    on_one_version,
    per_prompt,
    tokenization_changes,
)
from samebit.entrypoints.progress import progress_bar
from samebit.errors import InvalidRequestError, brief
from samebit.pooling_params import PoolingParams
from samebit.processing.chat.template import ChatTemplate
from samebit.sampling_params import token_id_list

# A result's place: the inputs of its part of a call, and the indices of its requests among them.
_Place: TypeAlias = tuple[PoolingInputs, tuple[int, ...]]


class PoolingMethods(LLMBase):
    """The part of `LLM` that serves embedding models and rerankers."""

    @on_one_version
    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | Sequence[PoolingParams] | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        **others: Any,
    ) -> list[EmbeddingRequestOutput]:
        """Returns a vector for each text or list of token ids. If any is invalid, none is run."""
        check_arguments(self.embed, _without_nulls(others))
        fields = [*map(fields_of, as_batch(prompts))]
        each = zip(per_prompt("pooling_params", pooling_params, len(fields)), fields, strict=True)
        places: list[_Place] = []
        for (given, salt), group in groupby(each, lambda own: (own[0], own[1].get("cache_salt"))):
            params = _params(given, truncate_prompt_tokens, tokenization_kwargs)
            inputs = PoolingInputs(
                self._background.input_processor, params, cache_salt=salt or cache_salt
            )
            places += ((inputs, own) for own in inputs.embed([_text_or_ids(x) for _, x in group]))
        return [
            EmbeddingRequestOutput(
                str(number),
                EmbeddingOutput(embedding(outputs[0].row, inputs.pooling, inputs.params).tolist()),
                *_about(outputs),
            )
            for number, (inputs, outputs) in enumerate(self._pool(places, "Embedding", use_tqdm))
        ]

    @on_one_version
    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        /,
        *,
        use_tqdm: bool = True,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        chat_template: str | None = None,
        cache_salt: str | None = None,
        **others: Any,
    ) -> list[ScoringRequestOutput]:
        """Scores one query with each document, or each query with its own document."""
        check_arguments(self.score, _without_nulls(others))
        params = _params(pooling_params, truncate_prompt_tokens, tokenization_kwargs)
        inputs = PoolingInputs(self._background.input_processor, params, cache_salt=cache_salt)
        template = None
        if chat_template is not None:
            tokens, date = (
                self._model.tokenizer.special_tokens,
                self._background.args.chat_template_date,
            )
            template = ChatTemplate(chat_template, tokens, date)
        found = inputs.score(_texts("queries", queries), _texts("documents", documents), template)
        places = [(inputs, own) for own in found]
        return [
            ScoringRequestOutput(
                str(number),
                ScoringOutput(score([own.row for own in outputs], inputs.pooling, params)),
                *_about(outputs),
            )
            for number, (_, outputs) in enumerate(self._pool(places, "Scoring", use_tqdm))
        ]

    def _pool(
        self, places: Sequence[_Place], label: str, show_progress: bool
    ) -> Iterable[tuple[PoolingInputs, list[PooledOutput]]]:
        parts = dict.fromkeys(inputs for inputs, _ in places)
        requests, outputs = [request for inputs in parts for request in inputs.requests], {}
        with (
            progress_bar(label, len(requests), enabled=show_progress) as advance,
            closing(self._background.results(requests)) as results,
        ):
            for index, output in results:
                assert isinstance(output, PooledOutput)
                outputs[requests[index]] = output
                advance()
        return ((inputs, [outputs[inputs.requests[i]] for i in own]) for inputs, own in places)


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _params(
    given: object, truncate: int | None, options: Mapping[str, Any] | None
) -> PoolingParams:
    if not isinstance(params := PoolingParams() if given is None else given, PoolingParams):
        raise InvalidRequestError(f"Expected PoolingParams, not {brief(given)}.", "pooling_params")
    changes = {"truncate_prompt_tokens": truncate} | _without_nulls(tokenization_changes(options))
    return replace(params, **_without_nulls(changes))


def _text_or_ids(fields: Mapping[str, Any]) -> str | list[int]:
    if names := fields.keys() & {"prompt_embeds", "input_embeddings"}:
        raise InvalidRequestError(f"embed takes texts or token ids, not {min(names)}.", "prompts")
    if isinstance(text := fields.get("prompt"), str) and "prompt_token_ids" not in fields:
        return text
    return token_id_list("prompt", fields.get("prompt_token_ids"))


def _texts(name: str, given: object) -> Sequence[str]:
    texts = [given] if isinstance(given, str) else [*given] if isinstance(given, Iterable) else None
    if (
        texts is None
        or isinstance(given, Mapping)
        or not all(isinstance(text, str) for text in texts)
    ):
        raise InvalidRequestError(f"{name} must be a text or a list of texts.", name)
    return texts


def _about(outputs: Sequence[PooledOutput]) -> tuple[list[int], int, str]:
    ids = [token_id for output in outputs for token_id in output.prompt_token_ids]
    return ids, sum(output.num_cached_tokens for output in outputs), outputs[0].system_fingerprint
