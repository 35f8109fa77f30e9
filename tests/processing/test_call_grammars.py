"""Whatever the grammar of a family's calls allows is read back as arguments that fit the schema."""

import json
import tempfile
from functools import cache
from pathlib import Path
from random import Random

import numpy as np
import pytest
from jsonschema import Draft202012Validator, FormatChecker
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer

from samebit.processing.grammars.gbnf import Vocabulary
from samebit.processing.replies.call_tracker import CallTracker
from samebit.processing.replies.formats import REASONING_FORMATS, TOOL_FORMATS
from samebit.processing.replies.parser import Layout
from samebit.processing.replies.reasoning import Thinking
from samebit.processing.replies.reply_grammar import call_grammar, reply_grammar
from samebit.processing.replies.tools import Function, ToolUse
from tests.support.matchers import allowed
from tests.support.replies import REASONING_PARSERS, parse_with
from tests.support.reply_families import TOKENS
from tests.support.tokenizers import EOS, write_byte_level

TAGGED = ["qwen3_xml", "gemma4"]
TEXT, COUNT = {"type": "string"}, {"type": "integer", "minimum": 3, "maximum": 12}
DEFINITIONS = {
    "tree": {"type": "object", "properties": {"next": {"$ref": "#/$defs/tree"}, "n": COUNT}},
    **{
        name: {"type": "object", "properties": {"kind": {"const": name}}, "required": ["kind"]}
        for name in ("cat", "dog")
    },
}
PETS = [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}]
# Each schema, with values that a call must be able to have.
CASES = [
    (TEXT, ["", ' a\n"b" \\ <潮> ', "1"]),
    (TEXT | {"minLength": 2, "maxLength": 3}, ["潮\n", "abc"]),
    (TEXT | {"minLength": 1, "maxLength": 9999}, ["a", "a\nb" * 50]),
    (TEXT | {"minLength": 40}, ["a\n" * 20 + "b"]),
    (TEXT | {"pattern": r"\S", "maxLength": 300}, [" a "]),
    (TEXT | {"pattern": "^a[|b]+$|c"}, ["a|b", "xcx"]),
    (TEXT | {"format": "date"}, ["2024-02-29", "2000-02-29", "2026-12-31"]),
    (TEXT | {"format": "uuid"}, ["123e4567-e89b-42d3-a456-426614174000"]),
    (COUNT, [3, 12]),
    ({"type": "number"}, [-1.5, 0]),
    ({"type": "boolean"}, [True, False]),
    ({"enum": ["1", 2, None, "a b", [1, "x"]]}, ["1", 2, None, "a b", [1, "x"]]),
    ({"anyOf": [TEXT, {"type": "null"}]}, [None, "a", "1"]),
    ({"anyOf": [TEXT | {"maxLength": 2}, COUNT]}, [3, "ab"]),
    ({"anyOf": [TEXT, {"type": "array", "items": COUNT}]}, ["a", [], [3, 4]]),
    ({"type": "array", "items": TEXT, "minItems": 2, "maxItems": 3}, [["a", "</parameter>"]]),
    ({"type": "array", "prefixItems": [COUNT, TEXT], "items": False}, [[], [3], [3, "a"]]),
    ({"type": "object", "additionalProperties": COUNT}, [{}, {"a b": 3, "c": 4}]),
    ({"$ref": "#/$defs/tree"}, [{}, {"next": {"next": {"n": 3}}}]),
    ({"oneOf": PETS, "discriminator": {"propertyName": "kind"}}, [{"kind": "dog"}]),
    ({"allOf": [{"$ref": "#/$defs/cat"}, {"properties": {"n": COUNT}}]}, [{"kind": "cat", "n": 3}]),
    ({}, ["a", 1, None, {"a": [True]}]),
]


