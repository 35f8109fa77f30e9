"""`samebit diff`, of two runs and of one run with another model."""

import json
from itertools import zip_longest

import pytest

from samebit import LLM, SamplingParams
from tests.support.adapters import write_adapter
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.http import CHAT, COMPLETIONS, HELLO, post
from tests.support.records import entry
from tests.support.servers import server_thread

INT4 = ("--quantization", "int4")
SAMPLINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3},
    {"temperature": 0.05, "n": 2},
    {"temperature": 0, "guided_regex": "[a-z]{9}"},
]
ENTRIES = [
    *(
        entry(f"{i} {j}", prompt=f"{j}", max_tokens=12, **own)
        for i, own in enumerate(SAMPLINGS)
        for j in range(4)
    ),
    entry("chat", CHAT, max_tokens=12, temperature=0),
]


def choices(path):
    rows = map(json.loads, path.read_text().splitlines())
    return {
        (row["custom_id"], own["index"]): own
        for row in rows
        for own in row["response"]["body"]["choices"]
    }


def partings(a, b):
    """Each choice's first differing place, with the two ids."""
    found, second = {}, choices(b)
    for key, own in choices(a).items():
        pairs = enumerate(zip_longest(own["token_ids"], second[key]["token_ids"]))
        found |= [(key, (place, x, y)) for place, (x, y) in pairs if x != y][:1]
    return found


def named(diff):
    parted = {key: own for key, own in diff.found.items() if own["kind"] == "parted"}
    return {k: (x["token"], x["a"]["token_id"], x["b"]["token_id"]) for k, x in parted.items()}


def test_equal_runs_in_any_order_and_on_any_threads(batch, diff):
    entries = [*ENTRIES, entry("refused", prompt=[5] * 600)]
    assert diff(batch("a", entries), batch("b", entries[::-1], "--threads", 1)) == 0
    assert diff.out.endswith("All 22 answers are equal.\n") and not diff.found


def test_each_parting_is_named_with_both_models_logprobs(batch, diff, tiny):
    a, b = batch("a", ENTRIES), batch("b", ENTRIES, *INT4)
    assert diff(a, b) == 1 and named(diff) == partings(a, b) and len(named(diff)) > 5
    key, found = next((key, own) for key, own in diff.found.items() if key[0][0] == "0")
    before = choices(a)[key]["token_ids"][: found["token"]]
    for side, other, settings in (("a", "b", {}), ("b", "a", {"quantization": "int4"})):
        with LLM(tiny, **settings) as llm:
            prompt = llm.get_tokenizer().encode(key[0][-1]) + before
            (output,) = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=20))
        scores = output.outputs[0].logprobs[0]
        assert found[side]["logprob"] == scores[found[side]["token_id"]].logprob
        assert found[side]["other_logprob"] == scores[found[other]["token_id"]].logprob
    assert found["shift"] >= abs(found["a"]["logprob"] - found["b"]["other_logprob"]) > 0
    assert diff(a, b, "--stored-logprobs") == 1 and named(diff) == partings(a, b)
    assert diff.found[key]["shift"] is None


def test_rescoring_finds_the_partings_that_generating_would(batch, diff, tiny):
    a, b = batch("a", ENTRIES), batch("b", ENTRIES, *INT4)
    assert diff(a, *INT4) == 1 and named(diff) == partings(a, b)
    report = diff.report
    assert report["shift"]["tokens"] == sum(len(own["token_ids"]) for own in choices(a).values())
    assert report["shift"]["mean_absolute"] > 0 and 0 < report["agreement"] < 1
    assert diff(a, tiny, *INT4) == 1 and diff.report == report
    assert diff(a, tiny) == 0 and diff.report["shift"]["largest"] == 0


def test_equal_tokens_with_other_logprobs_have_drifted(batch, diff):
    entries = [entry("a", allowed_token_ids=[67], logprobs=1, echo=True)]
    a, b = batch("a", entries), batch("b", entries, "--kv-cache-dtype", "fp8")
    first, second = (choices(own)["a", 0]["logprobs"]["token_logprobs"][-5:] for own in (a, b))
    largest = max(abs(x - y) for x, y in zip(first, second, strict=True))
    for words in ([b], ["--kv-cache-dtype", "fp8"]):
        assert diff(a, *words) == 1 and diff.found["a", 0]["kind"] == "drifted"
        assert diff.report["shift"]["largest"] == largest > 0


def test_records_pair_by_request_on_every_route_and_with_a_batch(tiny, batch, diff, tmp_path):
    bodies = [
        (path, body | {"seed": seed})
        for path, body in {
            CHAT: {"messages": HELLO, "max_tokens": 9},
            COMPLETIONS: {"prompt": "a"},
            MESSAGES: {"messages": HELLO, "max_tokens": 8},
            RESPONSES: {"input": "b", "max_output_tokens": 9, "top_logprobs": 2},
        }.items()
        for seed in (1, 2)
    ]
    with server_thread(tiny, record=tmp_path / "records") as server:
        for path, body in bodies[::-1]:
            server.http.post(path, json=body | {"stream": True, "model": "alias"})
        entries = [
            {"custom_id": i, "url": url, "body": body} for i, (url, body) in enumerate(bodies)
        ]
        assert diff(tmp_path / "records", batch("a", entries)) == 0 and "All 8" in diff.out
        assert diff(tmp_path / "records", tiny) == 0
        post(server, COMPLETIONS, prompt="only here")
    entries[0]["body"]["seed"] = 3
    assert diff(tmp_path / "records", batch("b", [*entries, entry("only there")])) == 1
    assert [*diff.report["counts"].values()] == [7, 0, 1, 1, 1, 0]
    assert "The seeds differ in 1" in diff.out


