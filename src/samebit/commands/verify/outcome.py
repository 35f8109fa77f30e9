"""What `samebit verify` concludes about one record."""

from typing import Literal, NamedTuple, TypeAlias

from samebit.commands.verify.differences import Path

Verdict: TypeAlias = Literal["authentic", "altered", "other_settings", "unverifiable"]


class Outcome(NamedTuple):
    """A verdict, with its reason and the place of the first difference."""

    verdict: Verdict
    reason: str | None = None
    choice: int | None = None
    token: int | None = None  # the first that is not authentic, from 0
    field: Path = ()  # the first that differs, if all the tokens agree
    lacks_ids: bool = False  # so only some of them were compared
