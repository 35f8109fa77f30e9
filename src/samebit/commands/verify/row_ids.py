"""Checks that a batch row still has the `custom_id` that run-batch wrote."""

import json
from collections.abc import Iterator
from itertools import permutations

from samebit.commands.batch.rows import custom_id_digest, identity_of_text
from samebit.commands.client.streams import Json
from samebit.commands.verify.outcome import Outcome


def row_id_fault(row: Json) -> Outcome | None:
    """Returns the verdict for a row whose `custom_id` does not fit its id."""
    match row:
        case {"samebit": {"request": {"url": url, "body": body}} as own}:
            request = {"url": url, "body": body}
        case _:
            return None
    if "custom_id_digest" in own:
        is_intact = own["custom_id_digest"] == custom_id_digest(row.get("id"), row.get("custom_id"))
        return None if is_intact else Outcome("altered", "Its custom_id or its id was changed.")
    if str(row.get("id")) in _possible_ids({"custom_id": row.get("custom_id"), **request}):
        return None
    return Outcome(
        "unverifiable",
        "Its reply is authentic, but its custom_id and request do not hash to its id. The "
        "custom_id was changed, a program rewrote the JSON, or the entry had other null keys.",
    )


def _possible_ids(entry: Json) -> Iterator[str]:
    """An older row has only the hash of its entry, whose keys may have been in any order."""
    for method in ({"method": "POST"}, {}, {"method": None}):
        items = (f"{json.dumps(key)}: {json.dumps(x)}" for key, x in (entry | method).items())
        for order in permutations(items):
            yield identity_of_text(f"{{{', '.join(order)}}}")
