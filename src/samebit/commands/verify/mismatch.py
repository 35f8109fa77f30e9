"""A record that differs from its replay, with the facts that may explain why."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from samebit.commands.verify.differences import Path
from samebit.commands.verify.records import Record
from samebit.engine.inputs.processor import Request
from samebit.engine.model_info import ModelInfo
from samebit.processing.chat.messages import Message, PartReaders, clean_messages


@dataclass(frozen=True)
class Mismatch:
    """A stored choice that differs from its replay, with the facts that a `Correction` tests."""

    model: ModelInfo
    record: Record
    request: Request  # as it is run today
    choice: int
    token: int | None
    field: Path  # empty if the tokens themselves differ, at `token`
    lacks_ids: bool  # a client kept only the first ids, so later tokens may differ unseen

    @cached_property
    def stored(self) -> dict[str, Any]:
        choices: list[dict[str, Any]] = self.record.reply["choices"]
        return next(one for one in choices if one["index"] == self.choice)

    @cached_property
    def ids(self) -> list[int]:
        """The recorded token ids that are in the vocabulary."""
        return [i for i in self.stored["token_ids"] if 0 <= i < self.model.vocab_size]

    @cached_property
    def text(self) -> str:
        """The text of the recorded tokens, with special tokens and without stop tokens."""
        ids = (token_id for token_id in self.ids if token_id not in self.request.stop_ids)
        return b"".join(map(self.model.tokenizer.token_bytes, ids)).decode(errors="replace")

    @cached_property
    def messages(self) -> list[Message]:
        """The request's validated messages. A completion has none."""
        given = getattr(self.record.body, "messages", None)
        return clean_messages(given, PartReaders(lambda *_: "", lambda *_: None)) if given else []

    @property
    def has_other_prompt(self) -> bool:
        """Whether the record's prompt ids differ from today's, or are missing."""
        return bool(self.record.reply.get("prompt_token_ids") != [*self.request.prompt_ids])

    @property
    def is_in_draws(self) -> bool:
        """Whether a different token mask could have caused the mismatch."""
        if self.lacks_ids or not self.field:
            return True
        return self.model.processed_logprobs and self.field[0] == "logprobs"

    @property
    def is_in_text(self) -> bool:
        """Whether parsing the same tokens differently could have caused the mismatch."""
        return self.field[:1] in (("text",), ("message",), ("finish_reason",))

    @property
    def weighs_alternatives(self) -> bool:
        """Whether masking a token can matter even if that token would not have been drawn."""
        params = self.request.params
        truncates = params.top_p < 1 or params.top_k > 1 or params.min_p > 0
        return bool(self.field or (params.temperature and truncates))