class Words:
    """A tokenizer in which each family's markers are special tokens, or else plain text."""

    def __init__(self, special):
        with tempfile.TemporaryDirectory() as folder:
            write_byte_level(Path(folder))
            self.tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
        self.tokenizer.add_special_tokens(TOKENS * special)
        self.index = LLTokenizer(self.tokenizer.to_str(), eos_token=EOS)
        self.special_id = self.tokenizer.token_to_id
        # Random text leans to what ends a value.
        self.weights = np.full(self.index.vocab_size, 0.02)
        for token_id in self.encode('<>/\n|"}],:13parmetfunciol_'):
            self.weights[token_id] = 1
        self.weights[[EOS, *filter(None, map(self.special_id, TOKENS))]] = 5

    def encode(self, text):
        return self.tokenizer.encode(text).ids

    def matcher(self, source):
        start = LLMatcher(self.index, source, log_level=0)
        if problem := start.get_error() or start.get_grammar_warnings():
            raise ValueError(problem)
        return start

    def accepts(self, start, text):
        state, ids = start.deep_copy(), self.encode(text)
        return state.try_consume_tokens(ids) == len(ids) and state.is_accepting()

    def sample(self, start, random, endings):
        """Draws tokens at random, and now and then writes an ending where it fits."""
        state, ids = start.deep_copy(), []
        while len(ids) < 600:
            new = self.encode(random.choice(endings))
            if random.random() < 0.6 or state.validate_tokens(new) < len(new):
                choices = allowed(state)
                assert not state.is_error(), state.get_error()
                new = random.choices(choices.tolist(), self.weights[choices])
            if new == [EOS]:
                return self.tokenizer.decode(ids, skip_special_tokens=False)
            assert state.consume_tokens(new)
            ids += new
        return None


words = cache(Words)


def forced(form, schema, *, strict=True, parallel=False):
    function = Function("f", json.dumps({"type": "object", **schema}), strict)
    thinking = Thinking.MAY_BEGIN if form == "openai" else Thinking.OVER
    tools = ToolUse(TOOL_FORMATS[form], [function], forced=True, parallel=parallel)
    reasoning = REASONING_FORMATS[REASONING_PARSERS.get(form, "qwen3")]
    return Layout(thinking, tools, holds_all=True, reasoning=reasoning)


def compiled(layout, special=True):
    own = words(special)
    return own.matcher(reply_grammar(None, layout, own.special_id, Vocabulary(own.special_id, {})))


def sampled_calls(layout, special, count):
    start, random = compiled(layout, special), Random(0)
    endings = ["\n</parameter>", "</parameter>\n", '<|"|>', "<|end|>", "\n</function>"]
    texts = [text for _ in range(count) if (text := words(special).sample(start, random, endings))]
    assert len(texts) > count // 2
    for text in texts:
        _, content, calls, cut_off = parse_with([text], layout)
        assert calls and not content and not cut_off, text
        yield from (json.loads(arguments) for _, arguments in calls)


@pytest.mark.parametrize("form", TAGGED)
@pytest.mark.parametrize(("schema", "values"), CASES, ids=range(len(CASES)))
def test_a_value_fits_its_schema_and_any_that_fits_can_be_written(form, schema, values):
    root = {"properties": {"a": schema}, "required": ["a"], "$defs": DEFINITIONS}
    layout, validator = (
        forced(form, root),
        Draft202012Validator(root, format_checker=FormatChecker()),
    )
    for special in (True, False):
        start = compiled(layout, special)
        for value in values:
            text = TOOL_FORMATS[form].write([{"name": "f", "arguments": {"a": value}}])
            assert words(special).accepts(start, text), text
            assert json.loads(parse_with([text], layout)[2][0][1]) == {"a": value}
        for arguments in sampled_calls(layout, special, 4):
            validator.validate(arguments)


@pytest.mark.parametrize("form", [*TAGGED, "granite", "phi4_mini_json", "openai"])
@pytest.mark.parametrize("special", [True, False])
def test_forced_calls_fit_their_schema(form, special):
    root = {"properties": {"c": COUNT, "B": COUNT, "a": COUNT}, "required": ["B"]}
    validator = Draft202012Validator(root | {"additionalProperties": False})
    for arguments in sampled_calls(forced(form, root, parallel=True), special, 12):
        validator.validate(arguments)


