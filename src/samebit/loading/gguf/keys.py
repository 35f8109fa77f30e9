"""Typed access to GGUF metadata, which tracks the keys that were never read."""

from typing import Any, TypeVar

from samebit.errors import ModelError, brief
from samebit.loading.gguf.header import Metadata

Value = TypeVar("Value", bool, int, float, str)


class MetadataReader:
    """Reads and type-checks the GGUF metadata under one prefix, and tracks the unread keys.

    Each key can be taken once.
    """

    def __init__(self, metadata: Metadata, prefix: str) -> None:
        self.prefix = prefix
        self._left = {
            k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)
        }

    def take(self, key: str, kind: type[Value]) -> Value | None:
        value = self._left.pop(key, None)
        if value is None or type(value) is kind or (kind, type(value)) == (float, int):
            return None if value is None else kind(value)
        raise self.refusal(key, value, f"It must be of the type {kind.__name__}.")

    def take_list(self, key: str, kind: type[Value]) -> list[Value]:
        """Takes an array, or [] if missing. GGUF arrays have one type, so one item is checked."""
        values = self._left.pop(key, [])
        if type(values) is not list or (values and type(values[0]) is not kind):
            raise self.refusal(key, values, f"It must be an array of {kind.__name__}.")
        return values

    def take_per_layer(self, key: str, layers: int) -> list[int]:
        """Takes one integer for all layers, or an array with one for each."""
        if type(self._left.get(key)) is not list:
            return [self.need(key, int)] * layers
        if len(values := self.take_list(key, int)) != layers:
            raise self.refusal(key, values, "It must have an entry for each layer.")
        return values

    def peek(self, key: str) -> int:
        """Returns an integer, or 0 if there is none, and leaves it to be taken."""
        value = self._left.get(key)
        return value if type(value) is int else 0

    def assume(self, key: str, value: object) -> None:
        self._left.setdefault(key, value)

    def need(self, key: str, kind: type[Value]) -> Value:
        if (value := self.take(key, kind)) is None:
            raise ModelError(f"The GGUF lacks {self.prefix}{key}.")
        return value

    def left(self) -> dict[str, Any]:
        return dict(self._left)

    def refusal(self, key: str, value: object, why: str) -> ModelError:
        return ModelError(f"In the GGUF, {self.prefix}{key} is {brief(value)}. {why}")
