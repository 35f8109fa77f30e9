"""Turns a caller's prompt and parameters into a validated `Request`, or rejects them.

All of this runs on the caller's side, before the request reaches the step loop.
"""

import dataclasses
import hashlib
from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass, field

from samebit.engine.inputs.adapters import AdapterStore, LoadedAdapter
from samebit.engine.inputs.constraints import CompiledConstraints, Constraints, compile_constraints
from samebit.engine.inputs.prompts import ParsedPrompt, Prompt, read_prompt
from samebit.engine.inputs.seeds import derived_seed, fresh_seed
from samebit.engine.model_info import ModelInfo
from samebit.errors import InvalidRequestError, PoolTooSmallError, brief
from samebit.policy.screening import log_once
from samebit.processing.images.processor import DecodedImage
from samebit.processing.tokenization.bad_words import bad_word_ids
from samebit.processing.tokenization.tokenizer import TooManyTokensError
from samebit.sampling_params import SamplingParams, is_integer
from samebit.step import ModelInput


@dataclass
class ResumeState:
    """What one choice has produced so far, from which another engine can resume it."""

    output_ids: list[int] = field(default_factory=list)
    scored: int = 0  # how many prompt tokens have their logprobs
    cached_tokens: int | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class Request:
    """A validated, tokenized request, with its own copy of everything that decides its answer."""

    id: Hashable
    prompt: str | None
    input: ModelInput
    real_ids: Sequence[int]  # the prompt's ids, without placeholders for prompt embeddings
    images: Sequence[DecodedImage] = ()
    adapter: LoadedAdapter | None  # referenced here, so that a reload cannot free it
    fingerprint: str
    cache_salt: str | None
    params: SamplingParams
    seed: int
    max_tokens: int  # no more than the context has room for
    # Set if the KV pool lowered `max_tokens`. Reaching the limit is then an error, because the
    # amount of free memory must not change a reply.
    error_at_limit: InvalidRequestError | None
    stop_ids: frozenset[int]
    bad_words: Sequence[Sequence[int]]  # the ids of each spelling
    priority: int
    constraints: CompiledConstraints
    # Each choice's recorded or traced tokens. They are all computed at once, and the
    # choice ends at the first sampled token that differs.
    expected_ids: Sequence[tuple[int, ...]] = ()
    # For resuming another engine's request: the unfinished choices, by number.
    resumed: Mapping[int, ResumeState] | None = None
    pooled_position: int | None = None  # for a pooling model, the position of the result

    @property
    def prompt_ids(self) -> tuple[int, ...]:
        return self.input.token_ids


