"""Fields, message keys and template variables that clients send."""

import json

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat

from samebit.entrypoints.server.openai.schemas import ChatBody, CompletionBody, StreamOptions
from samebit.policy import absent, screening
from tests.support.http import CHAT, COMPLETIONS, HELLO, post
from tests.support.servers import server_thread
from tests.support.tokenizers import CHATML

ASK = {"messages": HELLO, "seed": 1, "max_tokens": 4, "return_token_ids": True}


@pytest.fixture(scope="module")
def server(tiny):
    with server_thread(tiny) as running:
        yield running


def answer(server, **changes):
    reply = post(server, CHAT, **ASK | changes)
    return reply["prompt_token_ids"], reply["choices"]


def error_of(server, path=CHAT, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 400, response.text
    return response.json()["error"]


@pytest.mark.parametrize(
    ("sdk", "body"),
    [
        (chat.CompletionCreateParamsStreaming, ChatBody),
        (completion.CompletionCreateParamsStreaming, CompletionBody),
        (ChatCompletionStreamOptionsParam, StreamOptions),
    ],
)
def test_every_field_of_the_installed_sdk_has_a_decision(sdk, body):
    names = sdk.__required_keys__ | sdk.__optional_keys__
    assert len(names) > 1 and names - body.model_fields.keys() - body.decisions.keys() == set()
    assert body.model_fields.keys().isdisjoint(body.decisions)


@pytest.mark.parametrize(
    "hint",
    [
        {"verbosity": "low"},
        {"prompt_cache_retention": "24h"},
        {"store": True},
        {"service_tier": "flex"},
        {"best_of": 1},
        {"priority": -3},
        {"reasoning_effort": "high"},
        {"use_beam_search": False},
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"messages": [HELLO[0] | {"id": "turn-1"}]},
        {"messages": [HELLO[0] | {"context": "doc1"}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hello", "n": 1}]}]},
    ],
    ids=json.dumps,
)
def test_a_hint_changes_nothing_and_is_logged_once(server, caplog, hint):
    assert answer(server, **hint) == answer(server, **hint) == answer(server)
    assert len([record for record in caplog.records if record.levelname == "WARNING"]) == 1


def test_other_spellings_of_text(server):
    def said(**assistant):
        return answer(server, messages=[*HELLO, {"role": "assistant", **assistant}, *HELLO])

    plain = said(content="No.")
    assert said(content=[{"type": "output_text", "text": "No.", "annotations": []}]) == plain
    assert said(content=[{"type": "refusal", "refusal": "No."}]) == plain
    assert said(content=None, refusal="No.") == plain != said(content="")
    assert answer(server, reasoning_effort="none") == answer(server)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"messages": [HELLO[0] | {"tool_cals": [{}]}]}, "Did you mean 'tool_calls'?"),
        ({"messages": [{"role": "assistant", "text": "a"}]}, "['text'] would not reach the model"),
        ({"messages": [HELLO[0] | {"images": ["a"]}]}, "an `image_url` part"),
        ({"messages": [HELLO[0] | {"prefix": True}]}, "continue_final_message"),
        ({"documents": [{"text": "a"}]}, "cannot show documents"),
        ({"chat_template": "{{ messages }}"}, "--chat-template"),
        ({"web_search_options": {}}, "runs no tools"),
        ({"best_of": 3}, "pick one"),
        ({"request_id": "a\nb"}, "request_id"),
    ],
)
def test_what_would_change_the_answer_is_refused_with_a_remedy(server, changes, words):
    assert words in error_of(server, **ASK | changes)["message"]


def test_a_note_that_the_template_would_read_is_refused(tiny):
    template = CHATML.replace("{{ m.content }}", "{{ m.mood }}{{ m.content }}{{ documents or '' }}")
    with server_thread(tiny, chat_template=template) as server:
        assert answer(server, messages=[HELLO[0] | {"id": "a"}]) == answer(server)
        noted = [HELLO[0] | {"id": "a", "mood": "calm"}]
        assert "['mood']" in error_of(server, messages=noted)["message"]
        assert len(answer(server, documents=[{"text": "a"}])[0]) > len(answer(server)[0])


def test_all_problems_of_a_request_come_in_one_error(server):
    error = error_of(server, **ASK, temprature=1, functions=[{}], top_p=2, min_p=2)
    assert error["param"] == "temprature"
    assert all(w in error["message"] for w in ("'temperature'", "`tools`", "top_p", "min_p"))
    message = error_of(server, COMPLETIONS, prompt="a", n="x", seed="y", colour=1)["message"]
    assert all(word in message for word in ("Invalid n", "Invalid seed", "'colour'"))


def test_clients_cannot_fill_the_log_or_an_error(server, caplog, monkeypatch):
    monkeypatch.setattr(screening, "MAX_NOTES", 20)
    answer(server, messages=[HELLO[0] | {"content": "", f"{i}\nERROR": 1} for i in range(30)])
    notes = [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]
    assert len(notes) == 20 and not any("\n" in note for note in notes)
    assert len(error_of(server, **{f"field{i}": 1 for i in range(5000)})["message"]) < 2000


def test_a_route_that_is_absent_says_what_to_use(server):
    for route, remedy in absent.ROUTES.items():
        response = server.http.post(route, json={})
        assert response.status_code == 404 and remedy in response.json()["error"]["message"]
    assert "previous_response_id" in server.http.get("/v1/conversations/conv_1").text
    assert "Did you mean '/v1/completions'" in server.http.get("/v1/completion").text
