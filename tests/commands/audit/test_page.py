"""The HTML page, in a real browser."""

import json

import pytest

from tests.support.browser import HOSTILE, browser
from tests.support.mocks import mock_server


def saying(word, *logprobs):
    """Four tokens, of which the third is a near-tie between two words."""
    texts = ["The", HOSTILE, word, "\u202e!"]
    tops = [{text: logprob} for text, logprob in zip(texts, logprobs, strict=True)]
    tops[2] = {" sea": -0.75, " sky": -0.75} | tops[2]
    content = [
        {
            "token": text,
            "logprob": top[text],
            "top_logprobs": [{"token": t, "logprob": value} for t, value in top.items()],
        }
        for text, top in zip(texts, tops, strict=True)
    ]
    choice = {"message": {"content": "".join(texts)}, "logprobs": {"content": content}}
    return lambda _: (200, json.dumps({"choices": [choice | {"finish_reason": "stop"}]}))


@pytest.mark.browser
def test_it_shows_two_answers_side_by_side_as_text(audit):
    path, models = audit.path.with_suffix(".html"), json.dumps({"data": [{"id": HOSTILE}]})
    with (
        mock_server(saying(" sea", -0.5, -0.25, -0.625, -1), models) as first,
        mock_server(saying(" sky", -0.5, -0.1875, -0.6875, -1)) as second,
    ):
        audit(first, "--against", second, "--html", path, checks=["choices", "against"])
    with browser() as opened:
        check_page(opened.new_page(viewport={"width": 1200, "height": 800}), path, first)


def check_page(page, path, first):
    loaded = []
    page.on("request", lambda request: loaded.append(request.url))
    page.goto(path.as_uri())

    def texts(selector):
        return page.locator(selector).all_text_contents()

    assert loaded == [path.as_uri()] and page.title() == f"samebit audit of {first}"
    assert page.locator("img, script").count() == 0 and HOSTILE in texts("dd")[0]
    assert texts("#overall") == ["Overall: diverged Checks: 1 diverged, 1 skipped."]
    assert texts("#checks .verdict") == ["skipped", "diverged"]
    assert texts("#against .before") == [f"The{HOSTILE}"] * 2
    assert texts("#against mark") == [" sea", " sky"]
    assert texts("#against .after") == ["\\u202e!"] * 2
    left, right = (side.bounding_box() for side in page.locator("#against .side").all())
    assert left["y"] == right["y"] and left["x"] + left["width"] < right["x"]

    level, up, down = (bar.bounding_box() for bar in page.locator("#against rect").all())
    assert [title.rpartition(": ")[2] for title in texts("rect title")] == [
        "+0",
        "+0.0625",
        "-0.125",
    ]
    assert up["y"] < level["y"] == down["y"] and down["height"] == pytest.approx(
        2 * up["height"], 0.01
    )

    page.set_viewport_size({"width": 360, "height": 800})
    labels = [label.bounding_box() for label in page.locator("#against svg text").all()]
    assert all(box["height"] > 12 and 0 <= box["x"] < 360 - box["width"] for box in labels)

    page.get_by_text("The smallest sequence that showed it: 2 requests").click()
    steps = json.loads(page.locator("#against pre").inner_text())
    assert [request.get("to", "url") for step in steps for request in step] == ["url", "against"]
