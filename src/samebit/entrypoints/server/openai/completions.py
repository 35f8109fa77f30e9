"""Builds replies for /v1/completions."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import cast

from samebit.engine.background import BackgroundEngine
from samebit.engine.inputs.constraints import Constraints
from samebit.engine.inputs.processor import Request
from samebit.engine.outputs.logprobs import PackedLogprobs
from samebit.engine.outputs.request_output import CompletionOutput, Logprob, RequestOutput
from samebit.entrypoints.server.encoding import lazy_list, lazy_map, lazy_text
from samebit.entrypoints.server.limits import check_prompts, check_repeats
from samebit.entrypoints.server.openai.model_registry import ModelEntry
from samebit.entrypoints.server.openai.reply import Json, Reply, up_to_rank
from samebit.entrypoints.server.openai.schemas import CompletionBody
from samebit.errors import InvalidRequestError
from samebit.processing.prompt_embeddings import InputEmbeddings
from samebit.processing.tokenization.detokenizer import Detokenizer
from samebit.processing.tokenization.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16


class _TextOffsets:
    """Tracks the character offset at which each of one choice's tokens starts."""

    def __init__(self, tokenizer: Tokenizer, request: Request, start: int) -> None:
        skip = request.params.skip_special_tokens
        self._detokenizer = Detokenizer(tokenizer, request.real_ids, skip_special_tokens=skip)
        self._length = start

    def of(self, token_ids: Sequence[int]) -> list[int]:
        starts = []
        for token_id in token_ids:
            starts.append(self._length)
            self._length += len(self._detokenizer.push(token_id))
        return starts


class CompletionReply(Reply):
    """The reply to a /v1/completions request, which may have several prompts."""

    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(
        self,
        engine: BackgroundEngine,
        body: CompletionBody,
        entry: ModelEntry,
        seed_source: str | None,
    ) -> None:
        super().__init__(engine, body, entry, seed_source)
        self._body = body
        self._repeats_prompt |= body.echo
        logprob_counts = [body.prompt_logprobs, body.logprobs if body.echo else None]
        defaults = {"max_tokens": DEFAULT_MAX_TOKENS, **engine.model.sampling_defaults}
        params = body.sampling_params(
            defaults,
            logprobs=body.logprobs,
            prompt_logprobs=max(
                (count for count in logprob_counts if count is not None), default=None
            ),
        )
        self._process_prompts(
            self._prompts(),
            params,
            add_special_tokens=body.add_special_tokens,
            cap=None if body.max_tokens is None else "max_tokens",
            constraints=Constraints(body.output_format()),
        )
        tokens = body.n * sum(len(request.prompt_ids) for request in self._requests)
        if body.echo or params.prompt_logprobs is not None:
            field = "echo" if body.echo else "prompt_logprobs"
            check_repeats(field, tokens * (1 + (params.prompt_logprobs or 0)))
        elif body.return_token_ids:
            check_repeats("return_token_ids", tokens)

    def _prompts(self) -> list[Json]:
        body = self._body
        if payloads := body.payloads:
            for name in ("prompt", "echo", "input_embeddings"):
                if getattr(body, name):
                    raise InvalidRequestError(f"{name} cannot be used with prompt_embeds.", name)
            return [
                {"prompt_embeds": self._decode_embeddings("prompt_embeds", data)}
                for data in payloads
            ]
        if body.prompt is None:
            raise InvalidRequestError("The field 'prompt' is required.", "prompt")
        check_prompts(prompts := body.prompts, self._engine.model.max_model_len)
        if body.input_embeddings and len(prompts) > 1:
            raise InvalidRequestError("input_embeddings needs a single prompt.", "input_embeddings")
        spans = [
            InputEmbeddings(
                self._decode_embeddings(f"input_embeddings[{i}]", span.data), span.start, span.end
            )
            for i, span in enumerate(body.input_embeddings)
        ]
        return [
            {
                "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
                "input_embeddings": spans or None,
            }
            for prompt in prompts
        ]

    def _begin_encoding(self) -> None:
        super()._begin_encoding()
        self._offsets: dict[int, _TextOffsets] = {}  # for each choice that has started

    def _choice(self, index: int, output: RequestOutput, choice: CompletionOutput) -> Json:
        number, request = index * self._body.n + choice.index, self._requests[index]
        is_first = number not in self._offsets
        echoes = is_first and self._body.echo
        echo, echo_offsets = self._echo(request) if echoes else ("", [])
        if is_first:
            self._offsets[number] = _TextOffsets(self._tokenizer, request, len(echo))
        logprobs = None
        if choice.logprobs is not None:
            logprobs = self._logprobs(
                [*(output.prompt_token_ids if echoes else ()), *choice.token_ids],
                cast(list[PackedLogprobs], [*[output.prompt_logprobs] * echoes, choice.logprobs]),
                echo_offsets + self._offsets[number].of(choice.token_ids),
            )
        return {
            "index": number,
            "text": lazy_text(echo + choice.text),
            "logprobs": logprobs,
            "seed": output.seed,
            **self._finish_fields(choice),
            **(self._prompt_details(output) if is_first else {}),
        }

    def _echo(self, request: Request) -> tuple[str, list[int]]:
        """Returns the prompt's text, and the offset of each of its tokens."""
        if (text := request.prompt) is not None:
            if self._body.logprobs is None:
                return text, []
            special = self._body.add_special_tokens
            return text, self._tokenizer.offsets(text, add_special_tokens=special)
        detokenizer, text, offsets = Detokenizer(self._tokenizer, skip_special_tokens=False), "", []
        for token_id in request.prompt_ids:
            offsets.append(len(text))
            text += detokenizer.push(token_id)
        return text, offsets

    def _logprobs(self, ids: list[int], parts: list[PackedLogprobs], offsets: list[int]) -> Json:
        chosen = chain.from_iterable(part.chosen() for part in parts)
        tops = (entry and self._by_text(entry) for entry in chain(*parts))
        return {
            "tokens": lazy_map(self._token_text, ids),
            "token_logprobs": lazy_list(chosen, len(ids)),
            "top_logprobs": lazy_list(tops, len(ids)),
            "text_offset": offsets,
        }

    def _token_text(self, token_id: int) -> str:
        """Writes a partial character as `bytes:...`, like OpenAI, to keep such tokens distinct."""
        text = super()._token_text(token_id)
        if "\ufffd" in text and (data := self._tokenizer.token_bytes(token_id)) != text.encode():
            return f"bytes:{data.decode('ascii', 'backslashreplace')}"
        return text

    def _by_text(self, entry: Mapping[int, Logprob]) -> dict[str, float]:
        """Maps token text to logprob. Equal texts keep the higher one, which clients look for."""
        top: dict[str, float] = {}
        for token_id, item in sorted(
            up_to_rank(entry, self._body.logprobs or 0), key=lambda x: x[1].rank
        ):
            top.setdefault(self._token_text(token_id), item.logprob)
        return top
