"""Streams chat replies from a model in this process, as a server would make them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing

from samebit.commands.client.streams import Json
from samebit.engine.background import BackgroundEngine
from samebit.engine.manifest import Manifest
from samebit.entrypoints.server.encoding import as_data
from samebit.entrypoints.server.openai.chat import ChatReply
from samebit.entrypoints.server.openai.model_registry import ModelRegistry
from samebit.entrypoints.server.openai.schemas import ChatBody
from samebit.entrypoints.server.openai.transcript import Transcript
from samebit.errors import InvalidRequestError
from samebit.processing.replies.formats import REASONING_FORMATS
from samebit.processing.replies.parser import Layout, ReplyParser
from samebit.processing.replies.reasoning import THINK, Thinking


class LocalChat:
    """The counterpart of `RemoteChat` for an engine."""

    def __init__(self, engine: BackgroundEngine, settings: Mapping[str, object]) -> None:
        engine.model.chat_template()  # a model without one is refused before the first message
        self._engine, self._settings, self.model = engine, settings, engine.model.name
        self._registry = ModelRegistry(engine.input_processor, [self.model])

    def reply(
        self, messages: Sequence[Json], on_end: Callable[[Json, Json], None]
    ) -> Iterator[tuple[str, str, str | None]]:
        """Reasoning stays in the text where `<think>` shows it. Other markers would not show."""
        body, reply = self._prepared({"messages": messages, "stream": True, **self._settings})
        reasoning = REASONING_FORMATS.get(self._engine.model.reasoning_parser or "")
        splits = reasoning and THINK not in reasoning.openers
        layout = reply.requests[0].constraints.layout if splits else Layout(Thinking.OVER)
        parser, transcript = ReplyParser(layout), Transcript(1)
        with closing(self._engine.results(reply.requests)) as results:
            for index, output in results:
                transcript.add([(index, output)])
                choice = output.outputs[0]
                piece = parser.push(choice.text, last=choice.finished())
                yield piece.reasoning, piece.content, choice.finish_reason
        on_end(body, as_data(reply.as_record(transcript.outputs())))

    def manifest(self) -> Manifest:
        return Manifest(models=[self._registry.manifest(None)])

    def _prepared(self, body: Json) -> tuple[Json, ChatReply]:
        """If the context has less room than `max_tokens`, the reply may fill it."""
        try:
            given = ChatBody.model_validate(body)
            return body, ChatReply(self._engine, given, self._registry.find(None), None, None)
        except InvalidRequestError as error:
            if error.param != "max_tokens" or "max_tokens" not in body:
                raise
        return self._prepared({name: x for name, x in body.items() if name != "max_tokens"})