@dataclass(frozen=True)
class InputProcessor:
    """Validates and tokenizes prompts and parameters into `Request`s. It is thread-safe."""

    model: ModelInfo
    adapters: AdapterStore
    engine_seed: int | None
    max_logprobs: int
    uses_priorities: bool

    def process(
        self,
        request_id: Hashable,
        prompt: Prompt,
        params: SamplingParams,
        *,
        adapter: LoadedAdapter | None = None,
        add_special_tokens: bool = True,
        seed_source: str | None = None,
        constraints: Constraints | None = None,
        priority: int = 0,
    ) -> Request:
        """Returns the request, or raises `InvalidRequestError`. A grammar can take seconds.

        If the engine has a seed and the request has none, its seed derives from `seed_source`, or
        else from the prompt.
        """
        self.model.require_generation()
        if not isinstance(params, SamplingParams):
            raise InvalidRequestError(f"Expected SamplingParams, not {brief(params)}.")
        model, params = self.model, dataclasses.replace(params)
        parsed = self._read_and_truncate(prompt, params, add_special_tokens)
        room = model.max_model_len - parsed.input.end
        stop_ids = frozenset(params.stop_token_ids or ())
        stop_ids |= frozenset() if params.ignore_eos else model.eos_token_ids
        bad_words: Sequence[Sequence[int]] = ()
        if words := tuple(params.bad_words or ()):
            bad_words = bad_word_ids(model.tokenizer, words, model.vocab_size, parsed.cache_salt)
        self._check_params(params, stop_ids, {ids[-1] for ids in bad_words}, room)
        if parsed.has_placeholders and params.prompt_logprobs is not None:
            message = "prompt_logprobs needs tokens to score, and prompt_embeds has none."
            raise InvalidRequestError(message, "prompt_logprobs")
        max_tokens = room if params.max_tokens is None else min(params.max_tokens, room)
        error_at_limit = None
        if model.is_limited_by_pool and max_tokens != params.max_tokens:
            message = f"The reply is unfinished at the context limit, {model.max_model_len} tokens."
            error_at_limit = model.context_length_error(message, "max_tokens")
        return Request(
            id=request_id,
            prompt=parsed.text,
            input=dataclasses.replace(parsed.input, adapter=adapter.digest if adapter else None),
            real_ids=parsed.real_ids,
            images=parsed.images,
            adapter=adapter,
            fingerprint=fingerprint_with(model, adapter),
            cache_salt=parsed.cache_salt,
            params=params,
            seed=self._seed(params, parsed.input, seed_source),
            max_tokens=max_tokens,
            error_at_limit=error_at_limit,
            stop_ids=stop_ids,
            bad_words=bad_words,
            expected_ids=[(*trace,)] * params.n if (trace := params.trace_decode_token_ids) else (),
            priority=self.checked_priority(priority),
            constraints=compile_constraints(
                model, parsed.real_ids, params, constraints or Constraints(), parsed.cache_salt
            ),
        )

    def _read_and_truncate(
        self, given: Prompt, params: SamplingParams, add_special_tokens: bool
    ) -> ParsedPrompt:
        """Returns the tokenized prompt. It is truncated only if the request asks for that."""
        model, limit, keep = self.model, self.model.max_model_len, params.truncate_prompt_tokens
        most = None if keep and keep <= limit else limit
        try:
            prompt = read_prompt(model, given, add_special_tokens=add_special_tokens, most=most)
        except TooManyTokensError as error:
            raise self._too_long(error.count, "over ") from None
        if keep == -1:
            keep = max(1, limit - (1 if params.max_tokens is None else params.max_tokens))
            if model.is_limited_by_pool and keep < prompt.input.end:
                raise PoolTooSmallError(
                    "truncate_prompt_tokens=-1 would make the answer depend on the size of the KV "
                    "pool, which limits the context here. Give a number, or set --max-model-len.",
                    "truncate_prompt_tokens",
                )
        prompt = prompt.truncated(keep, params.truncation_side) if keep else prompt
        if prompt.input.end + (params.max_tokens != 0) > limit:
            raise self._too_long(prompt.input.end)
        return prompt

    def _too_long(self, tokens: int, bound: str = "") -> InvalidRequestError:
        error = self.model.context_length_error(
            f"The prompt has {bound}{tokens} tokens, and this model's maximum context length is "
            f"{self.model.max_model_len} tokens, output included. Shorten the prompt.",
            "prompt",
        )
        error.overflow = (tokens, self.model.max_model_len - 1)
        return error

    def checked_priority(self, priority: int) -> int:
        if not is_integer(priority) or abs(priority) > 2**63:
            message = f"priority must be an integer of 64 bits, not {brief(priority)}."
            raise InvalidRequestError(message, "priority")
        if priority and not self.uses_priorities:
            log_once("priority changes nothing without --scheduling-policy priority.")
        return int(priority) if self.uses_priorities else 0

    def _check_params(
        self, params: SamplingParams, stop_ids: Set[int], bad_ids: Set[int], room: int
    ) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias", "trace_decode_token_ids"):
            self.model.check_ids(name, list(getattr(params, name) or ()))
        for name in ("logprobs", "prompt_logprobs"):
            self.check_num_logprobs(name, getattr(params, name) or 0)
        trace = params.trace_decode_token_ids or ()
        for name, least in (
            ("min_tokens", params.min_tokens),
            ("trace_decode_token_ids", len(trace)),
        ):
            if least > room:
                message = f"{name} is {least} tokens, and the context has room for {room} more."
                raise self.model.context_length_error(message, name)
        candidates = params.allowed_token_ids or range(self.model.vocab_size)
        if all(map((suppressed := self.model.suppressed_ids).__contains__, candidates)):
            message = "The model's generation_config.json suppresses all of allowed_token_ids."
            raise InvalidRequestError(message, "allowed_token_ids")
        if all(i in bad_ids or i in suppressed for i in candidates):
            raise InvalidRequestError("bad_words could ban every allowed token.", "bad_words")
        if params.min_tokens and not any(
            i not in stop_ids and i not in suppressed and i not in bad_ids for i in candidates
        ):
            raise InvalidRequestError(
                "min_tokens cannot be met: every allowed token is a stop token.", "min_tokens"
            )

    def check_num_logprobs(self, name: str, count: int) -> None:
        if count > self.max_logprobs:
            message = f"{name} is {brief(count)}, and --max-logprobs allows {self.max_logprobs}."
            raise InvalidRequestError(message, name)

    def _seed(self, params: SamplingParams, prompt: ModelInput, source: str | None) -> int:
        if params.seed is not None:
            return params.seed
        if self.engine_seed is None:
            # Greedy sampling ignores the seed, but tool call ids derive from it.
            return 0 if params.is_greedy else fresh_seed()
        if source is not None:
            return derived_seed(self.engine_seed, source)
        spans = [[span.start, hashlib.sha256(span.data).hexdigest()] for span in prompt.embeddings]
        spans += ([span.start, span.tile.digest.hex()] for span in prompt.images)
        return derived_seed(self.engine_seed, [*prompt.token_ids, *spans])


def fingerprint_with(model: ModelInfo, adapter: LoadedAdapter | None) -> str:
    return f"{model.fingerprint}-lora-{adapter.digest[:16]}" if adapter else model.fingerprint
