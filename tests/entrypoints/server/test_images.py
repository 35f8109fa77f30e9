"""Images on each route, and in what is stored of them."""

import json

import pytest

from samebit.cli.main import run
from tests.support.agents import MESSAGES, RESPONSES
from tests.support.http import CHAT, post
from tests.support.records import changed, entry, record
from tests.support.servers import metrics, server_thread
from tests.support.vision import (
    chat_of,
    data_url,
    encoded,
    part_of,
    picture,
    with_one_pixel_changed,
)

IMAGE = picture("a")
URL = data_url(IMAGE)
SAMPLING = {"temperature": 1, "seed": 3, "return_token_ids": True}
BODIES = {
    CHAT: {"messages": chat_of([IMAGE, "Hi"]), "max_tokens": 9},
    RESPONSES: {
        "input": [
            {
                "role": "user",
                "content": [
                    {"type": "input_image", "image_url": URL, "detail": "auto"},
                    {"type": "input_text", "text": "Hi"},
                ],
            }
        ],
        "max_output_tokens": 9,
    },
    MESSAGES: {
        "messages": [
            {
                "role": "user",
                "content": [
                    {
                        "type": "image",
                        "source": {"type": "base64", "media_type": "image/png", "data": URL[22:]},
                    },
                    {"type": "text", "text": "Hi"},
                ],
            }
        ],
        "max_tokens": 9,
    },
}


@pytest.fixture(scope="module")
def model(vision_models):
    return vision_models["qwen3_vl"]


@pytest.fixture(scope="module")
def server(model):
    with server_thread(model) as opened:
        yield opened


@pytest.fixture
def verdicts(model, tmp_path):
    def verify(source, *flags):
        if isinstance(source, list):
            (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, source)))
            source, flags = tmp_path / "given.jsonl", ("--model", model, *flags)
        run(["verify", *map(str, (source, "--json", tmp_path / "verdicts", *flags))])
        return [json.loads(row)["verdict"] for row in (tmp_path / "verdicts").open()]

    return verify


def test_the_three_protocols_give_one_answer(server):
    chat, response, message = (post(server, path, **BODIES[path], **SAMPLING) for path in BODIES)
    text = chat["choices"][0]["message"]["content"]
    assert text == response["output"][0]["content"][0]["text"] == message["content"][0]["text"]
    assert chat["image_digests"] == response["image_digests"] == message["image_digests"]
    count = chat["usage"]["prompt_tokens"]
    assert post(server, "/tokenize", messages=BODIES[CHAT]["messages"])["count"] == count
    counted = post(server, f"{MESSAGES}/count_tokens", messages=BODIES[MESSAGES]["messages"])
    assert counted["input_tokens"] == count
    assert metrics(server)["vllm:encoded_tiles_total"] == 1


def test_a_stored_response_keeps_its_picture(server):
    first = post(server, RESPONSES, **BODIES[RESPONSES])
    second = post(
        server, RESPONSES, input="b", max_output_tokens=3, previous_response_id=first["id"]
    )
    assert second["image_digests"] == first["image_digests"]


def test_a_tool_may_return_a_screenshot(server):
    image, _ = BODIES[MESSAGES]["messages"][0]["content"]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [image]}
    messages = [{"role": "user", "content": [result]}]
    assert post(server, MESSAGES, messages=messages, max_tokens=3)["image_digests"]


def test_mm_processor_kwargs_change_the_number_of_tokens(server):
    usages = [
        post(server, CHAT, **BODIES[CHAT], mm_processor_kwargs=own)["usage"]["prompt_tokens"]
        for own in ({}, {"max_pixels": 400})
    ]
    assert usages[0] - usages[1] == 40 - 2 * 2


