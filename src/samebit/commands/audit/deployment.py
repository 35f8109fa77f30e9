"""Finds which of a server's models generates text, and which embeds it."""

from functools import cached_property

from samebit.commands.audit.connection import Call, Connection, RefusedError
from samebit.commands.audit.embedder import Embedder
from samebit.commands.audit.target import NoGenerationError, Target
from samebit.commands.client.failures import remote_errors
from samebit.commands.client.streams import Json
from samebit.errors import RemoteError, SamebitError, brief

MAX_CANDIDATES = 4  # a request may make a server load the model, so few are tried
_TASKS = ("generate", "embed", "score")
_EMBEDDER_NAMES = ("embed", "bge", "e5-", "gte", "minilm", "mpnet")


class CannotRunError(SamebitError):
    """A check is skipped because it lacks something, which the message names."""


class Deployment:
    """A server's models. Each kind is probed once, when it is first needed.

    `recorded` and `recorded_embedder` are a replayed report's models: the defaults, if listed.
    """

    def __init__(
        self,
        connection: Connection,
        model: str | None,
        recorded: str | None = None,
        recorded_embedder: str | None = None,
    ) -> None:
        self.connection = connection
        self.found_embedder: str | None = None
        self._named, self._recorded_embedder = model, recorded_embedder
        self._cards = _list_models(connection, is_needed=model is None)
        generators = [name for name in self._cards if self._may("generate", name)]
        defaults = [recorded] if recorded in self._cards else generators or list(self._cards)
        if not (name := model or next(iter(defaults), None)):
            raise RemoteError(f"{connection.url} lists no model. Name one.")
        self.model: str = name

    @property
    def generates(self) -> bool:
        return isinstance(self._generator, Target)

    @property
    def fingerprint(self) -> str | None:
        if isinstance(self._generator, Target):
            return self._generator.fingerprint
        listed = self._card(self.model).get("system_fingerprint")
        return listed if isinstance(listed, str) else None

    @property
    def target(self) -> Target:
        if isinstance(self._generator, str):
            raise CannotRunError(self._generator)
        return self._generator

    @property
    def embedder(self) -> Embedder:
        if isinstance(self._embedder, str):
            raise CannotRunError(self._embedder)
        return self._embedder

    @cached_property
    def _generator(self) -> Target | str:
        """The model, or why it does not generate. One that does not embed either is an error."""
        reason = f"The model {brief(self.model)} does not generate text"
        if not self._may("generate", self.model):
            return f"{reason}: its task is {self._card(self.model)['task']}."
        try:
            return Target.probe(self.connection, self.model, self._card(self.model))
        except NoGenerationError as refusal:
            if isinstance(self._embedder, str) or self._named not in (None, self._embedder.model):
                raise
            return f"{reason}: {refusal}"

    @cached_property
    def _embedder(self) -> Embedder | str:
        """The first candidate that embeds, or why there is none."""
        candidates, failures = self._candidates(), []
        for name in candidates[:MAX_CANDIDATES]:
            try:
                embedder = Embedder.probe(self.connection, name)
            except RemoteError as failure:  # a chat server may block the route in any way
                if self._card(name).get("task") == "embed":
                    raise
                failures.append(failure)
            else:
                self.found_embedder = name
                return embedder
        if not candidates:
            return "The server lists no model whose task is embed."
        tried = ", ".join(map(brief, candidates[:MAX_CANDIDATES]))
        hint = " Name another with --model." if len(candidates) > MAX_CANDIDATES else ""
        return f"No vector came from {tried}. {failures[0]}{hint}"

    def _candidates(self) -> list[str]:
        """Returns the models that may embed, the likeliest first."""
        if self.model not in self._cards:  # a misspelt name must not audit another model
            return [self.model]

        def rank(name: str) -> tuple[bool, ...]:
            return (
                name == self._named,
                name == self._recorded_embedder,
                self._card(name).get("task") == "embed",
                any(word in name.lower() for word in _EMBEDDER_NAMES),
            )

        names = (name for name in self._cards if self._may("embed", name))
        return sorted(names, key=rank, reverse=True)

    def _may(self, task: str, name: str) -> bool:
        """Whether the model's card allows the task. Only samebit's cards state one."""
        stated = self._card(name).get("task")
        return stated == task or stated not in _TASKS

    def _card(self, name: str) -> Json:
        # llama.cpp answers to any name, and lists just one.
        first: Json = next(iter(self._cards.values()), {})
        return self._cards.get(name, {"owned_by": first.get("owned_by")})


def _list_models(connection: Connection, *, is_needed: bool) -> dict[str, Json]:
    try:
        with remote_errors(connection.url):
            cards = connection.fetch(Call("/v1/models"))["data"] or ()
            return {card["id"]: card for card in cards if isinstance(card["id"], str)}
    except RefusedError as refusal:
        if is_needed:
            raise RemoteError(f"{refusal} Check the URL, or name a model.") from refusal
        return {}
