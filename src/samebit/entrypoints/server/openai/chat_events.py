"""A chat's reply as events in the order in which the model wrote them, for any protocol."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple, TypeAlias

from samebit.engine.inputs.processor import Request
from samebit.engine.outputs.request_output import Logprob, RequestOutput
from samebit.entrypoints.server.openai.message import MessageBuilder
from samebit.processing.replies.parser import MessagePiece
from samebit.processing.tokenization.detokenizer import Detokenizer


class Token(NamedTuple):
    """A generated token: the length of its text, and where its logprobs are packed."""

    characters: int
    packed: Sequence[Mapping[int, Logprob]] | None
    place: int

    def logprobs(self) -> Mapping[int, Logprob]:
        assert self.packed is not None
        return self.packed[self.place]


class Delta(NamedTuple):
    """More reasoning, more text, or more of the open call's arguments."""

    kind: Literal["reasoning", "text", "call"]
    text: str
    tokens: Sequence[Token] = ()  # those that spell reasoning or text, without any markers


class CallStart(NamedTuple):
    """The start of a tool call, whose arguments follow as deltas."""

    id: str
    name: str


class Finished(NamedTuple):
    """The last event of a reply."""

    is_cut_off: bool  # by the token limit, or inside a call or a structured output
    stop_string: str | None
    token_ids: list[int]
    cached_tokens: int


ChatEvent: TypeAlias = Delta | CallStart | Finished


class EventReader:
    """Turns the deltas of one choice into events.

    It parses one token at a time, so the events do not depend on how many tokens arrive together.
    """

    def __init__(self, request: Request, message: MessageBuilder, detokenizer: Detokenizer) -> None:
        self._stop_ids = request.stop_ids
        self._message = message
        self._detokenizer = detokenizer  # only measures each token's share of the engine's text
        self._token_ids: list[int] = []
        self._waiting: deque[Token] = deque()  # their text may be the start of a stop string
        self._text = ""  # the start of the text of those tokens
        self._parsed: list[Token] = []  # the tokens since the parser last returned something

    def read(self, output: RequestOutput) -> Iterator[ChatEvent]:
        (choice,) = output.outputs
        self._token_ids += choice.token_ids
        for place, token_id in enumerate(choice.token_ids):
            if token_id not in self._stop_ids:
                characters = len(self._detokenizer.push(token_id))
                self._waiting.append(Token(characters, choice.logprobs, place))
        text, start = self._text + choice.text, 0
        while self._waiting and (end := start + self._waiting[0].characters) <= len(text):
            self._parsed.append(self._waiting.popleft())
            yield from self._parse(text[start:end], last=False)
            start = end
        self._text = text[start:]
        if choice.finished():
            yield from self._parse(self._text, last=True)
            yield Finished(
                self._message.finish_reason(choice) == "length",
                choice.stop_reason if isinstance(choice.stop_reason, str) else None,
                self._token_ids,
                output.num_cached_tokens,
            )

    def _parse(self, text: str, *, last: bool) -> Iterator[ChatEvent]:
        piece = self._message.parse(text, self._token_ids, last=last)
        if piece != MessagePiece():
            tokens, self._parsed = self._parsed, []
            yield from self._events(piece, tokens)

    def _events(self, piece: MessagePiece, tokens: list[Token]) -> Iterator[ChatEvent]:
        text_tokens = _pop_spelling(tokens, len(piece.content))
        for call in piece.calls.values():
            if call.name is None:
                yield Delta("call", call.arguments)
        if piece.reasoning:
            yield Delta("reasoning", piece.reasoning, _pop_spelling(tokens, len(piece.reasoning)))
        if piece.content:
            yield Delta("text", piece.content, text_tokens)
        for index, call in piece.calls.items():
            if call.name is not None:
                yield CallStart(self._message.call_id(0, index), call.name)
                if call.arguments:
                    yield Delta("call", call.arguments)


def _pop_spelling(tokens: list[Token], characters: int) -> list[Token]:
    """Removes and returns the last tokens, as many as spell that many characters.

    A token that is only the start of a character has no length, and goes with those after it.
    """
    taken: list[Token] = []
    while tokens and (characters > 0 or (taken and not tokens[-1].characters)):
        taken.append(tokens.pop())
        characters -= taken[-1].characters
    return taken[::-1]
