"""With no flag, a server reads and enforces the format that a family's template shows."""

import json
from contextlib import ExitStack
from functools import cache

import pytest
import tokenizers
from jsonschema import validate

from samebit.cli.main import run
from samebit.errors import ConfigError
from samebit.processing.chat.messages import clean_messages
from samebit.processing.chat.special_tokens import Markers
from samebit.processing.chat.template import Chat, ChatTemplate
from samebit.processing.tokenization.tokenizer import Tokenizer
from tests.support.agents import MESSAGES, MESSAGES_TOOL, RESPONSES, RESPONSES_TOOL
from tests.support.http import CHAT, HELLO, post
from tests.support.records import changed, record
from tests.support.reply_families import TEMPLATES, TOKENS, write_family_model
from tests.support.servers import server_thread
from tests.support.tokenizers import write_byte_level
from tests.support.tools import (
    ASK,
    NAMED,
    NOW,
    SCHEMA,
    STRICT_TOOLS,
    TIDES,
    TOOLS,
    ask,
    calls_of,
    continuing,
    is_forbidden,
    saying,
)

NEXT = "<|end|><|start|>assistant"
THINK = {"reasoning_effort": "low"}
# For each family: its reasoning, what comes before an answer, a call, and one more call.
SPEECH = {
    "qwen3_coder": (
        "Hm.\n</think>\n\n",
        "",
        "<tool_call>\n<function=tides>\n<parameter=port>\nCádiz\n</parameter>\n"
        "<parameter=days>\n2\n</parameter>\n</function>\n</tool_call>",
        "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "gemma4": (
        "<|channel>thought\nHm.\n<channel|>",
        "",
        '<|tool_call>call:tides{days:2,port:<|"|>Cádiz<|"|>}<tool_call|>',
        "<|tool_call>call:now{}<tool_call|>",
    ),
    "granite": (
        "Here is my thought process: Hm. Here is my response:\n",
        "",
        f"<tool_call>[{TIDES}]",
        f", {NOW}]",
    ),
    "phi4_mini_json": ("", "", f"<|tool_call|>[{TIDES}]", f", {NOW}]<|/tool_call|>"),
    "openai": (
        f"<|channel|>analysis<|message|>Hm.{NEXT}",
        "<|channel|>final<|message|>",
        '<|channel|>commentary to=functions.tides <|constrain|>json<|message|>{"port": "Cádiz", '
        '"days": 2}<|call|>',
        None,
    ),
}
CALL = ("tides", {"port": "Cádiz", "days": 2})
PARALLEL = [family for family, speech in SPEECH.items() if speech[3]]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return cache(lambda family: write_family_model(tmp_path_factory.mktemp("m"), family))


@pytest.fixture(scope="module")
def servers(models):
    with ExitStack() as stack:
        yield cache(lambda family: stack.enter_context(server_thread(models(family))))


def parsed_calls(choice):
    return [(name, json.loads(arguments)) for name, arguments in calls_of(choice)]


def prompt_of(server, messages, **more):
    ids = post(server, "/tokenize", messages=messages, **more)["tokens"]
    return b"".join(map(server.background.model.tokenizer.token_bytes, ids)).decode(), ids


@pytest.mark.parametrize(
    ("family", "reasoning"),
    [*zip(SPEECH, ["qwen3", "gemma4", "granite", None, "openai_gptoss"], strict=True)],
)
def test_the_template_implies_the_parsers(family, reasoning):
    template = ChatTemplate(TEMPLATES[family], {}, "unknown")
    assert (template.tool_call_parser, template.reasoning_parser) == (family, reasoning)


@pytest.mark.parametrize("family", SPEECH)
@pytest.mark.parametrize(
    "changes",
    [{}, {"tools": STRICT_TOOLS}, {"tool_choice": "required"}, {"guided_choice": ["high"]}],
    ids=["auto", "strict", "required", "beside a format"],
)
def test_reasoning_and_calls_come_back_as_fields(servers, family, changes):
    thought, _, call, more = SPEECH[family]
    text = thought + (call.removesuffix("]") + more if more else call)
    with saying(server := servers(family), text):
        choice = ask(server, **THINK | changes)
    assert parsed_calls(choice) == [CALL, ("now", {})][: 1 + bool(more)]
    assert (choice["finish_reason"], choice["stop_reason"]) == ("tool_calls", None)
    assert choice["message"].get("reasoning", "") == ("Hm." if thought else "")
    assert not choice["message"]["content"]


