"""Replies that HuggingFaceTB/SmolLM3-3B gave, token by token, from safetensors and from Q4_K_M."""

import json
from pathlib import Path

import pytest

from samebit.processing.replies.reasoning import THINK_TAGS
from tests.support.replies import parse, parse_however_cut

LINES = (Path(__file__).parent / "data" / "smollm3_replies.jsonl").read_text().splitlines()


@pytest.mark.parametrize("reply", list(map(json.loads, LINES)))
def test_a_real_reply_parses_however_it_is_cut(reply):
    prompt = "<|im_start|>assistant\n" + ("" if reply["thinking"] else "<think>\n\n</think>\n")
    thinking = THINK_TAGS.thinking_after(prompt, "", structured=False)
    settings = "hermes", thinking, True, ["get_tide"]
    expected = reply["reasoning"], reply["content"], list(map(tuple, reply["calls"])), False
    assert parse(reply["tokens"], *settings) == expected
    assert parse_however_cut("".join(reply["tokens"]), *settings) == expected
