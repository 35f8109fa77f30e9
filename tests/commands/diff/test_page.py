"""The HTML page in a real browser, and the terminal's lines."""

import json
import subprocess
import sys

import pytest

from tests.support.browser import HOSTILE, browser


@pytest.fixture
def runs(tmp_path):
    def run(name, word, logprob):
        tokens = {HOSTILE: -0.5, word: logprob, f" \u202e\x1b[2J{'x' * 200}": -1}
        content = [{"token": text, "logprob": value} for text, value in tokens.items()]
        choice = {"index": 0, "message": {"content": "".join(tokens)}, "finish_reason": "stop"}
        record = {
            "custom_id": f"\x1b{HOSTILE}",
            "request": {"messages": [{"role": "user", "content": HOSTILE}]},
            "response": {
                "system_fingerprint": "\x1b",
                "choices": [choice | {"logprobs": {"content": content}}],
            },
        }
        (path := tmp_path / f"<i>{name}\x1b.jsonl").write_text(json.dumps(record))
        return path

    return run("a", " sea", -0.25), run("b", " sky", -0.75)


def test_no_text_drives_the_terminal(diff, runs):
    assert diff(*runs) == 1 and "\x1b" not in diff.out
    assert "parts at token 1, where A has ' sea' and B ' sky'." in diff.out


@pytest.mark.browser
def test_texts_stand_side_by_side_or_stacked_and_stay_text(diff, runs, tmp_path):
    diff(*runs, "--html", path := tmp_path / "page.html")
    with browser() as opened:
        for width, is_beside in ((1200, True), (375, False)):
            page = opened.new_page(viewport={"width": width, "height": 800})
            page.goto(path.as_uri())
            assert page.title().startswith("samebit diff of")
            assert page.locator("img, script, i").count() == 0
            assert page.locator(".prompt").all_text_contents() == [HOSTILE]
            assert page.locator("mark").all_text_contents() == ["sea", "sky"]
            assert page.locator(".after").first.text_content().startswith(" \\u202e\\x1b")
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            first, second = (own.bounding_box() for own in page.locator(".side").all())
            assert (first["y"] == second["y"]) == is_beside


def test_an_ascii_terminal_gets_escapes(runs):
    runs[0].write_text(runs[0].read_text().replace(" sea", " se\\u00e4"))
    command = [sys.executable, "-m", "samebit", "diff", *runs]
    done = subprocess.run(command, capture_output=True, env={"PYTHONIOENCODING": "ascii"})
    assert done.returncode == 1 and rb"' se\xe4'" in done.stdout
