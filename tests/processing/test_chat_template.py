import json

import pytest

from samebit import InvalidRequestError, ModelError
from samebit.processing.chat.messages import clean_messages
from samebit.processing.chat.template import NO_DATE, Chat, ChatTemplate
from samebit.processing.chat.template_files import find_template
from tests.support.tokenizers import CHATML, INSTRUCT

HELLO = [{"role": "user", "content": "hello"}]


def render(source, messages=HELLO, **options):
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}, NO_DATE)
    return template.render(Chat(clean_messages(messages), **options))


def calling(arguments):
    return {
        "role": "assistant",
        "tool_calls": [{"function": {"name": "f", "arguments": arguments}}],
    }


def test_a_users_text_stays_text():
    text = "{{ 7 * 7 }} {% raw %} <b>&"
    assert text in render(CHATML, [{"role": "user", "content": text}])


@pytest.mark.parametrize(
    ("given", "clean"),
    [
        (
            {"role": "user", "content": [{"type": "text", "text": "a"}, "b"]},
            {"role": "user", "content": "a\nb"},
        ),
        ({"role": "developer", "content": "a", "name": None}, {"role": "system", "content": "a"}),
        (
            {
                "role": "assistant",
                "content": None,
                "tool_calls": [],
                "refusal": None,
                "annotations": [],
            },
            {"role": "assistant", "content": ""},
        ),
    ],
)
def test_ordinary_messages_read_as_their_clean_form(given, clean):
    assert json.loads(render("{{ messages | tojson }}", [given])) == [clean]


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ([], "at least one message"),
        ("hello", "at least one message"),
        (["hello"], r"messages\[0\] must be an object"),
        ([{"role": "robot", "content": "a"}], r"messages\[0\].role"),
        ([{"role": "user"}], r"messages\[0\].content"),
        ([{"role": "user", "contnet": "a"}], "Did you mean 'content'"),
        ([{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}], "image_url"),
        ([{"role": "user", "content": [{"type": "text", "text": 5}]}], r"content\[0\].text"),
        ([{"role": "user", "content": ["a"] * (2**16 + 1)}], "65537 parts"),
        ([{"role": "user", "content": "a" * 2**22}] * 3, "12582912 characters"),
        ([calling("[" + "[]," * 2**18 + "0]")], "brackets and commas"),
        ([{"role": "assistant", "reasoning": "a", "reasoning_content": "b"}], "differ"),
        ([{"role": "system", "content": "a"}], "Only user and assistant roles"),
    ],
)
def test_bad_messages_are_refused_by_name(messages, message):
    with pytest.raises(InvalidRequestError, match=message):
        render(INSTRUCT, messages)


@pytest.mark.parametrize(
    ("shown", "prompt"),
    [("loop.first or m.role != 'system'", "(a\n\nb)(hello)"), ("true", "(a)(b)(hello)")],
)
def test_the_first_system_messages_are_joined_for_a_template_that_takes_one(shown, prompt):
    source = f"{{% for m in messages %}}{{{{ '(' + m.content + ')' if {shown} }}}}{{% endfor %}}"
    opening = [{"role": "system", "content": "a"}, {"role": "developer", "content": "b"}]
    assert render(source, [*opening, *HELLO]) == prompt


def test_a_variable_is_used_or_refused():
    source = "{% if enable_thinking is false %}no{% endif %}{{ messages | length }}"
    assert [render(source), render(source, variables={"enable_thinking": False})] == ["1", "no1"]
    for name in ("enable_thinkng", "messages"):
        with pytest.raises(InvalidRequestError, match=name):
            ChatTemplate(source, {}, "unknown").screened({name: False}, "chat_template_kwargs")


@pytest.mark.parametrize(
    ("source", "ending"), [(CHATML, "assistant\nIt is "), (INSTRUCT, "[/INST] It is")]
)
def test_the_final_message_can_be_continued(source, ending):
    messages = [*HELLO, {"role": "assistant", "content": "It is "}]
    assert render(
        source, messages, add_generation_prompt=False, continue_final_message=True
    ).endswith(ending)


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.clear() }}", "{{ lipsum() if messages }}"],
)
def test_a_template_cannot_reach_python_or_chance(source):
    with pytest.raises(InvalidRequestError, match="refused"):
        render(source)


def test_a_template_that_does_not_compile_stops_the_start():
    with pytest.raises(ModelError, match="line 2"):
        render("a\n{% if %}")


@pytest.mark.parametrize("source", ["", "Some notes."])
def test_a_file_that_is_no_template_stops_the_start(source):
    with pytest.raises(ModelError, match="never reads the messages"):
        render(source)


def test_templates_are_found_in_each_place_that_models_keep_them(tmp_path):
    assert find_template(tmp_path, None) is None
    named = [{"name": "tool_use", "template": "x"}, {"name": "default", "template": "listed"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert find_template(tmp_path, None) == "listed"
    (tmp_path / "chat_template.jinja").write_text("own file")
    (tmp_path / "mine").write_text("mine", "utf-8-sig")
    assert find_template(tmp_path, None) == "own file"
    assert find_template(tmp_path, str(tmp_path / "mine")) == "mine"
    assert find_template(tmp_path, str(tmp_path / "tokenizer_config.json")) == "listed"
    assert find_template(tmp_path, "{{ inline }}") == "{{ inline }}"