@pytest.mark.parametrize("form", TAGGED)
@pytest.mark.parametrize("keys", ["", "c", "a", "ca", "B", "cB", "Ba", "cBa"])
def test_a_call_has_its_required_keys_and_may_have_the_others(form, keys):
    root = {"properties": {"c": COUNT, "B": COUNT, "a": COUNT}, "required": ["B"]}
    text = TOOL_FORMATS[form].write([{"name": "f", "arguments": dict.fromkeys(keys, 3)}])
    assert words(True).accepts(compiled(forced(form, root)), text) == ("B" in keys)


@pytest.mark.parametrize("form", TAGGED)
def test_a_string_with_a_length_may_hold_tags_and_cannot_end_early(form):
    layout = forced(form, {"properties": {"a": TEXT | {"minLength": 2, "maxLength": 30}}})
    for value, fits in (("<p>\n</p></parameter>\n!", True), ("a", False), ("a" * 31, False)):
        text = TOOL_FORMATS[form].write([{"name": "f", "arguments": {"a": value}}])
        assert words(True).accepts(compiled(layout), text) == fits
        assert json.loads(parse_with([text], layout)[2][0][1]) == {"a": value}


@pytest.mark.parametrize("form", TAGGED)
def test_other_keys_cannot_repeat_a_listed_one(form):
    root = {"properties": {"a": COUNT}, "additionalProperties": TEXT}
    start, write = compiled(forced(form, root)), TOOL_FORMATS[form].write
    assert words(True).accepts(start, write([{"name": "f", "arguments": {"a": 3, "ab": "x"}}]))
    assert not words(True).accepts(start, write([{"name": "f", "arguments": {"a": "x"}}]))


@pytest.mark.parametrize(
    ("form", "schema", "named"),
    [
        *((form, TEXT | {"format": "ipv6"}, "the format 'ipv6'") for form in TAGGED),
        *((form, {"oneOf": [TEXT, TEXT | {"minLength": 1}]}, "oneOf") for form in TAGGED),
        *((form, TEXT | {"not": {"const": "a"}}, "not") for form in TAGGED),
        ("gemma4", {"type": "object", "minProperties": 1}, "minProperties"),
        ("gemma4", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused_only_if_the_tool_is_strict(form, schema, named):
    root = {"properties": {"a": schema}, "required": ["a"]}
    with pytest.raises(ValueError, match=f"^{named}.* cannot be enforced"):
        compiled(forced(form, root))
    assert all("a" in keys for keys in sampled_calls(forced(form, root, strict=False), True, 4))


@pytest.mark.parametrize("form", TAGGED)
@pytest.mark.parametrize(
    "schema",
    [{"$ref": "#/properties/a"}, {"$ref": "#/none"}, TEXT | {"maxLength": "a"}, {"enum": []}, 1],
)
def test_an_invalid_schema_is_a_value_error(form, schema):
    with pytest.raises(ValueError, match=r"nested|pointer|maxLength|no value|not a schema"):
        compiled(forced(form, {"properties": {"a": schema}, "required": ["a"]}))


@pytest.mark.parametrize("form", TAGGED)
@pytest.mark.parametrize("special", [True, False])
def test_an_open_call_is_whole_just_where_the_tracker_finds_its_end(form, special):
    layout, own, random = forced(form, {}, strict=False), words(special), Random(0)
    tools, closer = layout.tools._replace(forced=False), TOOL_FORMATS[form].closer
    start, layout = own.matcher(call_grammar(tools, own.special_id)), layout._replace(tools=tools)
    endings = ["\n</parameter>", "</parameter>", "<parameter=", '<|"|>', closer, "</function>"]
    texts = [text for _ in range(20) if (text := own.sample(start, random, endings))]
    assert len(texts) > 10
    for text in texts:
        tracker, data = CallTracker.of(tools, Thinking.OVER, tools.format.marker), text.encode()
        while tracker.call:
            tracker = tracker.after(data[tracker.tokens :][:1])
            assert tracker.tokens <= len(data), text
        call = data[: tracker.tokens].decode()
        assert own.accepts(start, call)
        _, content, calls, cut_off = parse_with([tools.format.marker + call], layout)
        assert isinstance(json.loads(calls[0][1]), dict) and not content and not cut_off, text