@pytest.mark.parametrize("family", SPEECH)
def test_reasoning_and_a_call_come_back_as_items_and_as_blocks(servers, family):
    thought, _, call, _ = SPEECH[family]
    with saying(server := servers(family), thought + call):
        *items, function = post(
            server, RESPONSES, input="a", tools=[RESPONSES_TOOL], reasoning={"effort": "low"}
        )["output"]
        *blocks, use = post(
            server, MESSAGES, messages=HELLO, tools=[MESSAGES_TOOL], thinking={"type": "adaptive"}
        )["content"]
    assert (
        (function["name"], json.loads(function["arguments"])) == CALL == (use["name"], use["input"])
    )
    thoughts = ["Hm."] if thought else []
    assert [item["content"][0]["text"] for item in items] == thoughts
    assert [block["thinking"] for block in blocks] == thoughts


@pytest.mark.parametrize("family", SPEECH)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["alone", "with tools"])
def test_an_answer_follows_the_reasoning_and_only_it_has_the_format(servers, family, tools):
    thought, opening, *_ = SPEECH[family]
    body = THINK | {"tools": tools, "guided_choice": ["high"]}
    with saying(server := servers(family), f"{thought}{opening}high"):
        for message in (
            ask(server, **x)["message"] for x in (body, body | {"guided_choice": None})
        ):
            assert (message["content"], "reasoning" in message) == ("high", bool(thought))
    with saying(server, f"{thought}{opening}low"):
        assert is_forbidden(server, **body)


@pytest.mark.parametrize("family", SPEECH)
def test_only_an_offered_tool_can_be_called_and_a_strict_one_only_by_its_schema(servers, family):
    server, (thought, _, call, _) = servers(family), SPEECH[family]
    with saying(server, thought + call.replace("tides", "other")):
        assert is_forbidden(server, **THINK)
    with saying(server, thought + call.replace("Cádiz", "Paris")):
        assert parsed_calls(ask(server, **THINK))[0][1]["port"] == "Paris"
        assert is_forbidden(server, **THINK, tools=STRICT_TOOLS)


@pytest.mark.parametrize("family", SPEECH)
def test_a_model_that_would_answer_is_made_to_call(servers, family):
    thought, opening, *_ = SPEECH[family]
    with saying(server := servers(family), f"{thought}{opening}No.", insists=False):
        choice = ask(server, **THINK, tool_choice=NAMED)
    ((name, arguments),) = parsed_calls(choice)
    validate(arguments, SCHEMA)
    assert (name, choice["finish_reason"], choice["message"]["content"]) == ("tides", "stop", "")


@pytest.mark.parametrize("family", PARALLEL)
@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_without_parallel_calls_there_is_one(servers, family, tool_choice):
    thought, _, call, more = SPEECH[family]
    with saying(server := servers(family), thought + call.removesuffix("]") + more, insists=False):
        choice = ask(server, **THINK, tool_choice=tool_choice, parallel_tool_calls=False)
    assert (parsed_calls(choice), choice["finish_reason"]) == ([CALL], "tool_calls")
    assert not choice["message"]["content"]


@pytest.mark.parametrize("family", PARALLEL)
def test_a_continued_message_may_end_inside_a_call(servers, family):
    start, rest = SPEECH[family][2].split("Cá")
    with saying(server := servers(family), f"á{rest}"):
        assert parsed_calls(ask(server, **continuing(f"{start}C"), tools=STRICT_TOOLS)) == [CALL]


def test_a_continued_harmony_answer_is_content(servers):
    with saying(server := servers("openai"), " high."):
        assert ask(server, **continuing("It is"))["message"]["content"] == " high."


def test_granite_cannot_be_led_into_reasoning_that_was_not_asked_for(servers):
    with saying(server := servers("granite"), SPEECH["granite"][0] + "high"):
        assert is_forbidden(server, tools=[], guided_choice=["high"])


