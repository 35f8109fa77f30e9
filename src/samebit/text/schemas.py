"""Respells what generators of JSON schemas write, and llguidance would refuse.

Whatever fits the result fits the original too.
"""

from typing import Any

_ONE = ("items", "additionalProperties", "additionalItems")
_LISTED = ("anyOf", "allOf", "oneOf", "prefixItems", "items")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")

_SAY_NOTHING: dict[str, tuple[object, ...]] = {
    "uniqueItems": (False,),
    "propertyNames": ({"type": "string"}, {}),
    "format": ("binary", "password", "path"),  # pydantic's, for any string
}
_UUID4 = "^[0-9a-f]{8}-[0-9a-f]{4}-4[0-9a-f]{3}-[89ab][0-9a-f]{3}-[0-9a-f]{12}$"
_LARGEST = 2**53 - 1


def enforceable(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    if schema == {"not": {}}:
        return False
    own = {k: _within(k, v) for k, v in schema.items() if v not in _SAY_NOTHING.get(k, ())}
    if own.get("format") == "url":
        own["format"] = "uri"
    if own.get("format") == "uuid4" and "pattern" not in own:
        own |= {"format": "uuid", "pattern": _UUID4}
    match own:
        case {"discriminator": {"propertyName": str(tag)}, "oneOf": _} if "required" not in own:
            own = {"type": "object", "required": [tag]} | own  # or the branches would overlap
    return own


def _within(keyword: str, value: Any) -> Any:
    if keyword in _LISTED and isinstance(value, list):
        return [*map(enforceable, value)]
    if keyword in _NAMED and isinstance(value, dict):
        return {name: enforceable(schema) for name, schema in value.items()}
    if keyword in ("minimum", "exclusiveMinimum") and isinstance(value, int | float):
        return max(value, -_LARGEST)
    if keyword in ("maximum", "exclusiveMaximum") and isinstance(value, int | float):
        return min(value, _LARGEST)
    return enforceable(value) if keyword in _ONE else value
