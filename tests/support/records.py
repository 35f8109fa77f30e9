"""Entries for `samebit run-batch`, and records for `samebit verify`."""

import copy
import json

from tests.support.http import CHAT, COMPLETIONS, HELLO, events, post

AUTHENTIC = ("authentic", None)


def entry(name, url=COMPLETIONS, **body):
    given = {"messages": HELLO} if url == CHAT else {"prompt": "a"}
    return {
        "custom_id": name,
        "method": "POST",
        "url": url,
        "body": given | {"max_tokens": 5} | body,
    }


def record(server, body):
    path = CHAT if "messages" in body else COMPLETIONS
    send, body = events if body.get("stream") else post, body | {"return_token_ids": True}
    return {"request": body, "response": send(server, path, **body)}


def changed(given, *path, to):
    part = (given := copy.deepcopy(given))["response"]
    for key in path[:-1]:
        part = part[key]
    part[path[-1]] = to(part[path[-1]]) if callable(to) else to
    return given


def recorded(folder):
    """The exchanges in a folder of records."""
    lines = (line for path in sorted(folder.iterdir()) for line in path.read_bytes().splitlines())
    return [own for own in map(json.loads, lines) if "response" in own]
