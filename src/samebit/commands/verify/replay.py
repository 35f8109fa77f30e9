"""Replays a record's request through the server's own code, with its tokens as the drafts.

Every token is sampled again from the seed, yet nothing is decoded step by step: the recorded tokens
are all computed at once, as a prompt's are.
"""

from collections.abc import Collection
from itertools import takewhile, zip_longest

from samebit.commands.client.streams import Json
from samebit.commands.verify.differences import in_choice, in_envelope, token_at
from samebit.commands.verify.outcome import Outcome
from samebit.commands.verify.records import Choice, Record
from samebit.commands.verify.sdk import as_sent
from samebit.engine.inputs.processor import Request
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.reply import Reply
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.errors import InvalidRequestError, brief
from samebit.processing.tokenization.detokenizer import Detokenizer


class Replay:
    """Reruns a record's request, and compares the result with its stored response.

    `reply` is `api.reply_to(record.body)`.
    """

    def __init__(self, api: Api, record: Record, reply: Reply) -> None:
        self._api = api
        self._model = api.engine.model
        self._record = record
        self._reply = reply

    async def run(self) -> Outcome:
        record = self._record
        indices = [choice.index for choice in record.claims.choices]
        count = record.body.n * len(self._reply.requests)
        if record.is_stream and set(indices) < set(range(count)):
            return Outcome("unverifiable", "It lacks a choice, so it may have been cut off.")
        if indices != list(range(count)):
            return Outcome("altered", f"Its choices are not the {count} that its request asks for.")
        if outcome := self._by_images():
            return outcome
        derived = await self._derive(self._reply)
        lacking = self._lacking_ids(derived)
        if any(record.claims.choices[index].token_ids for index in lacking):
            derived = await self._derive(await self._api.reply_to(record.body), unclaimed=lacking)
        outcome = self._compare(derived, lacking)
        is_undated = derived.get("chat_template_date") and not record.claims.chat_template_date
        if outcome.verdict == "altered" and is_undated:
            return Outcome("unverifiable", "It has no chat_template_date, and its prompt had one.")
        is_unsettled = not all(image.is_settled for image in self._reply.requests[0].images)
        if outcome.verdict == "altered" and is_unsettled and not record.claims.image_digests:
            return Outcome("unverifiable", "It has no image_digests, so its images may differ.")
        if outcome.verdict == "authentic" and record.unconfirmed:
            return Outcome(
                "unverifiable",
                f"{record.unconfirmed} is not the JSON of its text: a client converted it, or it "
                "was changed. The rest is authentic, and verifies without it.",
            )
        return outcome

    def _by_images(self) -> Outcome | None:
        claimed, images = self._record.claims.image_digests or (), self._reply.requests[0].images
        for number, (theirs, ours) in enumerate(zip(claimed, images, strict=False), 1):
            if theirs == ours.digest:
                continue
            reason = f"Its image {number} does not have the pixels that were answered."
            if ours.is_settled:
                return Outcome("altered", reason, field=("image_digests", number - 1))
            cause = "The image has changed, or another version of Pillow decoded it."
            return Outcome("other_settings", f"{reason} {cause}")
        return None

    async def _derive(self, reply: Reply, unclaimed: Collection[int] = ()) -> Json:
        """Returns the model's response. The `unclaimed` choices are generated to their end."""
        claims, n = self._record.claims, self._record.body.n
        for index, request in enumerate(reply.requests):
            own = claims.choices[index * n : (index + 1) * n]
            seeds = (request.params.seed, own[0].seed, claims.seed)
            if (seed := next((seed for seed in seeds if seed is not None), None)) is None:
                if request.params.temperature:
                    raise InvalidRequestError("It has no seed.")
                seed = request.seed
            ids = [() if choice.index in unclaimed else self._usable(choice) for choice in own]
            reply.amend(index, seed=seed, expected_ids=ids)
        return await self._record.derive(reply)

    def _usable(self, choice: Choice) -> tuple[int, ...]:
        return tuple(takewhile(lambda i: 0 <= i < self._model.vocab_size, choice.token_ids))

    def _lacking_ids(self, derived: Json) -> set[int]:
        """Returns the finished choices of which a client may have kept only the first ids."""
        lacking = set()
        for choice, ours in zip(self._record.claims.choices, derived["choices"], strict=True):
            ids = choice.token_ids
            is_start = len(ids) < len(ours["token_ids"]) and ids == ours["token_ids"][: len(ids)]
            if self._record.may_lack_ids and choice.finish_reason and is_start:
                lacking.add(choice.index)
        return lacking

    def _compare(self, derived: Json, lacking: Collection[int]) -> Outcome:
        record = self._record
        stored = {choice["index"]: choice for choice in record.reply["choices"]}
        for choice, ours in zip(record.claims.choices, derived["choices"], strict=True):
            request = self._reply.requests[choice.index // record.body.n]
            if choice.index in lacking:
                outcome = self._by_fields(request, stored[choice.index], ours)
                if outcome and self._may_end_at_a_limit(request, choice, len(ours["token_ids"])):
                    return Outcome("other_settings", "Another --max-model-len may have ended it.")
            else:
                outcome = self._by_tokens(request, choice, ours["token_ids"])
                outcome = outcome or self._by_fields(request, stored[choice.index], ours)
            if outcome:
                return outcome._replace(choice=choice.index, lacks_ids=choice.index in lacking)
        for difference in in_envelope(record.reply, derived):
            return Outcome("altered", str(difference), field=difference.path)
        return Outcome("authentic")

    def _by_tokens(self, request: Request, choice: Choice, drawn: list[int]) -> Outcome | None:
        for place, (theirs, ours) in enumerate(zip_longest(choice.token_ids, drawn)):
            if theirs == ours:
                continue
            if theirs is None and choice.finish_reason is None:
                break
            if cause := self._other_limit(request, choice, len(drawn), place):
                return Outcome("other_settings", cause)
            if ours is None:
                reason = f"It goes on with {self._spelt(theirs)} where the model stops."
            elif theirs is None:
                reason = f"It stops where the model goes on with {self._spelt(ours)}."
            else:
                reason = f"It has {self._spelt(theirs)} where the model draws {self._spelt(ours)}."
            return Outcome("altered", reason, token=place)
        if choice.finish_reason is None:
            return Outcome("unverifiable", "It has no finish_reason, so it may have been cut off.")
        return None

    def _by_fields(self, request: Request, stored: Json, derived: Json) -> Outcome | None:
        if not (differences := list(in_choice(as_sent(stored, derived), derived))):
            return None
        skip = request.params.skip_special_tokens
        detokenizer = Detokenizer(self._model.tokenizer, request.real_ids, skip_special_tokens=skip)
        pieces = [detokenizer.push(token_id) for token_id in derived["token_ids"]]
        placed = [(token_at(found, derived, pieces), found) for found in differences]
        token, first = min(placed, key=lambda pair: len(pieces) if pair[0] is None else pair[0])
        return Outcome("altered", str(first), token=token, field=first.path)

    def _spelt(self, token_id: int) -> str:
        if not 0 <= token_id < self._model.vocab_size:
            return f"{brief(token_id)}, which is no token,"
        return f"{token_id} {brief(self._model.tokenizer.token_text(token_id))}"

    # The fingerprint leaves out the context limit.

    def _other_limit(self, request: Request, choice: Choice, drawn: int, agreed: int) -> str | None:
        """Returns a reason if another --max-model-len would explain why the tokens differ."""
        known, ours = self._record.settings.get("max_model_len"), self._model.max_model_len
        if known == ours:
            return None
        if agreed == drawn and self._fills_our_context(request, drawn):
            return f"It goes on past this run's --max-model-len of {ours}."
        length = len(choice.token_ids)
        theirs = len(request.prompt_ids) + length
        if agreed == length and self._filled_its_context(choice) and known in (None, theirs):
            return f"It ends where only --max-model-len {theirs} would end it."
        return None

    def _may_end_at_a_limit(self, request: Request, choice: Choice, drawn: int) -> bool:
        theirs, ours = self._filled_its_context(choice), self._fills_our_context(request, drawn)
        if (length := self._counted_length) is None:
            return theirs or ours
        return (theirs and length < drawn) or (ours and length > drawn)

    def _fills_our_context(self, request: Request, drawn: int) -> bool:
        room = self._model.max_model_len - len(request.prompt_ids)
        return drawn == room != request.params.max_tokens

    def _filled_its_context(self, choice: Choice) -> bool:
        body = self._record.body
        caps = (body.max_tokens, isinstance(body, ChatBody) and body.max_completion_tokens)
        if self._record.translation:  # its cap was lowered to the room in its context
            return choice.finish_reason == "length" and (self._counted_length or -1) not in caps
        return choice.finish_reason == "length" and not any(caps)

    @property
    def _counted_length(self) -> int | None:
        """The output tokens that a lone choice's usage counts, since it may have no ids."""
        usage, is_lone = self._record.reply.get("usage"), len(self._record.claims.choices) == 1
        count = usage.get("completion_tokens") if is_lone and isinstance(usage, dict) else None
        return count if isinstance(count, int) else None