def test_vectors_and_scores(batch, diff, pooling_models):
    entries = [
        {"custom_id": "v", "url": "/v1/embeddings", "body": {"input": ["a", "b"]}},
        {"custom_id": "r", "url": "/v1/rerank", "body": {"query": "a", "documents": ["b", "c"]}},
    ]
    model = pooling_models["bert"]
    a, b = batch("a", entries, model=model), batch("b", entries, "-q", "int8", model=model)
    assert diff(a, a) == 0 and diff(a, b) == 1
    stored = {key: (own["kind"], own["shift"]) for key, own in diff.found.items()}
    assert len(stored) == 4 and 0.9 < diff.found["v", 1]["cosine"] < 1
    assert diff(a, model, "-q", "int8") == 1
    assert {key: (own["kind"], own["shift"]) for key, own in diff.found.items()} == stored


def test_a_model_with_another_vocabulary_is_compared_by_text(batch, diff, pooling_models):
    entries = [entry("a", guided_regex="[a-z]{30}", max_tokens=40)]
    other = pooling_models["qwen3 reranker"]
    a, b = batch("a", entries), batch("b", entries, model=other)
    assert diff(a, b) == 1 and diff.found["a", 0]["token"] is None and "at character" in diff.out
    assert diff(a, other) == 2 and "another vocabulary" in diff.out


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", (), "holds no records"),
        ("{oops", (), "line 1: The JSON is not valid"),
        (json.dumps(entry("a")), (), "neither a row of run-batch"),
        ('{"request": {"prompt": "a"}, "response": {"choices": 5}}', (), "In its response"),
        ("{}", INT4, "two runs, or one run and"),
    ],
)
def test_trouble_exits_with_2_and_names_its_cause(batch, diff, tmp_path, text, flags, cause):
    (bad := tmp_path / "bad.jsonl").write_text(text)
    assert diff(batch("a", [entry("a")]), bad, *flags) == 2 and cause in diff.err


@pytest.mark.parametrize("asked", [{"prompt_logprobs": 1}, {"echo": True, "logprobs": 0}])
@pytest.mark.parametrize("max_tokens", [0, 1])
def test_the_logprobs_of_a_prompt_count(batch, diff, tiny, asked, max_tokens):
    entries = [entry("a", prompt="hello", max_tokens=max_tokens, allowed_token_ids=[67], **asked)]
    a, b = batch("a", entries), batch("b", entries, *INT4)
    for words in ([b], INT4):
        assert diff(a, *words) == 1 and "in the prompt's logprobs" in diff.out
    assert diff(a, tiny) == 0


def test_what_could_not_be_compared_is_trouble(batch, diff, tiny, tmp_path):
    (template := tmp_path / "own.jinja").write_text("{{ messages[0].content }}")
    a = batch("a", [entry("a", CHAT)], "--chat-template", template)
    assert (
        diff(a, tiny, "--chat-template", template) == 2
        and "'own.jinja' is with --local" in diff.out
    )
    assert diff(a, tiny, "--chat-template", template, "--local", template) == 0
    (torn := tmp_path / "torn.jsonl").write_text(a.read_text() + '{"samebit_record":1,"ch')
    assert diff(a, torn) == 2 and "torn.jsonl:2 was cut short" in diff.out


def test_reasoning_is_not_content(batch, diff, tiny):
    template = ("--chat-template", "{{ messages[0].content }}<think>")
    entries, split = (
        [entry("a", CHAT, allowed_token_ids=[68])],
        ("--reasoning-parser", "deepseek_r1"),
    )
    a = batch("a", entries, *template, "--reasoning-parser", "none")
    for words in ([batch("b", entries, *template, *split)], [tiny, *template, *split]):
        assert diff(a, *words) == 1 and "The text is the same, but" in diff.out


def test_special_tokens_in_a_text_are_not_another_vocabulary(batch, diff, tiny):
    shown = {"skip_special_tokens": False, "ignore_eos": True, "allowed_token_ids": [0, 1, 2, 68]}
    assert diff(batch("a", [entry("a", max_tokens=30, **shown)]), tiny) == 0


def test_one_request_to_two_models_is_paired_by_model(tiny, diff, tmp_path):
    adapter = write_adapter(tmp_path / "adapter")
    for name, models in {"a": ("tiny", "tuned"), "b": ("tuned", "tiny")}.items():
        api = {"lora_modules": [f"tuned={adapter}"]}
        with server_thread(tiny, api=api, record=tmp_path / name, enable_lora=True) as server:
            for model in models:
                post(server, COMPLETIONS, prompt="a", model=model, seed=1, logprobs=0)
    assert diff(tmp_path / "a", tmp_path / "b") == 0
