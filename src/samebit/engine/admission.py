"""Turns what a caller gave into a request that cannot hurt the engine, or refuses it.

All of it runs on the caller's side, before the step loop hears of the request.
"""

import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NotRequired, TypeAlias, TypedDict

from samebit.errors import InvalidRequestError, brief, did_you_mean
from samebit.sampling.params import SamplingParams, token_id_list
from samebit.sampling.seeds import derived_seed, fresh_seed
from samebit.text.chat_template import ChatTemplate
from samebit.text.tokenizer import Tokenizer


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str | None]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str | None]  # the text that the ids stand for, only to be handed back
    cache_salt: NotRequired[str | None]


Prompt: TypeAlias = str | Sequence[int] | TextPrompt | TokensPrompt


@dataclass(frozen=True, kw_only=True)
class ServedModel:
    """What callers may know of the loaded model."""

    name: str
    fingerprint: str
    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_token_ids: frozenset[int]
    sampling_defaults: Mapping[str, Any]

    def chat_template(self) -> ChatTemplate:
        if self.template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template.", "messages"
            )
        return self.template


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """Everything that decides an answer, resolved and copied."""

    id: Hashable
    prompt: str | None
    prompt_ids: tuple[int, ...]
    cache_salt: str | None
    params: SamplingParams
    seed: int
    max_tokens: int  # no more than the context has room for
    stop_ids: frozenset[int]


class Admission:
    """Safe to share between threads."""

    def __init__(self, model: ServedModel, engine_seed: int | None, max_logprobs: int) -> None:
        self.model = model
        self.engine_seed = engine_seed
        self._max_logprobs = max_logprobs

    def admit(
        self,
        request_id: Hashable,
        prompt: Prompt,
        params: SamplingParams,
        *,
        add_special_tokens: bool = True,
        seed_source: int | str | None = None,
    ) -> Request:
        """Under an engine seed, a missing seed derives from `seed_source`, or else the prompt."""
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"Expected SamplingParams, not {brief(params)}.")
        params = dataclasses.replace(params)
        text, ids, salt = self._read_prompt(prompt, add_special_tokens)
        room = self.model.max_model_len - (params.max_tokens != 0)
        if (keep := params.truncate_prompt_tokens) is not None:
            keep = max(1, self.model.max_model_len - (params.max_tokens or 1)) if keep < 0 else keep
            text, ids = (text, ids) if len(ids) <= keep else (None, ids[-keep:])
        if len(ids) > room:
            raise InvalidRequestError(
                f"The prompt has {len(ids)} tokens, and this model's maximum context length is "
                f"{self.model.max_model_len} tokens, output included. Shorten the prompt.",
                "prompt",
            )
        room = self.model.max_model_len - len(ids)
        stop_ids = frozenset(params.stop_token_ids or ())
        stop_ids |= frozenset() if params.ignore_eos else self.model.eos_token_ids
        self._check_params(params, stop_ids, room)
        return Request(
            id=request_id,
            prompt=text,
            prompt_ids=tuple(ids),
            cache_salt=salt,
            params=params,
            seed=self._seed(params, ids if seed_source is None else seed_source),
            max_tokens=room if params.max_tokens is None else min(params.max_tokens, room),
            stop_ids=stop_ids,
        )

    def _read_prompt(
        self, prompt: Prompt, add_special_tokens: bool
    ) -> tuple[str | None, list[int], str | None]:
        given: Mapping[str, Any]
        if isinstance(prompt, Mapping):
            given = {name: value for name, value in prompt.items() if value is not None}
        else:
            given = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for name, value in given.items():
            if name not in (known := TokensPrompt.__annotations__):
                hint = did_you_mean(str(name), known)
                raise InvalidRequestError(f"A prompt has no field {brief(name)}.{hint}", "prompt")
            if name != "prompt_token_ids" and not isinstance(value, str):
                raise InvalidRequestError(f"{name} must be a string, not {brief(value)}.", name)
        if "prompt_token_ids" in given:
            ids = token_id_list("prompt", given["prompt_token_ids"])
        else:
            text = given.get("prompt", "")
            ids = self.model.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if not ids or not given.keys() - {"cache_salt"}:
            raise InvalidRequestError("The prompt is empty. It needs at least one token.", "prompt")
        self._check_ids("prompt", ids)
        return given.get("prompt"), ids, given.get("cache_salt")

    def _check_params(self, params: SamplingParams, stop_ids: frozenset[int], room: int) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            self._check_ids(name, list(getattr(params, name) or ()))
        for name in ("logprobs", "prompt_logprobs"):
            if (count := getattr(params, name) or 0) > self._max_logprobs:
                raise InvalidRequestError(
                    f"{name} asks for {count} alternatives, and --max-logprobs allows "
                    f"{self._max_logprobs}.",
                    name,
                )
        if params.min_tokens > room:
            raise InvalidRequestError(
                f"min_tokens is {params.min_tokens}, and the context has room for {room} more.",
                "min_tokens",
            )
        candidates = params.allowed_token_ids or range(self.model.vocab_size)
        if params.min_tokens and stop_ids.issuperset(candidates):
            raise InvalidRequestError(
                "min_tokens cannot be met: every allowed token is a stop token.", "min_tokens"
            )

    def _check_ids(self, name: str, ids: list[int]) -> None:
        size = self.model.vocab_size
        if ids and not 0 <= min(ids) <= max(ids) < size:
            outside = min(ids) if min(ids) < 0 else max(ids)
            raise InvalidRequestError(
                f"{name} holds the token id {brief(outside)}, outside the vocabulary of {size}.",
                name,
            )

    def _seed(self, params: SamplingParams, source: int | str | list[int]) -> int:
        if params.seed is not None:
            return params.seed
        return fresh_seed() if self.engine_seed is None else derived_seed(self.engine_seed, source)
