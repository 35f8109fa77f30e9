"""The requests of the speculation benchmark: edits, questions, and two agents' transcripts."""

import json
from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]

_EDITS = [
    (
        'Copy this text exactly, but replace "keepers" with "guards".',
        "The lighthouse stood on a rock that the sea covered twice a day. Its keepers worked in "
        "pairs, because the lamp had to be watched all night and nobody could do that alone for "
        "long. Every second week a boat brought them oil, bread and letters, if the weather "
        "allowed it. In winter it often did not, and the keepers learned to make a sack of flour "
        "last for a month. They kept a log in which they wrote down the wind, the ships that "
        "passed and anything that broke.",
    ),
    (
        'Copy this text exactly, but replace "team" with "group".',
        "Our team moved the billing service to a new database last month. The team first copied "
        "all the old records, then ran both systems side by side for two weeks and compared every "
        "invoice. Three invoices differed, each because of a rounding rule that nobody had written "
        "down. Once the team had fixed that rule, the old database was switched off, and no "
        "customer noticed.",
    ),
    (
        "Fix the spelling mistakes in this text. Reply with the corrected text only.",
        "Bread needs only flour, water, salt and time. Mix the ingrediants in the evening and "
        "leave the bowl on the counter untill morning. The dough will have doubled, and its "
        "surface will be covered with bubbles. Fold it over itself a few times, let it rest for "
        "another hour, and bake it in a hot pot with the lid on. The hardest part is to wait for "
        "the loaf to cool befor you cut it.",
    ),
    (
        "Rename the variable total to balance in this function. Reply with the code only.",
        "def settle(entries, fee):\n    total = 0\n    for entry in entries:\n"
        '        if entry["kind"] == "refund":\n            total -= entry["amount"]\n'
        '        else:\n            total += entry["amount"] - fee\n    if total < 0:\n'
        '        raise ValueError("the account is overdrawn")\n    return round(total, 2)\n',
    ),
]
_QUESTIONS = [
    "Why is the sky blue?",
    "Give me some advice for my first job interview.",
    "What is the difference between a list and a tuple in Python?",
    "Write a short story about a dog who is afraid of the sea.",
]

_SLUG = (
    'def slug(title):\n    words = title.lower().split(" ")\n'
    '    kept = [word for word in words if word.isalnum()]\n    return "-".join(kept)\n'
)
# Each has its tools' parameters, and then turns: a user's message, a call, and the call's result.
_AGENTS = [
    (
        {
            "get_order": {"order_id": "string"},
            "refund_order": {"order_id": "string", "amount": "number", "reason": "string"},
            "send_email": {"to": "string", "subject": "string", "body": "string"},
        },
        [
            (
                "Look up order A-20417.",
                ("get_order", "A-20417"),
                '{"item": "desk lamp", "amount": 34.5, "email": "buyer17@example.com"}',
            ),
            (
                "Refund it in full, because the lamp arrived with a cracked shade.",
                ("refund_order", "A-20417", 34.5, "the lamp arrived with a cracked shade"),
                '{"status": "refunded"}',
            ),
            (
                "Email the buyer that the refund is on its way.",
                (
                    *("send_email", "buyer17@example.com", "Your refund for order A-20417"),
                    "We have refunded 34.5 for your desk lamp. It should arrive within five days.",
                ),
                '{"status": "sent"}',
            ),
            (
                "Look up order B-88203.",
                ("get_order", "B-88203"),
                '{"item": "wool blanket", "amount": 61.0, "email": "buyer52@example.com"}',
            ),
            (
                "Refund that too, because the parcel was lost in the post.",
                ("refund_order", "B-88203", 61.0, "the parcel was lost in the post"),
                '{"status": "refunded"}',
            ),
            ("Email this buyer as well.", None, None),
        ],
    ),
    (
        {
            "read_file": {"path": "string"},
            "write_file": {"path": "string", "content": "string"},
            "run_tests": {"path": "string"},
        },
        [
            (
                "Run the tests in tests/test_slug.py.",
                ("run_tests", "tests/test_slug.py"),
                "FAILED test_tabs: src/text/slug.py does not split on tabs",
            ),
            ("Read the file that is at fault.", ("read_file", "src/text/slug.py"), _SLUG),
            (
                "Write the file again, with split() in place of the split on a space.",
                ("write_file", "src/text/slug.py", _SLUG.replace('(" ")', "()")),
                "ok",
            ),
            ("Run the tests again.", None, None),
        ],
    ),
]


def _asking(text: str) -> Json:
    return {"messages": [{"role": "user", "content": text}]}


def _agent_steps() -> Iterator[Json]:
    """The model answers each turn, and then the transcript goes on with the recorded answer."""
    for parameters, turns in _AGENTS:
        tools, messages = [], []
        for name, own in parameters.items():
            properties = {key: {"type": kind} for key, kind in own.items()}
            schema = {"type": "object", "properties": properties, "required": [*own]}
            tools.append({"type": "function", "function": {"name": name, "parameters": schema}})
        for number, (text, recorded, result) in enumerate(turns):
            messages.append({"role": "user", "content": text})
            yield {"messages": [*messages], "tools": tools}
            if recorded:
                name, *values = recorded
                arguments = json.dumps(dict(zip(parameters[name], values, strict=True)))
                call = {"id": f"c{number}", "function": {"name": name, "arguments": arguments}}
                messages.append({"role": "assistant", "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": result})


WORK = {
    "editing": [_asking(f"{order}\n\n{passage}") for order, passage in _EDITS],
    "agent": [*_agent_steps()],
    "chat": [*map(_asking, _QUESTIONS)],
    "sampled chat": [_asking(text) | {"temperature": 0.7, "seed": 1} for text in _QUESTIONS],
}
