"""A model's `tokenizer.json`, with the bytes of each token."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import tokenizers

from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.files import read_json, read_text

_SPECIAL_TOKEN_NAMES = tuple(
    f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE spells the printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, folder: Path) -> None:
        source = read_text(folder / "tokenizer.json")
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"{folder / 'tokenizer.json'} is no tokenizer: {error}") from error
        self._inner.no_truncation()
        self._inner.no_padding()

        settings = read_json(folder / "special_tokens_map.json", optional=True)
        settings |= read_json(folder / "tokenizer_config.json", optional=True)
        self.special_tokens = _special_tokens(settings)
        self._add_missing_tokens(settings.get("added_tokens_decoder") or {})
        added = self._inner.get_added_tokens_decoder()
        named = map(self._inner.token_to_id, self.special_tokens.values())
        self.special_ids = frozenset(
            {i for i, token in added.items() if token.special} | {i for i in named if i is not None}
        )
        eos = self.special_tokens.get("eos_token")
        self.eos_token_id: int | None = self._inner.token_to_id(eos) if eos else None

        decoder = self._inner.decoder
        self._decoders = _decoder_types(json.loads(decoder.__getstate__())) if decoder else set()
        if unknown := self._decoders & {"BPEDecoder", "CTC"}:
            raise ModelError(f"samebit does not implement the tokenizer's decoder {unknown.pop()}.")
        self._bytes: dict[tuple[int, bool], bytes] = {}

        extras = [self.special_tokens, sorted((i, token.content) for i, token in added.items())]
        self.digest = hashlib.sha256((source + json.dumps(extras)).encode()).hexdigest()

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        # The batch methods release the GIL, so a long prompt does not hold up the engine.
        (encoding,) = self._inner.encode_batch_fast(
            [_checked(text)], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """The character at which each token of `encode(text)` starts."""
        (encoding,) = self._inner.encode_batch([text], add_special_tokens=add_special_tokens)
        starts, covered = [], 0
        for start, end in encoding.offsets:  # some tokenizers trim spaces from these spans
            starts.append(min(start, covered) if end else covered)
            covered = max(covered, end)
        return starts

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """What a token adds to the text, which may be part of a character.

        SentencePiece drops the space of a text's `first` token. An id beyond the tokenizer, in a
        model whose vocabulary is padded, adds nothing.
        """
        if (known := self._bytes.get((token_id, first))) is None:
            known = self._bytes[token_id, first] = self._spell(token_id, first)
        return known

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _spell(self, token_id: int, first: bool) -> bytes:
        token: str | None = self._inner.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders:
            spelt = all(char in _BYTE_OF for char in token)  # an added token may be plain text
            return bytes(_BYTE_OF[char] for char in token) if spelt else token.encode()
        byte = _BYTE_TOKEN.fullmatch(token) if "ByteFallback" in self._decoders else None
        if byte and int(byte[1], 16) >= 0x80:
            return bytes.fromhex(byte[1])
        decode = self._inner.decoder.decode if self._inner.decoder else " ".join
        text: str = decode([token]) if first else decode(["a", token]).removeprefix("a")
        return text.encode()

    def _add_missing_tokens(self, added: Mapping[str, Any]) -> None:
        """Some repositories list their newest tokens in tokenizer_config.json alone."""
        try:
            for token_id, entry in sorted((int(i), entry) for i, entry in added.items()):
                if self._inner.id_to_token(token_id) is None:
                    self._inner.add_tokens([tokenizers.AddedToken(**entry)])
                if self._inner.id_to_token(token_id) != entry["content"]:
                    raise ValueError(
                        f"tokenizer.json has no {brief(entry['content'])} at {token_id}"
                    )
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(f"added_tokens_decoder in tokenizer_config.json: {error}.") from error


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    given = {name: settings.get(name) for name in _SPECIAL_TOKEN_NAMES}
    texts = {name: t.get("content") if isinstance(t, dict) else t for name, t in given.items()}
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def _decoder_types(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        message = f"The prompt is not valid Unicode: it holds the lone surrogate {half}."
        raise InvalidRequestError(message, "prompt") from error
    return text
