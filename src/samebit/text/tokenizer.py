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

# Some two million tokens. Tokenizing takes a hundred times the text's size in memory.
MAX_TEXT_CHARACTERS = 2**23

_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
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

        settings = read_json(folder / "tokenizer_config.json", optional=True)
        older = read_json(folder / "special_tokens_map.json", optional=True)
        settings = older | settings if "added_tokens_decoder" in settings else settings | older
        self.special_tokens = _special_tokens(settings)
        try:
            self._add_listed_tokens(settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"The tokens in tokenizer_config.json are invalid: {error}."
            ) from error
        spacing = self._follow_spacing(settings)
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

        listed = [[i, t.content, *(getattr(t, flag) for flag in _FLAGS)] for i, t in added.items()]
        extras = [self.special_tokens, sorted(listed), spacing]
        self.digest = hashlib.sha256((source + json.dumps(extras)).encode()).hexdigest()

    @property
    def size(self) -> int:
        return int(self._inner.get_vocab_size(with_added_tokens=True))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token_name(self, token_id: int) -> str:
        """As the vocabulary spells it."""
        return self._inner.id_to_token(token_id) or ""

    def as_json(self) -> str:
        return str(self._inner.to_str())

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

    def _add_listed_tokens(self, settings: Mapping[str, Any]) -> None:
        """As in transformers, tokenizer_config.json may add tokens and change their flags."""
        inner, listed = self._inner, settings.get("added_tokens_decoder") or {}
        present = inner.get_added_tokens_decoder()
        for token_id, entry in sorted((int(i), entry) for i, entry in listed.items()):
            token = present.get(token_id)
            if not token or any(getattr(token, flag) != entry.get(flag) for flag in _FLAGS):
                inner.add_tokens([tokenizers.AddedToken(**entry)])
            if inner.id_to_token(token_id) != entry["content"]:
                raise ValueError(f"tokenizer.json has no {brief(entry['content'])} at {token_id}")
        others = settings.get("additional_special_tokens") or settings.get("extra_special_tokens")
        named = [
            *self.special_tokens.values(),
            *map(_content, others if isinstance(others, list) else ()),
        ]
        known = {token.content for token in inner.get_added_tokens_decoder().values()}
        inner.add_special_tokens([text for text in named if text and text not in known])

    def _follow_spacing(self, settings: Mapping[str, Any]) -> str | None:
        """Older files of Llama's kind put a space after every special token, whatever they say."""
        if not str(settings.get("tokenizer_class")).startswith("LlamaTokenizer"):
            return None
        if self._inner.token_to_id("▁") is None:
            return None
        if settings.get("add_prefix_space") is False:
            scheme = "never"
        elif settings.get("legacy") is False:
            scheme = "first"
        else:
            return None
        self._inner.normalizer = None
        self._inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
            prepend_scheme=scheme, split=False
        )
        return scheme


def _content(token: object) -> str | None:
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _special_tokens(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: text for name in _SPECIAL_TOKEN_NAMES if (text := _content(settings.get(name)))}


def _decoder_types(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))


def _checked(text: str) -> str:
    if len(text) > MAX_TEXT_CHARACTERS:
        message = f"The prompt has {len(text)} characters, and the limit is {MAX_TEXT_CHARACTERS}."
        raise InvalidRequestError(message, "prompt")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        message = f"The prompt is not valid Unicode: it holds the lone surrogate {half}."
        raise InvalidRequestError(message, "prompt") from error
    return text