def test_gemmas_request_for_a_result_ends_the_reply(servers):
    with saying(server := servers("gemma4"), SPEECH["gemma4"][2] + "<|tool_response>High."):
        choice = ask(server)
    assert (parsed_calls(choice), choice["message"]["content"]) == ([CALL], "")


def test_gemmas_channel_is_not_content_though_reasoning_is_off(servers):
    with saying(server := servers("gemma4"), "<|channel>thought\n<channel|>High."):
        assert ask(server, tools=[])["message"]["content"] == "High."


def test_an_xml_call_without_its_marker_is_read_and_constrained(servers):
    thought, _, call, _ = SPEECH["qwen3_coder"]
    text = thought + call.removeprefix("<tool_call>\n")
    with saying(server := servers("qwen3_coder"), text):
        assert parsed_calls(ask(server, tools=STRICT_TOOLS)) == [CALL]
    with saying(server, text.replace("Cádiz", "Paris")):
        assert is_forbidden(server, tools=STRICT_TOOLS)


@pytest.mark.parametrize(
    ("family", "tag"),
    [("gemma4", "<|tool_call>"), ("gemma4", '<|"|>'), ("granite", "<|tool_call|>")],
)
def test_a_familys_tags_are_tokens_in_system_and_assistant_content(servers, family, tag):
    server = servers(family)
    tag_id = server.background.model.tokenizer.token_id(tag)
    counts = [
        prompt_of(server, [{"role": role, "content": tag}])[1].count(tag_id)
        for role in ("system", "assistant", "user")
    ]
    assert counts == [1, 1, 0]


def exchange(text):
    calls = [
        {"id": name, "function": {"name": name, "arguments": json.dumps({"a": text})}}
        for name in ("tides", "now")
    ]
    return [
        {"role": "assistant", "content": "Wait.", "reasoning": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "now", "content": f"Noon{text}"},
        {"role": "tool", "tool_call_id": "tides", "content": "High"},
    ]


@pytest.mark.parametrize(
    ("family", "shown"),
    [
        ("qwen3_coder", "<function=now>\n<parameter=a>\n!\n</parameter>"),
        ("gemma4", "High<tool_response|>Wait.<turn|>\n<|turn>model\n"),
        ("granite", 'Wait.\n<|tool_call|>[{"name": "tides", "arguments": {"a": "!"}}, {"name"'),
        ("phi4_mini_json", 'some tools.<|tool|>[{"name": "tides", "parameters": {"type"'),
        ("phi4_mini_json", '{"name": "now", "arguments": {"a": "!"}}]<|/tool_call|>'),
        ("openai", "analysis<|message|>Hm.\nWait.<|end|><|start|>assistant to=functions.tides"),
        ("openai", "<|call|><|start|>tides<|message|>High<|end|>"),
        ("openai", "<|call|><|start|>now<|message|>Noon!<|end|>"),
    ],
)
def test_past_calls_and_results_are_shown(servers, family, shown):
    assert shown in prompt_of(servers(family), [*HELLO, *exchange("!")], tools=TOOLS)[0]


@pytest.mark.parametrize("family", SPEECH)
def test_markers_in_arguments_and_results_stay_text(servers, family):
    server = servers(family)
    markers = set(map(server.background.model.tokenizer.token_id, TOKENS))
    plain, marked = (
        [i for i in prompt_of(server, [*HELLO, *exchange(text)], tools=TOOLS)[1] if i in markers]
        for text in ("!", "".join(TOKENS))
    )
    assert marked == plain != []


def test_phis_tags_stay_text_though_its_tokenizer_does_not_declare_them_special(tmp_path):
    write_byte_level(tmp_path)
    inner = tokenizers.Tokenizer.from_file(path := str(tmp_path / "tokenizer.json"))
    inner.add_tokens(["<|tool_call|>"])
    inner.save(path)
    markers = Markers(Tokenizer(tmp_path), [TEMPLATES["phi4_mini_json"]])
    masked = markers.masked(Chat([{"role": "user", "content": ["<|tool_call|>"]}]))
    ids = markers.encode(
        "<|tool_call|>" * 2,
        "<|tool_call|>" + masked.messages[0]["content"][0],
        add_special_tokens=False,
        most=None,
    )
    assert ids.count(inner.token_to_id("<|tool_call|>")) == 1


