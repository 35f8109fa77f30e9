"""A tiny model that plays an agent's part from a script, and calls to the agents' routes."""

import json
from contextlib import contextmanager
from unittest import mock

import anthropic

from samebit.engine.inputs.processor import InputProcessor
from samebit.sampling import SamplerInputBuilder
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.servers import _TLS
from tests.support.tokenizers import EOS
from tests.support.tools import MARKERS, SCHEMA, TIDES

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
# Like Qwen3's, it writes a past turn as the model did, reasoning included.
TEMPLATE = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}{% for call in m.tool_calls %}"
    "<tool_call>\n{{ call.function | tojson }}\n</tool_call>{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
FUNCTION = {"name": "tides", "description": "High water.", "parameters": SCHEMA}
RESPONSES_TOOL = {"type": "function", **FUNCTION}
MESSAGES_TOOL = {"name": "tides", "description": "High water.", "input_schema": SCHEMA}
THOUGHT = "<think>\nHm, Cádiz.\n</think>\n\n"
CALL = f"<tool_call>\n{TIDES}\n</tool_call>"


def write_agent_model(folder, template=TEMPLATE, context=2048):
    config = tiny_config("qwen2", max_position_embeddings=context, rope_scaling=None)
    write_checkpoint(folder, config)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    settings |= {"chat_template": template, "additional_special_tokens": MARKERS}
    path.write_text(json.dumps(settings))
    return folder


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@contextmanager
def script(server, *speeches):
    """The model says each speech in turn, and repeats the last. Gives the engine's requests."""
    tokenizer, requests, ids_by_seed = server.background.model.tokenizer, [], {}
    process, after = InputProcessor.process, SamplerInputBuilder.after

    def noted(*arguments, **keywords):
        request = process(*arguments, **keywords)
        speech = speeches[min(len(requests), len(speeches) - 1)]
        ids_by_seed[request.seed] = [*tokenizer.encode(speech, add_special_tokens=False), EOS]
        requests.append(request)
        return request

    def scripted(rule, *tokens):
        draw = after(rule, *tokens)
        ids = ids_by_seed[draw.seed]
        return draw._replace(allowed_ids=[ids[min(draw.position, len(ids) - 1)]])

    with (
        mock.patch.object(InputProcessor, "process", noted),
        mock.patch.object(SamplerInputBuilder, "after", scripted),
    ):
        yield requests


def anthropic_client(server, **options):
    options = {"api_key": "none", "max_retries": 0} | options
    http = anthropic.DefaultHttpxClient(verify=_TLS)
    return anthropic.Anthropic(base_url=server.url, http_client=http, **options)


def named_events(server, path, **body):
    """The events of a stream, once each is seen to be named by its type."""
    response = server.http.post(path, json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream"), response.text
    return events_in(response.text)


def events_in(text):
    *frames, rest = text.split("\n\n")
    events = [json.loads(frame.partition("\ndata: ")[2]) for frame in frames]
    assert [frame.partition("\n")[0] for frame in frames] == [f"event: {x['type']}" for x in events]
    assert rest == ""
    return events


def prompt_of(server, path, **body):
    """The text of the prompt that a request gives the model."""
    with script(server, "") as requests:
        response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return requests[0].prompt


def is_all_cached(cached_tokens, tokens_before):
    """Whether every full block of the turn before was found. Its last token was never computed."""
    return cached_tokens >= (tokens_before - 1) // 16 * 16 > 0
