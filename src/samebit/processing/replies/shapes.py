"""Splits a JSON schema into shapes, for the formats that do not write values as JSON.

A shape is a schema with one `type`, and with either a `const` or that type's own keywords. A value
fits the schema if it fits one of the shapes.
"""

import json
from collections.abc import Iterable
from itertools import combinations, product
from typing import Any

from samebit.errors import brief
from samebit.processing.grammars.schemas import rewrite_generated
from samebit.processing.grammars.subschemas import Schema, pointed_to, subschemas
from samebit.processing.grammars.time_limit import metered

MAX_STEPS = 2**16  # subschemas visited and shapes combined

_NUMBER = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "format")
_KEYWORDS = {
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": _NUMBER,
    "integer": _NUMBER,
    "boolean": (),
    "null": (),
    "array": (
        *("items", "minItems", "maxItems", "prefixItems", "additionalItems", "uniqueItems"),
        *("contains", "unevaluatedItems"),
    ),
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "unevaluatedProperties"),
        *("dependencies", "dependentRequired", "dependentSchemas"),
    ),
}
_ANY_TYPE = [name for name in _KEYWORDS if name != "integer"]
_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array"}
_NO_SHAPE = ("not", "if", "$dynamicRef", "$recursiveRef")
_NO_OPS: Any = (
    ("uniqueItems", False),
    ("propertyNames", {"type": "string"}),
    ("propertyNames", {}),
)
_MEMBERS = ("properties", "required", "additionalProperties")
_COUNTS = ("minLength", "maxLength", "minItems", "maxItems")
_VALID: dict[str, Any] = {
    **dict.fromkeys(_COUNTS, int),
    **dict.fromkeys(("pattern", "format", "$ref"), str),
    **dict.fromkeys(("required", "enum", "allOf", "anyOf", "oneOf", "prefixItems"), list),
    "properties": dict,
    "type": str | list,
}


def type_of(value: object) -> str:
    return "null" if value is None else _TYPES.get(type(value), "object")


