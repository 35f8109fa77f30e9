"""Small chat templates in the manner of each family's, and a tiny model that has their tokens."""

import json

from tests.support.tools import write_tool_model

TOKENS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>"),
    *("<|tool_call|>", "<|/tool_call|>", "<|tool|>", "<|/tool|>"),
    *("<|turn>", "<turn|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>"),
    *('<|"|>', "<|tool_response>", "<tool_response|>"),
    *("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"),
    "<|return|>",
]
_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
_TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}CALLS<|im_end|>{% endfor %}"
)
_PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\nOPENING{% endif %}"


def _chatml(calls="", opening=""):
    return _TURNS.replace("CALLS", calls) + _PROMPT.replace("OPENING", opening)


TEMPLATES = {
    "qwen3_coder": _TOOLS
    + _chatml(
        "{% for c in m.tool_calls %}<tool_call>\n<function={{ c.function.name }}>\n"
        "{% for key, value in c.function.arguments | items %}"
        "<parameter={{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}"
        "</function>\n</tool_call>{% endfor %}",
        "<think>\n{% if enable_thinking is false %}</think>\n\n{% endif %}",
    ),
    "granite": "{% if tools %}To call, write <|tool_call|> followed by a JSON list.{% endif %}"
    "{% if thinking %}Begin with 'Here is my thought process:'.{% endif %}" + _TOOLS + _chatml(),
    "phi4_mini_json": _chatml("{% if 'tools' in m %}<|tool|>{{ m.tools }}<|/tool|>{% endif %}"),
    "gemma4": _TOOLS + "{% for m in messages %}{% if m.role != 'tool' %}<|turn>{{ m.role }}\n"
    "{% for c in m.tool_calls %}<|tool_call>call:{{ c.function.name }}{{ '{' }}"
    '{% for key, value in c.function.arguments | dictsort %}{{ key }}:<|"|>{{ value }}<|"|>'
    "{% endfor %}}<tool_call|>{% endfor %}"
    "{% for result in messages[loop.index :] if m.tool_calls and result.role == 'tool' %}"
    "<|tool_response>{{ result.content }}<tool_response|>{% endfor %}"
    "{% if m.content %}{{ m.content }}<turn|>\n{% endif %}{% endif %}{% endfor %}"
    "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n"
    "{% if not enable_thinking %}<|channel>thought\n<channel|>{% endif %}{% endif %}",
    "openai": "Effort: {{ reasoning_effort or 'medium' }}"
    "{% for t in tools or [] %}{{ ' ' + t.function.name + ': ' + t.function.description }}"
    "{% endfor %}{% set last = namespace() %}{% for m in messages %}{% if m.tool_calls %}"
    "{% if m.content and m.thinking %}{{ raise_exception('Not both') }}{% endif %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>"
    "{% endif %}{% set last.call = m.tool_calls[0].function %}"
    "<|start|>assistant to=functions.{{ last.call.name }}<|channel|>commentary json<|message|>"
    "{{ last.call.arguments | tojson }}<|call|>{% else %}"
    "<|start|>{{ last.call.name if m.role == 'tool' else m.role }}"
    "{% if m.role == 'assistant' %}<|channel|>final{% endif %}<|message|>{{ m.content }}<|end|>"
    "{% endif %}{% endfor %}{% if add_generation_prompt %}<|start|>assistant{% endif %}",
}


def write_family_model(folder, family):
    write_tool_model(folder)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    settings |= {"chat_template": TEMPLATES[family], "additional_special_tokens": TOKENS}
    path.write_text(json.dumps(settings))
    return folder