@pytest.mark.parametrize(
    ("image_url", "message"),
    [
        ({"url": data_url(encoded(IMAGE)[:-99])}, "cannot be decoded"),
        ({"url": "file:///tmp/a.png"}, "--allowed-local-media-path"),
        ({"url": data_url(picture("a", 603, 3))}, "200 times"),
        ({"uri": URL}, "uri"),
        ({"url": 5}, "url"),
        (None, "a url"),
    ],
)
def test_a_bad_image_gets_a_400_that_names_its_place(server, image_url, message):
    messages = [{"role": "user", "content": ["a", {"type": "image_url", "image_url": image_url}]}]
    response = server.http.post(CHAT, json={"messages": messages})
    assert response.status_code == 400
    assert message in (error := response.json()["error"])["message"]
    assert error["param"].startswith("messages[0].content[1]")


def test_a_translated_request_names_its_own_place(server):
    given = [{"role": "user", "content": [{"type": "input_image", "image_url": data_url(b"a")}]}]
    response = server.http.post(RESPONSES, json={"instructions": "a", "input": given})
    assert "The image at input[0].content[0] is refused" in response.json()["error"]["message"]


def test_scaling_is_bounded_and_never_passed_over(server):
    tiny, huge = part_of(picture("a", 1, 1)), {"min_pixels": 2**24, "max_pixels": 2**24}
    cases = {
        "Give that in mm_processor_kwargs": ([tiny | {"max_pixels": 9}], None),
        "size has only": ([tiny], {"size": {"height": 4}}),
        "scaled to over 512 MiB": ([tiny] * 99, huge),
    }
    for message, (content, options) in cases.items():
        body = {"messages": [{"role": "user", "content": content}], "mm_processor_kwargs": options}
        response = server.http.post("/tokenize", json=body)
        assert response.status_code == 400 and message in response.text


def test_the_server_fetches_nothing_by_default(server):
    part = {"type": "image_url", "image_url": {"url": f"{server.url}/health"}}
    response = server.http.post(CHAT, json={"messages": [{"role": "user", "content": [part]}]})
    assert response.status_code == 400 and "--allowed-media-domains" in response.text


def test_recorded_exchanges_verify(model, tmp_path, verdicts):
    with server_thread(model, record=tmp_path / "records") as server:
        for path, body in BODIES.items():
            for stream in (False, True):
                assert server.http.post(path, json=body | {"stream": stream}).is_success
    assert verdicts(tmp_path / "records", "--local", model) == ["authentic"] * 6


def test_another_picture_does_not_verify(server, verdicts):
    def about(image, made):
        return made | {"request": made["request"] | {"messages": chat_of([image, "Hi"])}}

    photo = encoded(IMAGE, "JPEG")
    png = record(server, BODIES[CHAT] | {"logprobs": True})
    jpeg = record(server, about(photo, png)["request"])
    bare = changed(jpeg, "image_digests", to=None)
    other = encoded(IMAGE, "JPEG", quality=50)
    records = [png, jpeg, bare, about(with_one_pixel_changed(IMAGE), png)]
    records += [
        about(other, jpeg),
        about(other, bare),
        changed(jpeg, "choices", 0, "token_ids", 2, to=7),
    ]
    expected = ["authentic"] * 3 + ["altered", "other_settings", "unverifiable", "altered"]
    assert verdicts(records) == expected


def test_a_batch_reads_allowed_files_and_its_output_verifies(model, tmp_path, verdicts):
    IMAGE.save(path := tmp_path / "a.png")
    part = {"type": "image_url", "image_url": {"url": path.as_uri()}}
    chats = [chat_of([IMAGE]), [{"role": "user", "content": [part]}], chat_of([b"no image"])]
    entries = (entry(str(i), CHAT, messages=own, seed=1) for i, own in enumerate(chats))
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, entries)))
    flags = ("--model", model, "--allowed-local-media-path", tmp_path)
    run(["run-batch", *map(str, ("-i", source, "-o", output := tmp_path / "out.jsonl", *flags))])
    inline, linked, bad = (json.loads(row)["response"] for row in output.open())
    assert inline["body"]["choices"] == linked["body"]["choices"] and bad["status_code"] == 400
    assert verdicts(output, *flags) == ["authentic", "authentic", "unverifiable"]
    assert verdicts(output, *flags[:2])[:2] == ["authentic", "other_settings"]