class Shapes:
    """The shapes of one schema and of its subschemas. Every method may raise `ValueError`.

    What cannot be enforced is refused if the schema is `strict`, and otherwise left out.
    """

    def __init__(self, text: str, *, strict: bool) -> None:
        self.root: Schema = json.loads(text)
        rewrite_generated(self.root)
        self._strict = strict
        self._steps = 0

    def of(self, schema: object, *, leniently: bool = False) -> list[Schema]:
        """With `leniently`, nothing is refused, so the shapes may allow more than the schema."""
        strict, self._strict = self._strict, self._strict and not leniently
        try:
            return self._split(schema)
        finally:
            self._strict = strict

    def cannot_enforce(self, what: str) -> None:
        if self._strict:
            raise ValueError(
                f"{what} cannot be enforced in this model's format of tool calls. Leave it out, "
                "or set strict to false."
            )

    def enforces_only(self, shape: Schema, keywords: Iterable[str]) -> None:
        for keyword in sorted(shape.keys() - {"type", *keywords}):
            self.cannot_enforce(keyword)

    def members(self, shape: Schema) -> tuple[list[tuple[str, Any, bool]], Any]:
        """Returns an object's keys, each with its schema and whether it is required.

        Also returns the schema of any other key, or None if there may be none.
        """
        self.enforces_only(shape, _MEMBERS)
        listed, others = shape.get("properties", {}), shape.get("additionalProperties", True)
        required = dict.fromkeys(map(str, shape.get("required", ())))
        members = []
        for key in {**listed, **required}:
            if self.of(schema := listed.get(key, others), leniently=True):
                members.append((key, schema, key in required))
            elif key in required:
                raise ValueError(f"no value fits its required key {brief(key)}")
        return members, others if self.of(others, leniently=True) else None

    def standalone(self, schema: Schema) -> str:
        """Returns a subschema as text, with its own copy of the definitions that it refers to."""
        parts, places = [_copy(schema)], dict[str, int]()
        for part in metered(parts):
            for node in subschemas(part) if isinstance(part, dict) else ():
                if isinstance(reference := node.get("$ref"), str):
                    if reference not in places:
                        places[reference] = len(parts)
                        parts.append(_copy(self._target(reference)))
                    node["$ref"] = f"#/$defs/{places[reference]}"
        definitions = {str(place): parts[place] for place in places.values()}
        return json.dumps(({"$defs": definitions} if definitions else {}) | parts[0])

    def _split(self, schema: object) -> list[Schema]:
        self._count(1)
        if schema is False or schema == {"not": {}}:
            return []
        if not isinstance(schema := {} if schema is True else schema, dict):
            raise ValueError(f"{brief(schema)} is not a schema")
        for keyword, value in schema.items():
            if not isinstance(value, _VALID.get(keyword, object)):
                raise ValueError(f"its {keyword} cannot be {brief(value)}")
            if keyword in _NO_SHAPE:
                self.cannot_enforce(keyword)
        shapes = _own_shapes(schema)
        for part in [self._target(schema["$ref"])] if "$ref" in schema else ():
            shapes = self._both(shapes, self._split(part))
        for part in schema.get("allOf", ()):
            shapes = self._both(shapes, self._split(part))
        if "anyOf" in schema:
            shapes = self._both(shapes, [x for one in schema["anyOf"] for x in self._split(one)])
        if "oneOf" in schema:
            shapes = self._one_of(shapes, schema)
        if "enum" in schema:
            shapes = self._both(shapes, [*map(_constant, schema["enum"])])
        if "const" in schema:
            shapes = self._both(shapes, [_constant(schema["const"])])
        is_nullable = True in (schema.get("nullable"), schema.get("x-nullable"))
        return [*shapes, {"type": "null"}] if is_nullable else shapes

    def _one_of(self, shapes: list[Schema], schema: Schema) -> list[Schema]:
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:
                shapes = self._both(shapes, [{"type": "object", "required": [tag]}])
        branches = [self._both(shapes, self._split(branch)) for branch in schema["oneOf"]]
        for first, second in combinations(branches, 2) if self._strict else ():
            self._count(1 + len(first) * len(second))
            if any(self._may_overlap(*pair) for pair in product(first, second)):
                self.cannot_enforce("oneOf with branches that may overlap")
        return [shape for branch in branches for shape in branch]

    def _may_overlap(self, first: Schema, second: Schema) -> bool:
        """Shapes are apart if their types or constants differ, or those of a required key."""
        if not _common_type(first, second):
            return False
        for key in {*map(str, (*first.get("required", ()), *second.get("required", ())))}:
            values = (self.of(_member(shape, key), leniently=True) for shape in (first, second))
            if not any(_common_type(*pair) for pair in metered(product(*values))):
                return False
        return True

    def _both(self, firsts: list[Schema], seconds: list[Schema]) -> list[Schema]:
        self._count(len(firsts) * len(seconds) // 8)
        pairs = metered(product(firsts, seconds))
        return [self._joined(a, b, kind) for a, b in pairs if (kind := _common_type(a, b))]

    def _joined(self, first: Schema, second: Schema, kind: str) -> Schema:
        joined = first | second | {"type": kind}
        if "const" in joined:
            for keyword in sorted(joined.keys() - {"type", "const", "format"}):
                self.cannot_enforce(f"{keyword} beside enum or const")
            return _constant(joined["const"])
        if len(first) == 1 or len(second) == 1:
            return joined
        for keyword in sorted(first.keys() & second.keys() - {"type", *_MEMBERS}):
            if keyword in _COUNTS:
                tighter = max if keyword.startswith("min") else min
                joined[keyword] = tighter(first[keyword], second[keyword])
            elif first[keyword] != second[keyword]:
                self.cannot_enforce(f"a second {keyword} for one value")
        if kind == "object":
            if "patternProperties" in joined:
                self.cannot_enforce("patternProperties in a combination of schemas")
            keys = {**first.get("properties", {}), **second.get("properties", {})}
            self._count(len(keys))
            joined["properties"] = {k: _all_of(_member(first, k), _member(second, k)) for k in keys}
            joined["required"] = [*first.get("required", ()), *second.get("required", ())]
            others = (shape.get("additionalProperties", True) for shape in (first, second))
            joined["additionalProperties"] = _all_of(*others)
        elif "prefixItems" in joined:
            self.cannot_enforce("prefixItems in a combination of schemas")
        return joined

    def _target(self, reference: str) -> Any:
        if (target := pointed_to(self.root, reference)) is None:
            raise ValueError(f"its $ref {brief(reference)} is no pointer to a part of it")
        return target

    def _count(self, steps: int) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise ValueError(f"its subschemas combine into more than {MAX_STEPS} parts")


def _own_shapes(schema: Schema) -> list[Schema]:
    kinds = schema.get("type", _ANY_TYPE)
    shapes = []
    for kind in dict.fromkeys(map(str, [kinds] if isinstance(kinds, str) else kinds)):
        if kind not in _KEYWORDS:
            raise ValueError(f"{brief(kind)} is not a type")
        own = ((key, schema[key]) for key in _KEYWORDS[kind] if key in schema)
        shapes.append({"type": kind} | dict(item for item in own if item not in _NO_OPS))
    return shapes


def _constant(value: object) -> Schema:
    return {"type": type_of(value), "const": value}


def _common_type(first: Schema, second: Schema) -> str | None:
    """Returns the type of the values that both may allow, judging by types and constants."""
    kinds = {first["type"], second["type"]}
    if "const" in first and "const" in second and first["const"] != second["const"]:
        return None
    if kinds == {"integer", "number"}:
        has_fraction = any(shape.get("const", 0) % 1 for shape in (first, second))
        return None if has_fraction else "integer"
    return kinds.pop() if len(kinds) == 1 else None


def _member(shape: Schema, key: str) -> Any:
    return shape.get("properties", {}).get(key, shape.get("additionalProperties", True))


def _all_of(first: Any, second: Any) -> Any:
    if first is False or second in (True, {}, first):
        return first
    return second if second is False or first in (True, {}) else {"allOf": [first, second]}


def _copy(schema: Any) -> Any:
    if isinstance(schema, dict):
        schema = {k: v for k, v in schema.items() if k not in ("$defs", "definitions", "$id")}
    return json.loads(json.dumps(schema))