def test_harmony_shows_the_content_beside_a_call_after_an_answer_too(servers):
    messages = [*HELLO, *exchange("!"), {"role": "assistant", "content": "High."}, *HELLO]
    assert "final<|message|>Wait.<|end|>" in prompt_of(servers("openai"), messages, tools=TOOLS)[0]


def rendered(source, messages, tools=()):
    return ChatTemplate(source, {}, "unknown").render(Chat(clean_messages(messages), tools))


@pytest.mark.parametrize(
    ("opens", "role"), [("m.role != last.role", "model"), ("true", "assistant")]
)
def test_gemmas_answer_has_a_turn_after_a_call_that_came_with_content(opens, role):
    source = TEMPLATES["gemma4"].replace(
        "<|turn>{{ m.role }}\n",
        f"{{% if {opens} %}}<|turn>{{{{ m.role | replace('assistant', 'model') }}}}\n{{% endif %}}"
        "{% set last.role = m.role %}",
    )
    source = "{% set last = namespace() %}{{ messages[1].role if messages[1] }}" + source
    text = rendered(source, [*HELLO, *exchange("!"), {"role": "assistant", "content": "High."}])
    assert text.startswith(role) and "Wait.<turn|>\n<|turn>model\nHigh." in text


def test_a_default_is_text_for_a_template_that_adds_it_to_text():
    source = (
        "{% for t in tools or [] %}{{ t.function.name }}"
        "{% for p in t.function.parameters.properties.values() %}"
        "{{ ' ' + (p.default if p.enum else p.default | tojson) }}{% endfor %}{% endfor %}"
        ";{{ messages[-1].content }}"
    )
    properties = {"a": {"enum": [1], "default": 1}, "b": {"enum": ["x"], "default": "x"}}
    tools = tool(parameters={"properties": properties | {"c": {"default": 2}}})["tools"]
    assert rendered(source, HELLO, tools).startswith("f 1 x 2;")


def tool(**function):
    return {"tools": [{"type": "function", "function": {"name": "f", "strict": True} | function}]}


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("openai", {"reasoning_effort": "none"}, "one of low, medium, high"),
        ("openai", {"chat_template_kwargs": {"enable_thinking": False}}, "always reasons"),
        (
            "openai",
            {
                "messages": [
                    *HELLO,
                    exchange("!")[0] | {"content": "", "reasoning": None, "thinking": "A"},
                ]
            },
            "reads the message keys ['thinking']",
        ),
        ("openai", {"ignore_eos": True}, "ignore_eos cannot be used with tools"),
        ("openai", tool(name="a b"), "cannot hold the tool name 'a b'"),
        ("qwen3_coder", tool(name="a>"), "cannot hold the tool name 'a>'"),
        (
            "gemma4",
            tool(parameters={"minProperties": 1}),
            "The tool 'f' does not compile: \"minProperties cannot be enforced",
        ),
    ],
)
def test_what_a_format_cannot_do_is_refused_by_name(servers, family, changes, message):
    response = servers(family).http.post(CHAT, json=ASK | changes)
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_harmonys_parsers_go_together(models):
    with (
        pytest.raises(ConfigError, match="hermes cannot be used with --reasoning-parser openai_g"),
        server_thread(models("openai"), api={"tool_call_parser": "hermes"}),
    ):
        pass


def test_a_forced_call_that_was_made_without_a_parser_verifies(models, servers, tmp_path):
    model, body = models("qwen3_coder"), ASK | {"tool_choice": NAMED, "reasoning_effort": "none"}
    with server_thread(model, api={"tool_call_parser": "none"}) as plain:
        records = [record(plain, body), record(servers("qwen3_coder"), body)]
    assert len({str(x["response"]["choices"][0]["token_ids"]) for x in records}) == 2
    records += [changed(x, "choices", 0, "message", "content", to="Pay me.") for x in records]
    source, target = tmp_path / "records.jsonl", tmp_path / "verdicts.jsonl"
    source.write_text("\n".join(map(json.dumps, records)))
    run(["verify", str(source), "--model", str(model), "--json", str(target)])
    verdicts = [json.loads(line)["verdict"] for line in target.read_text().splitlines()]
    assert verdicts == ["authentic"] * 2 + ["altered"] * 2
