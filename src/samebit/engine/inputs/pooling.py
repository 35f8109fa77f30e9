"""Turns texts to embed, or pairs to score, into engine requests."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import groupby

from samebit.cancellation import check_cancelled
from samebit.engine.inputs.constraints import Constraints, compile_constraints
from samebit.engine.inputs.processor import InputProcessor, Request
from samebit.errors import InvalidRequestError, PoolTooSmallError, brief, did_you_mean
from samebit.loading.pooling import vector_size
from samebit.models.pooling import Pooling
from samebit.pooling_params import PoolingParams
from samebit.processing.chat.template import ChatTemplate
from samebit.processing.pooling_texts import Limit, PairTemplate, TextReader, TooLongError
from samebit.sampling_params import RequestOutputKind, SamplingParams
from samebit.step import ModelInput

_DOCUMENT_PROMPTS = ("document", "passage", "corpus")
_NO_OUTPUT = SamplingParams(max_tokens=0, output_kind=RequestOutputKind.FINAL_ONLY)


class PoolingInputs:
    """Validates one call's inputs, and collects its `requests`. Equal inputs share a request.

    Both methods yield, for each result, the indices of the requests that it is computed from.
    """

    def __init__(
        self,
        processor: InputProcessor,
        params: PoolingParams,
        *,
        request_id: str = "",
        cache_salt: str | None = None,
        priority: int = 0,
    ) -> None:
        self._model = model = processor.model
        if not isinstance(params, PoolingParams):
            raise InvalidRequestError(f"Expected PoolingParams, not {brief(params)}.")
        if not isinstance(cache_salt, str | None):
            raise InvalidRequestError("cache_salt must be a string.", "cache_salt")
        self.pooling: Pooling = model.require_pooling()
        self.params, self.requests = params, list[Request]()
        self._indices: dict[ModelInput, int] = {}
        self._limit = self._limit_of(params)
        self._reader = TextReader(
            model.tokenizer, self._limit, add_special_tokens=params.add_special_tokens
        )
        self._id, self._request = (
            request_id,
            partial(
                Request,
                prompt=None,
                real_ids=(),
                adapter=None,
                fingerprint=model.fingerprint,
                cache_salt=cache_salt,
                params=_NO_OUTPUT,
                seed=0,
                max_tokens=0,
                error_at_limit=None,
                stop_ids=frozenset(),
                bad_words=(),
                priority=processor.checked_priority(priority),
                constraints=compile_constraints(model, (), _NO_OUTPUT, Constraints(), None),
            ),
        )

    def embed(self, inputs: Sequence[str | list[int]]) -> Iterator[tuple[int, ...]]:
        if self.pooling.task != "embed":
            raise InvalidRequestError(
                "This model is a reranker: it scores pairs of texts.", "model"
            )
        self._refuse("instruction", "max_tokens_per_query", "max_tokens_per_doc")
        self._check_dimensions()
        read = self._read_each(inputs, self._prompt(self.params.prompt_name))
        return ((index,) for index in self._added(read, "input"))

    def score(
        self, queries: Sequence[str], documents: Sequence[str], template: ChatTemplate | None = None
    ) -> Iterator[tuple[int, ...]]:
        """One query goes with every document. Several go with one document each."""
        if len(queries) not in (1, len(documents)):
            message = (
                f"Got {len(queries)} queries for {len(documents)} documents. Give one, or one each."
            )
            raise InvalidRequestError(message, "queries")
        params, cut = self.params, cache(self._cut)
        pairs = (
            (cut(query, params.max_tokens_per_query), cut(document, params.max_tokens_per_doc))
            for query, document in zip(
                [*queries] * (len(documents) if len(queries) == 1 else 1), documents, strict=True
            )
        )
        if self.pooling.task == "embed":
            return self._by_cosine(pairs)
        self._refuse("dimensions")
        read = self._pair_reader(template or self._model.template)
        return ((index,) for index in self._added((read(*pair) for pair in pairs), "documents"))

    def _by_cosine(self, pairs: Iterable[tuple[str, str]]) -> Iterator[tuple[int, ...]]:
        self._refuse("instruction", "prompt_name")
        self._check_dimensions()
        prompts = (self._prompt("query"), self._prompt("document"))
        read = cache(lambda text, prompt: next(self._read_each([text], prompt)))
        each = (read(*own) for pair in pairs for own in zip(pair, prompts, strict=True))
        indices = self._added(each, "documents", per_item=2)
        return zip(indices, indices, strict=True)

    def _pair_reader(self, template: ChatTemplate | None) -> Callable[[str, str], ModelInput]:
        model, params, prompt = self._model, self.params, self._prompt(self.params.prompt_name)
        if template is None:
            self._refuse("instruction")
            prefixed = cache(lambda query: prompt + query)
            return lambda query, document: self._reader.pair(prefixed(query), document)
        formatter = PairTemplate(
            *(template, model.markers, model.tokenizer, self._limit),
            instruction=params.instruction or prompt,
            adds_generation_prompt=self.pooling.adds_generation_prompt,
        )
        return partial(formatter.pair, self._reader)

    def _read_each(self, inputs: Sequence[str | list[int]], prompt: str) -> Iterator[ModelInput]:
        for is_text, group in groupby(inputs, lambda given: isinstance(given, str)):
            if is_text:
                yield from self._reader.texts([f"{prompt}{text}" for text in group])
                continue
            if prompt and self.params.prompt_name:
                raise InvalidRequestError("prompt_name needs texts, not token ids.", "prompt_name")
            for ids in group:
                assert isinstance(ids, list)
                self._model.check_ids("input", ids)
                yield self._reader.token_ids(ids)

    def _added(self, inputs: Iterator[ModelInput], field: str, per_item: int = 1) -> Iterator[int]:
        """Yields the index of each input's request. An error names the item that caused it."""
        count = 0
        try:
            for count, given in enumerate(inputs, 1):
                check_cancelled()
                if not given.token_ids:
                    raise InvalidRequestError(
                        f"{field}[{(count - 1) // per_item}] is empty.", field
                    )
                if (index := self._indices.setdefault(given, len(self.requests))) == len(
                    self.requests
                ):
                    self._model.check_ids(field, [max(given.token_ids)])
                    row = given.end - 1 if self.pooling.mode == "last" else 0
                    request_id = f"{self._id}-{index}" if self._id else str(index)
                    self.requests.append(
                        self._request(id=request_id, input=given, pooled_position=row)
                    )
                yield index
        except TooLongError as error:
            raise self._too_long(f"{field}[{count // per_item}]", error, field) from None

    def _too_long(self, item: str, error: TooLongError, field: str) -> InvalidRequestError:
        limit, is_asked = self._limit.tokens, self._limit.side is not None
        if is_asked:
            message = f"{item} cannot be truncated to {limit} tokens: what must stay is too long."
            return InvalidRequestError(message, "truncate_prompt_tokens")
        return self._model.context_length_error(
            f"{item} comes to {error.tokens} tokens, and this model's maximum context length is "
            f"{limit} tokens. Shorten it, or set truncate_prompt_tokens to -1.",
            field,
        )

    def _limit_of(self, params: PoolingParams) -> Limit:
        model, keep = self._model, params.truncate_prompt_tokens
        if not keep:
            return Limit(model.max_model_len, None)
        if model.is_limited_by_pool and not 0 < keep <= model.max_model_len:
            raise PoolTooSmallError(
                f"truncate_prompt_tokens={keep} would make the result depend on the size of the KV "
                f"pool. Give at most {model.max_model_len}, or set --max-model-len.",
                "truncate_prompt_tokens",
            )
        if keep > model.max_model_len:
            raise model.context_length_error(
                f"truncate_prompt_tokens is {keep}, and this model's maximum context length is "
                f"{model.max_model_len} tokens. Lower it, or give -1.",
                "truncate_prompt_tokens",
            )
        return Limit(model.max_model_len if keep < 0 else keep, params.truncation_side or "right")

    def _prompt(self, name: str | None) -> str:
        """As in sentence-transformers, any model takes the names of a query and of a document."""
        prompts = self.pooling.prompts
        names = (name, *_DOCUMENT_PROMPTS) if name in _DOCUMENT_PROMPTS else (name,)
        if found := [prompts[own] for own in names if own and own in prompts]:
            return found[0]
        if name not in (None, "query", *_DOCUMENT_PROMPTS):
            known = did_you_mean(str(name), prompts) or f" It has {brief([*prompts], 200)}."
            raise InvalidRequestError(
                f"This model has no prompt {brief(name)}.{known}", "prompt_name"
            )
        return self.pooling.default_prompt

    def _cut(self, text: str, tokens: int) -> str:
        return self._reader.cut(text, tokens) if tokens else text

    def _check_dimensions(self) -> None:
        size = vector_size(self.pooling, self._model.hidden_size)
        if (wanted := self.params.dimensions or 0) > size:
            message = f"dimensions is {wanted}, and this model's vectors have {size}."
            raise InvalidRequestError(message, "dimensions")

    def _refuse(self, *names: str) -> None:
        for name in names:
            if getattr(self.params, name):
                raise InvalidRequestError(
                    f"{name} does not apply to this call on this model.", name
                )
