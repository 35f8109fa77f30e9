"""Implements the routes of the tokenizer. A long reply is returned with its size in memory."""

import sys
from array import array
from collections import Counter

from samebit.cancellation import check_cancelled
from samebit.engine.inputs.adapters import LoadedAdapter
from samebit.engine.inputs.chats import render_chat
from samebit.engine.inputs.prompts import read_chat
from samebit.engine.model_info import ModelInfo
from samebit.entrypoints.server.encoding import LazyList, lazy_text
from samebit.entrypoints.server.limits import check_detokenized
from samebit.entrypoints.server.openai.reply import Json
from samebit.entrypoints.server.openai.schemas import (
    ChatBody,
    DetokenizeBody,
    TemplateBody,
    TokenizeBody,
)
from samebit.errors import InvalidRequestError
from samebit.processing.tokenization.detokenizer import Detokenizer

_BATCH_TOKENS = 2**12


def tokenize(
    model: ModelInfo, body: TokenizeBody, adapter: LoadedAdapter | None
) -> tuple[Json, int]:
    """Returns the token ids that a generation request with this prompt or chat would get."""
    if (body.prompt is None) == (body.messages is None):
        raise InvalidRequestError("Give either prompt or messages.", "prompt")
    special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
    if body.prompt is None:
        chat = render_chat(model, body.messages, adapter=adapter, **body.template_options())
        ids = read_chat(model, chat, add_special_tokens=special).ids
    else:
        for name in sorted(body.model_fields_set & TemplateBody.model_fields.keys()):
            raise InvalidRequestError(f"{name} applies to messages, and not to a prompt.", name)
        ids = model.tokenizer.encode(body.prompt, add_special_tokens=special)
    packed = array("i", ids)
    names = LazyList(map(model.tokenizer.token_name, packed), _BATCH_TOKENS)
    reply = {
        "count": len(packed),
        "max_model_len": model.max_model_len,
        "tokens": LazyList(packed, _BATCH_TOKENS),
        "token_strs": names if body.return_token_strs else None,
    }
    return reply, sys.getsizeof(packed)


def count_tokens(model: ModelInfo, body: ChatBody, adapter: LoadedAdapter | None) -> int:
    """Returns the length of a chat's prompt, even if it does not fit the context."""
    chat = render_chat(model, body.messages, adapter=adapter, **body.template_options())
    return len(read_chat(model, chat, add_special_tokens=body.add_special_tokens)[0])


def tokenizer_info(model: ModelInfo) -> Json:
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **dict.fromkeys(("bos_token", "eos_token", "pad_token", "unk_token")),
        **model.tokenizer.special_tokens,
        "model_max_length": model.max_model_len,
        "chat_template": model.template.source if model.template else None,
    }


def detokenize(model: ModelInfo, body: DetokenizeBody) -> tuple[Json, int]:
    ids, tokenizer = body.tokens, model.tokenizer
    model.check_ids("tokens", ids)
    check_detokenized(sum(len(tokenizer.token_bytes(i)) * n for i, n in Counter(ids).items()))
    detokenizer, parts = Detokenizer(tokenizer, skip_special_tokens=False), []
    for start in range(0, len(ids), _BATCH_TOKENS):
        check_cancelled()
        parts.append("".join(map(detokenizer.push, ids[start : start + _BATCH_TOKENS])))
    text = "".join([*parts, detokenizer.flush()])
    return {"prompt": lazy_text(text)}, sys.getsizeof(text)
