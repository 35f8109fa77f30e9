"""Limits the size of a batch's entries, and estimates the memory that each one needs."""

import re

from samebit.commands.batch.entries import Entry
from samebit.engine.model_info import ModelInfo
from samebit.entrypoints.server.bodies import cost_of
from samebit.entrypoints.server.limits import MAX_PROMPT_TOKENS
from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody
from samebit.entrypoints.server.pooling.schemas import PoolingBody
from samebit.errors import InvalidRequestError

MAX_ENTRY_CHARACTERS = 2**26
MAX_PARSE_BYTES = 2**28

# Bytes of memory for each of these.
_SEQUENCE_BYTES, _LISTED_ID_BYTES, _PROMPT_TOKEN_BYTES = 2**12, 64, 56
_OUTPUT_TOKEN_BYTES, _LOGPROB_BYTES = 16, 32
_TEMPLATE_TOKENS = 2**10  # what a chat's template adds to its messages
_IMAGE_BYTES = 2**25  # of its tiles, however small its file
_IMAGE_PART = re.compile(r'"type":\s*"(?:image_url|input_image|image)"')


def parse_bytes(entry: Entry) -> int:
    """Returns the memory needed to parse an entry. Too much raises `InvalidRequestError`."""
    if len(entry.text) > MAX_ENTRY_CHARACTERS:
        message = f"The entry has more than {MAX_ENTRY_CHARACTERS} characters. Split it."
        raise InvalidRequestError(message)
    size = sum(cost_of(bytearray(entry.text, "utf-8", "surrogatepass"), MAX_PARSE_BYTES))
    if size > MAX_PARSE_BYTES:
        raise InvalidRequestError(
            "The entry has too many values, or too much text, to parse in "
            f"{MAX_PARSE_BYTES >> 20} MiB. Split it."
        )
    return size


def is_oversized(entry: Entry) -> bool:
    try:
        parse_bytes(entry)
    except InvalidRequestError:
        return True
    return False


def image_bytes(text: str) -> int:
    """Estimates the memory that the images of an entry or a record take while it waits."""
    return _IMAGE_BYTES * len(_IMAGE_PART.findall(text))


def reply_bytes(body: ChatBody | CompletionBody, entry: Entry, context: int) -> int:
    """Estimates, before tokenizing, the most memory that an entry's prompts and outputs can use."""
    if isinstance(body, ChatBody):
        logprobs = 1 + (body.top_logprobs or 0) if body.logprobs else 0
        max_tokens, echoed = body.max_completion_tokens or body.max_tokens, 0
    else:
        logprobs = 0 if body.logprobs is None else 1 + body.logprobs
        max_tokens, echoed = body.max_tokens, logprobs * body.echo
    scored = max(echoed, 0 if body.prompt_logprobs is None else 1 + body.prompt_logprobs)
    text_bytes = len(entry.text) * (1 if entry.text.isascii() else 4)
    prompt_tokens = min(text_bytes + _TEMPLATE_TOKENS, body.prompt_count * context)
    output_tokens = context if max_tokens is None else min(max(max_tokens, 0), context)
    sequence = _SEQUENCE_BYTES + body.listed_ids * _LISTED_ID_BYTES
    sequence += output_tokens * (_OUTPUT_TOKEN_BYTES + logprobs * _LOGPROB_BYTES)
    prompts = prompt_tokens * (_PROMPT_TOKEN_BYTES + scored * _LOGPROB_BYTES)
    return prompts + body.sequences() * sequence + image_bytes(entry.text)


def pooling_bytes(body: PoolingBody, entry: Entry, model: ModelInfo) -> int:
    """The same for embeddings and scores. A query's tokens count once for each document."""
    tokens = min(body.count * model.max_model_len, MAX_PROMPT_TOKENS)
    if body.task == "embed":
        tokens = min(tokens, 4 * len(entry.text) + body.count * _TEMPLATE_TOKENS)
    return tokens * _PROMPT_TOKEN_BYTES + body.count * (_SEQUENCE_BYTES + 8 * model.hidden_size)
