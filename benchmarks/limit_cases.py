"""The requests of benchmarks/limits.py: each limit at its edge, and inputs that once did harm."""

import json
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

import numpy as np

from tests.support.agents import MESSAGES, RESPONSES
from tests.support.http import CHAT, COMPLETIONS, HELLO
from tests.support.payloads import npy_payload

MIB = 2**20
DROPPED = "~"  # the tiny tokenizer drops it, so a run of them has no token to cut it at
TOKENIZE, DETOKENIZE = "/tokenize", "/detokenize"
EMBEDDINGS, RERANK = "/v1/embeddings", "/v1/rerank"

# "smol" is SmolLM2-135M, with 8,192 tokens of context. "tiny" has a token for each byte and 32,768
# of context, and is for cases in which a real model's own steps would hide the server's work.
Model = Literal["smol", "tiny"]
# What the client does: reads its reply, or one of the things that a bad client does.
Manner = Literal["read", "pause", "never read", "hang up", "half a body", "half a head"]


class Case(NamedTuple):
    name: str
    model: Model
    body: Callable[[], dict | str]  # made only when the case runs
    statuses: set[int]  # that are right. 0 stands for a connection that ends without one.
    path: str = COMPLETIONS
    copies: int = 1  # sent at once
    manner: Manner = "read"
    runs: bool = False  # it is accepted, and fails only later

    @property
    def must_be_refused(self) -> bool:
        is_plain = self.copies == 1 and self.manner == "read" and not self.runs
        return is_plain and min(self.statuses) >= 400


def edge(name, model, body, limit, path=COMPLETIONS, *, past=None, refusal=400) -> Iterator[Case]:
    """`body` makes a request of a given size. `past` is for a limit that is no exact count."""
    yield Case(f"{name}: inside", model, lambda: body(limit), {200}, path)
    yield Case(f"{name}: outside", model, lambda: body(past or limit + 1), {refusal}, path)


def ask(**fields) -> dict:
    return {"prompt": "a", "max_tokens": 1} | fields


def chat(messages=HELLO, **fields) -> dict:
    """Only the end of the prompt is computed."""
    return {"messages": messages, "max_tokens": 1, "truncate_prompt_tokens": 16} | fields


def user(content) -> list[dict]:
    return [{"role": "user", "content": content}]


