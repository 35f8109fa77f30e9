"""Tools, a tiny model that can be shown them, and a way to put words in its mouth."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from samebit.sampling.draw import DrawRule
from tests.support.checkpoints import tiny_config, write_checkpoint
from tests.support.tokenizers import EOS

TEMPLATE = Path(__file__).parents[2] / "examples" / "tool_chat_template_hermes.jinja"
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]"]
SCHEMA = {
    "type": "object",
    "properties": {
        "port": {"enum": ["Dover", "Cádiz"]},
        "days": {"type": "integer", "minimum": 1, "maximum": 9},
    },
    "required": ["port", "days"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": "tides", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now", "description": "The time."}},
]
STRICT_TOOLS = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
NAMED = {"type": "function", "function": {"name": "tides"}}


def write_tool_model(folder, *, special=True):
    """If `special`, each marker is one special token. If not, it is plain text."""
    write_checkpoint(folder, tiny_config("qwen2", max_position_embeddings=2048, rope_scaling=None))
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    settings["chat_template"] = TEMPLATE.read_text()
    settings["additional_special_tokens"] = MARKERS * special
    path.write_text(json.dumps(settings))
    return folder


@contextmanager
def saying(server, text):
    """The model says this and stops. If a grammar forbids that, the request fails."""
    tokenizer, after = server.background.model.tokenizer, DrawRule.after
    ids = [*tokenizer.encode(text, add_special_tokens=False), EOS]

    def scripted(rule, *tokens):
        draw = after(rule, *tokens)
        return draw._replace(allowed_ids=[ids[min(draw.position, len(ids) - 1)]])

    with mock.patch.object(DrawRule, "after", scripted):
        yield