def filled(start: str, item: str, end: str, size: int = 32 * MIB) -> str:
    """A body of nearly `size` bytes."""
    return start + item * ((size - len(start) - len(end)) // len(item.encode())) + end


def labelled(values: object) -> dict:
    """A chat that carries values which the server only parses."""
    return chat(metadata={"a": values})


def nested(depth: int, key: str = "a") -> str:
    return f'{{"{key}":' * (depth - 1) + "{}" + "}" * (depth - 1)


def tools(count: int, arguments: int = 1) -> list[dict]:
    fields = {f"a{i}": {"type": "integer"} for i in range(arguments)}
    function = {"parameters": {"type": "object", "properties": fields}}
    return [{"type": "function", "function": function | {"name": f"f{i}"}} for i in range(count)]


def past_call(arguments: str) -> list[dict]:
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": arguments}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call]}, *HELLO]


def rows(count: int, width: int, last: float = 1.0) -> str:
    array = np.ones((count, width), np.float16)
    array[-1, -1] = last
    return npy_payload(array)


def gbnf(symbols: int) -> str:
    return "root ::= " + '"a" ' * symbols


def rules(count: int) -> str:
    return 'root ::= "a"\n' + "".join(f'r{i} ::= "a"\n' for i in range(count - 1))


def named_tokens(count: int) -> str:
    return "root ::= " + " ".join(f"<[{100 + 2 * i}]>" for i in range(count))


def extended(count: int) -> list[dict]:
    """A tool with `count` objects, each of which adds a key to one that has `count` keys."""
    base = {"properties": {f"a{i}": {} for i in range(count)}}
    uses = {f"b{i}": {"$ref": "#/$defs/Base", "properties": {"c": {}}} for i in range(count)}
    parameters = {"properties": uses, "$defs": {"Base": base}}
    return [{"type": "function", "function": {"name": "f", "parameters": parameters}}]


def subschemas(count: int) -> dict:
    return {"allOf": [{}] * (count - 1)}


LONG_TEXT = "a b " * 2**21
SCORED = {"ignore_eos": True, "logprobs": 20}
SCORED_CHAT = {"ignore_eos": True, "logprobs": True, "top_logprobs": 20}
LABEL = '{"prompt": "a", "max_tokens": 1, "user": "'


def bodies() -> Iterator[Case]:
    yield from edge("body", "smol", lambda n: filled(LABEL, "a", '"}', n), 32 * MIB, refusal=413)
    for name, item, inside, outside in (
        ("ids", 300, 1_700_000, 1_900_000),
        ("lists", [], 500_000, 600_000),
        ("objects", {"a": 1}, 220_000, 250_000),
    ):
        yield from edge(
            f"body of {name}",
            *("smol", lambda n, item=item: labelled([item] * n), inside, CHAT),
            past=outside,
            refusal=413,
        )
    yield from edge(
        "body with an emoji",
        *("smol", lambda n: filled(LABEL + "🌊", "a", '"}', n), 12 * MIB - 1000),
        past=12 * MIB + 1000,
        refusal=413,
    )
    yield from edge("digits", "smol", lambda n: labelled(10 ** (n - 1)), 512, CHAT)
    yield from edge("nesting", "smol", lambda n: labelled(json.loads(nested(n - 2))), 64, CHAT)
    for name, body, status in (
        ("32 MiB of lists", lambda: filled('{"prompt": [', "[],", "[]]}"), 413),
        ("32 MiB of strings", lambda: filled('{"prompt": [', '"",', '""]}'), 413),
        ("32 MiB of brackets", lambda: filled("", "[", ""), 413),
        ("32 MiB of escapes", lambda: filled('{"temperature": "', "\\\\", '"}'), 400),
        ("32 MiB of long numbers", lambda: filled('{"n": [', "9" * 500 + ",", "1]}"), 400),
        ("32 MiB as a field's name", lambda: filled('{"', "a", '": 1}'), 400),
        ("32 MiB as a model's name", lambda: filled('{"model": "', "a", '"}'), 404),
        ("an error for each item", lambda: ask(prompt=[1.0] * 10**6), 400),
        ("an error for each bias", lambda: ask(logit_bias={f"x{i}": 1 for i in range(10**5)}), 400),
    ):
        yield Case(name, "smol", body, {status})
    yield Case("64 bodies at once", "smol", lambda: filled(LABEL, "a", '"}'), {200, 429}, copies=64)
    yield Case(
        "16 bodies of lists at once",
        *("smol", lambda: labelled([[]] * 500_000), {200, 429}, CHAT),
        copies=16,
    )


def prompts() -> Iterator[Case]:
    def cut(text: str) -> dict:
        return ask(prompt=text, truncate_prompt_tokens=16)

    yield Case("text that cannot fit", "smol", lambda: ask(prompt=LONG_TEXT), {400})
    yield Case("4 texts that cannot fit", "smol", lambda: ask(prompt=LONG_TEXT), {400}, copies=4)
    yield from edge("text", "smol", lambda n: cut((LONG_TEXT + "a")[:n]), 2**23)
    yield Case("4 texts to cut", "smol", lambda: cut(LONG_TEXT), {0}, copies=4, manner="hang up")
    yield from edge("unbroken text", "tiny", lambda n: cut(DROPPED * (n - 1) + "a"), 2**18)
    yield from edge(
        "tokenize",
        *("smol", lambda n: {"prompt": (LONG_TEXT + "a")[:n], "return_token_strs": True}),
        *(2**23, TOKENIZE),
    )
    yield from edge("detokenize", "tiny", lambda n: {"tokens": [1] * n}, 2**24 // 12, DETOKENIZE)
    for name, text in (("brackets", "<" * 2**22), ("markers", "<|im_end|>" * 800_000)):
        yield Case(
            f"a message of {name}", "smol", lambda t=text: {"messages": user(t)}, {400}, CHAT
        )
    yield from edge("messages", "smol", lambda n: chat(HELLO * n), 16384, CHAT)
    yield from edge("parts", "smol", lambda n: chat(user(["a"] * n)), 2**16, CHAT)
    yield from edge(
        "values in past calls",
        *("tiny", lambda n: chat(past_call(json.dumps({"a": [1] * (n - 1)}))), 2**19, CHAT),
    )
    yield from edge(
        "all prompts",
        *("tiny", lambda n: ask(prompt=["a " * 512] * 4095 + ["a" * n]), 1024),
    )
    yield Case("a batch of id lists", "tiny", lambda: ask(prompt=[[260] * 8192] * 128), {200})
    for name, body, status in (
        ("embeddings: the largest", lambda: cut("") | {"prompt_embeds": rows(21_000, 576)}, 200),
        ("embeddings: too long", lambda: {"prompt_embeds": rows(21_000, 576)}, 400),
        ("embeddings: not finite", lambda: {"prompt_embeds": rows(8000, 576, np.inf)}, 400),
        ("embeddings: spaces", lambda: filled('{"prompt_embeds": "', "aa ", '"}'), 400),
    ):
        yield Case(name, "smol", body, {status})


def choices() -> Iterator[Case]:
    yield from edge("n", "tiny", lambda n: ask(n=n), 1024)
    yield from edge("prompts times n", "tiny", lambda n: ask(prompt=["a"] * n), 4096)
    yield from edge("alternatives", "tiny", lambda n: ask(logprobs=n), 20)
    yield from edge("stop strings", "tiny", lambda n: ask(stop=["a" * 4096] * n), 256)
    yield from edge("a stop string", "tiny", lambda n: ask(stop="a" * n), 4096)
    yield from edge("listed ids", "tiny", lambda n: ask(n=1024, stop_token_ids=[5] * n), 4096)
    yield from edge(
        "listed ids of prompts",
        *("tiny", lambda n: ask(prompt=["a"] * 4096, allowed_token_ids=[5] * n), 1024),
    )
    yield from edge("echoed tokens", "tiny", lambda n: ask(prompt=[5] * n, n=1024, echo=True), 4096)
    near = ["a" * 4000 + f"{i:03}" for i in range(256)]
    for name, body in (
        ("a long salt for each choice", lambda: ask(cache_salt="s" * 4 * MIB, n=1024)),
        ("a cached prompt for each choice", lambda: ask(prompt=[6] * 16_000, n=256)),
        ("stops that nearly match", lambda: ask(stop=near, guided_regex="a+b", **repeating(4000))),
    ):
        yield Case(name, "tiny", body, {200})
    yield Case("a full queue", "tiny", lambda: ask(n=1024, max_tokens=2), {200, 429}, copies=24)


def repeating(tokens: int) -> dict:
    return {"max_tokens": tokens, "logit_bias": {"67": 100}}  # the tiny model's "a"


def grammars() -> Iterator[Case]:
    def regex(text: str, **fields) -> dict:
        return ask(guided_regex=text, **fields)

    for count in (20_000, 40_000):
        yield Case(f"a regex of {count} options", "smol", lambda n=count: regex("a?" * n), {400})
    yield Case("8 such at once", "smol", lambda: regex("a?" * 40_000), {400}, copies=8)
    yield Case("one that is left", "smol", lambda: regex("a?" * 30_000), {0}, manner="hang up")
    yield Case(
        "a regex that grows later",
        *("smol", lambda: regex("[b-z]{40}" + "a?" * 20_000, max_tokens=64), {400}),
        runs=True,
    )
    yield Case("nesting in a string", "smol", lambda: ask(guided_json=nested(401, "items")), {400})
    yield from edge("schema nesting", "smol", lambda n: ask(guided_json=nested(n, "items")), 64)
    yield Case("10,000 rules", "smol", lambda: ask(guided_grammar=rules(10_000)), {200})
    yield from edge("subschemas", "smol", lambda n: ask(guided_json=subschemas(n)), 25_000)
    yield from edge(
        "grammar size",
        *("smol", lambda n: ask(guided_json={"description": "a" * n}), 2**20 - 1000),
        past=2**20,
    )
    yield from edge(
        "GBNF symbols", "smol", lambda n: ask(guided_grammar=gbnf(n)), 2**16 - 10, past=2**16
    )
    yield from edge("GBNF tokens", "smol", lambda n: ask(guided_grammar=named_tokens(n)), 256)
    yield from edge(
        "a grammar for each prompt",
        *("tiny", lambda n: ask(prompt=["a"] * n, guided_json={"description": "a" * 65_500}), 512),
    )
    yield Case("5,000 choices", "smol", lambda: ask(guided_choice=[*map(str, range(5000))]), {200})
    yield from edge(
        "tools", "tiny", lambda n: chat(tools=tools(n, 6), tool_choice="required"), 1024, CHAT
    )
    yield Case(
        "too many parts of a tool's schema",
        *("tiny", lambda: chat(tools=extended(520), tool_choice="required"), {400}, CHAT),
    )


def replies() -> Iterator[Case]:
    yield from edge(
        "logprobs of a whole reply",
        *("tiny", lambda n: chat(n=256, max_tokens=n, **SCORED_CHAT), 2**22 // 21 // 256, CHAT),
    )
    yield Case(
        "one long scored prompt",
        *("tiny", lambda: ask(prompt=[7] * 16_000, echo=True, prompt_logprobs=20, **SCORED), {200}),
    )
    yield Case(
        "a reader that pauses",
        *("tiny", lambda: ask(n=256, max_tokens=500, stream=True, **SCORED), {200}),
        manner="pause",
    )
    yield Case(
        "64 replies that are never read",
        *("tiny", lambda: ask(prompt=[5] * 1000, n=195, echo=True, **SCORED), {200}),
        copies=64,
        manner="never read",
    )
    yield Case("a body that never ends", "tiny", ask, {408}, manner="half a body")
    yield Case("headers that never end", "tiny", ask, {0}, manner="half a head")


def options() -> Iterator[Case]:
    def words(count: int, size: int) -> list[str]:
        return [f"{number:0{size}}" for number in range(count)]

    def noted(count: int) -> list[dict]:
        return [{"role": "user", "content": "", f"note {i}": i} for i in range(count)]

    yield from edge("bad words", "tiny", lambda n: ask(bad_words=words(n, 8)), 2048)
    yield from edge(
        "a bad word", "tiny", lambda n: ask(bad_words=words(1, n), max_tokens=99), 2**14
    )
    yield from edge(
        "bad words of many prompts",
        "tiny",
        lambda n: ask(prompt=["a"] * n, bad_words=words(2048, 8)),
        256,
    )
    yield Case("unknown fields", "tiny", lambda: ask(**dict.fromkeys(words(10**5, 8), 1)), {400})
    yield Case("a note on each message", "tiny", lambda: chat(noted(16384)), {200}, CHAT)


def agents() -> Iterator[Case]:
    """These routes cannot cut a prompt, so only counting its tokens accepts a long one."""
    count = f"{MESSAGES}/count_tokens"

    def blocks(n: int, **fields) -> dict:
        return {"messages": user([{"type": "text", "text": "a", **fields}] * n)}

    def in_namespace(n: int) -> dict:
        functions = [{"type": "function", "name": f"f{i}"} for i in range(n)]
        group = {"type": "namespace", "name": "a" * 256, "description": LONG_TEXT}
        return {"input": "a", "tools": [group | {"tools": functions}]}

    def references() -> dict:
        found = [{"type": "tool_reference", "tool_name": "f"}] * 60_000
        tool = {"name": "f", "description": LONG_TEXT, "input_schema": {}, "defer_loading": True}
        result = {"type": "tool_result", "tool_use_id": "a", "content": found}
        return {"messages": user([result]), "tools": [tool]}

    unknown = {f"field {i}": 1 for i in range(10**5)}
    yield from edge("blocks", "tiny", blocks, 2**16, count)
    yield Case("unknown fields of each block", "tiny", lambda: blocks(60_000, a=1), {200}, count)
    yield Case("unknown fields of a message", "tiny", lambda: blocks(1) | unknown, {200}, count)
    yield Case("a long tool loaded many times", "tiny", references, {400}, MESSAGES)
    yield Case("a long namespace", "tiny", lambda: in_namespace(1024), {400}, RESPONSES)
    yield Case(
        "too many tools in a namespace", "tiny", lambda: in_namespace(1025), {400}, RESPONSES
    )
    yield Case("too many items", "tiny", lambda: {"input": HELLO * 16385}, {400}, RESPONSES)
    yield Case(
        "a response too large to store",
        *("tiny", lambda: {"input": "a", "max_output_tokens": 1, "metadata": {"a": LONG_TEXT * 3}}),
        *({200}, RESPONSES),
    )


def pooling() -> Iterator[Case]:
    """The tiny model's server also has a tiny embedder and reranker, with 300 tokens of context."""
    cut = {"truncate_prompt_tokens": -1}

    def texts(count: int, words: int = 1) -> list[str]:
        return [f"{number} " + "a " * words for number in range(count)]

    def embed(given: object, **fields) -> dict:
        return {"model": "embedder", "input": given} | fields

    def rerank(query: str, documents: list[str], **fields) -> dict:
        return {"model": "reranker", "query": query, "documents": documents} | fields

    yield from edge("texts to embed", "tiny", lambda n: embed(texts(n, 290)), 4096, EMBEDDINGS)
    yield from edge("documents", "tiny", lambda n: rerank("a", texts(n)), 4096, RERANK)
    for name, body, status in (
        ("a long text to embed", lambda: embed(LONG_TEXT), 400),
        ("the start of a long text", lambda: embed(LONG_TEXT, **cut), 200),
        ("the end of a long text", lambda: embed(LONG_TEXT, truncation_side="left", **cut), 200),
        ("many long texts to embed", lambda: embed(texts(4096, 3000), **cut), 200),
        ("a long list of ids to embed", lambda: embed([0, *[5] * 10**6, 2]), 400),
    ):
        yield Case(name, "tiny", body, {status}, EMBEDDINGS)
    for name, body, status in (
        ("a long query", lambda: rerank(LONG_TEXT, texts(4096)), 400),
        ("a long query that is cut", lambda: rerank(LONG_TEXT, texts(4096), **cut), 200),
        ("a long document", lambda: rerank("a", [LONG_TEXT], max_tokens_per_doc=100), 200),
    ):
        yield Case(name, "tiny", body, {status}, RERANK)
    yield Case(
        "16 lists to embed at once",
        *("tiny", lambda: embed(texts(4096, 50)), {200, 429}, EMBEDDINGS),
        copies=16,
    )


GROUPS = (pooling, agents, options, bodies, prompts, choices, grammars, replies)
CASES = [case for group in GROUPS for case in group()]
