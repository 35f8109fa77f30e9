"""Loads a model's tokenizer from `tokenizer.json` or from GGUF metadata."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers

from samebit.errors import InvalidRequestError, ModelError, brief
from samebit.loading.bad_downloads import download_hint
from samebit.loading.files import read_json, read_text
from samebit.loading.gguf.header import Metadata
from samebit.processing.tokenization.gguf_tokenizer import rebuild_tokenizer
from samebit.processing.tokenization.windows import WINDOW, Tokens, tokenize

MAX_TEXT_BYTES = 2**23  # of UTF-8: some two million tokens

_BATCH_TEXTS = 64
_FLAGS = ("special", "lstrip", "rstrip", "single_word", "normalized")
SPECIAL_TOKEN_NAMES = tuple(
    f"{n}_token" for n in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")
)
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# Byte-level BPE writes the printable bytes as themselves, and the others from U+0100 up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_PRINTABLE}))
}
_CHARACTER_OF = {byte: char for char, byte in _BYTE_OF.items()}


class TooManyTokensError(Exception):
    """Tokenizing stopped early, because the text has more tokens than the caller allows."""

    def __init__(self, count: int) -> None:
        self.count = count


class PairFrame(NamedTuple):
    """The special tokens before, between and after the texts of a pair."""

    prefix: list[int]
    middle: list[int]
    suffix: list[int]
    second_type: int | None  # where token type 1 begins, counted from the second text's start


class Tokenizer:
    """Converts text to token ids, and ids to their exact bytes. It is thread-safe."""

    max_length: int | None = None  # as its config declares

    def __init__(self, origin: Path | Metadata) -> None:
        """Loads the tokenizer from a model folder, or rebuilds it from a GGUF's metadata."""
        if isinstance(origin, Path):
            self._read(origin)
        else:
            self._inner, self.special_tokens, self.digest = rebuild_tokenizer(origin)
            self._add_listed_tokens({})
        added = self._inner.get_added_tokens_decoder()
        self.added_tokens: Mapping[int, str] = {i: token.content for i, token in added.items()}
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
        sample = self._inner.encode("a")
        text_positions = [place for place, number in enumerate(sample.sequence_ids) if number == 0]
        self._prefix_ids, self._suffix_ids = sample.ids, []
        if text_positions:
            self._prefix_ids, self._suffix_ids = (
                sample.ids[: text_positions[0]],
                sample.ids[text_positions[-1] + 1 :],
            )
        self.frame = (self._prefix_ids, self._suffix_ids)  # the special tokens around a text
        self._bytes: dict[tuple[int, bool], bytes] = {}

    def _read(self, folder: Path) -> None:
        if not (path := folder / "tokenizer.json").exists():
            raise ModelError(
                f"{folder} has no tokenizer.json, and samebit reads neither Mistral's tekken.json "
                "nor a tokenizer.model. Give --tokenizer a Hub id, a folder or a GGUF file that "
                "has this model's tokenizer. transformers' AutoTokenizer can save such a folder."
            )
        source = read_text(path)
        try:
            self._inner = tokenizers.Tokenizer.from_str(source)
        except Exception as error:  # the library raises nothing more specific
            raise ModelError(f"{path} is no tokenizer: {error}.{download_hint(path)}") from error
        self._inner.no_truncation()
        self._inner.no_padding()

        settings = read_tokenizer_settings(folder)
        self.special_tokens = special_tokens_in(settings)
        if type(length := settings.get("model_max_length")) is int and length > 0:
            self.max_length = length
        try:
            self._add_listed_tokens(settings)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ModelError(
                f"The tokens in tokenizer_config.json are invalid: {error}."
            ) from error
        spacing = self._apply_prefix_space(settings) or self._apply_casing(settings)
        added = self._inner.get_added_tokens_decoder()
        listed = [[i, t.content, *(getattr(t, flag) for flag in _FLAGS)] for i, t in added.items()]
        extras = [self.special_tokens, sorted(listed), spacing]
        self.digest = hashlib.sha256((source + json.dumps(extras)).encode()).hexdigest()

    def lowercase(self) -> None:
        """Lowercases text from now on, but for special tokens. Call it before any other method."""
        steps = [tokenizers.normalizers.Lowercase(), self._inner.normalizer]
        self._inner.normalizer = tokenizers.normalizers.Sequence(
            [s for s in steps if s is not None]
        )

    @property
    def size(self) -> int:
        return int(self._inner.get_vocab_size(with_added_tokens=True))

    @property
    def base_size(self) -> int:
        return int(self._inner.get_vocab_size(with_added_tokens=False))

    def vocabulary(self) -> dict[str, int]:
        return dict(self._inner.get_vocab())

    def token_id(self, token: str) -> int | None:
        found: int | None = self._inner.token_to_id(token)
        return found

    def token_name(self, token_id: int) -> str:
        """Returns the token as the vocabulary writes it, such as `Ġthe`."""
        return self._inner.id_to_token(token_id) or ""

    def as_json(self) -> str:
        """Serializes the tokenizer for llguidance.

        Added tokens such as `Zürich` are escaped, because llguidance would read them as byte-level
        text.
        """
        source = str(self._inner.to_str())
        garbled = {
            token_id: "".join(map(_CHARACTER_OF.__getitem__, self.token_bytes(token_id)))
            for token_id, text in self.added_tokens.items()
            if "ByteLevel" in self._decoders and not text.isascii() and {*text} <= _BYTE_OF.keys()
        }
        if not garbled:
            return source
        settings = json.loads(source)
        for token in settings["added_tokens"]:
            token["content"] = garbled.get(token["id"], token["content"])
        return json.dumps(settings)

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        return self.gather(self.runs(text), add_special_tokens=add_special_tokens)

    def encode_each(
        self, texts: Sequence[str], most: int | None
    ) -> Iterator[tuple[list[int], bool]]:
        """Yields each text's ids without special tokens, and whether they are all of them.

        A long text's may end at any point after `most`. Short texts are tokenized in parallel.
        """
        for start in range(0, len(texts), _BATCH_TEXTS):
            batch = [*map(checked_text, texts[start : start + _BATCH_TEXTS])]
            short = [text for text in batch if len(text) <= WINDOW]
            encodings = iter(self._inner.encode_batch_fast(short, add_special_tokens=False))
            for text in batch:
                yield (next(encodings).ids, True) if len(text) <= WINDOW else self._head(text, most)

    def _head(self, text: str, most: int | None) -> tuple[list[int], bool]:
        ids: list[int] = []
        for run in self.runs(text):
            if most is not None and len(ids) > most:
                return ids, False
            ids += run.ids
        return ids, True

    @cached_property
    def pair_frame(self) -> PairFrame:
        sample = self._inner.encode("a", "a")
        ids, size = sample.ids, len(self._inner.encode("a", add_special_tokens=False))
        first = len(self._prefix_ids)
        second = len(ids) - len(self._suffix_ids) - size
        typed = sample.type_ids.index(1) - second if 1 in sample.type_ids else None
        return PairFrame(ids[:first], ids[first + size : second], ids[second + size :], typed)

    def runs(self, text: str) -> Iterator[Tokens]:
        """Lazily yields the text's tokens in consecutive runs. Adds no special tokens."""
        return tokenize(self._inner, checked_text(text))

    def gather(
        self, runs: Iterable[Tokens], *, add_special_tokens: bool, most: int | None = None
    ) -> list[int]:
        """Joins the ids of `runs`. Raises `TooManyTokensError` if runs remain after `most` ids."""
        ids = self._prefix_ids * add_special_tokens
        shared: dict[int, int] = {}  # one int object per id takes a fifth of the memory
        for run in runs:
            if most is not None and len(ids) > most:
                raise TooManyTokensError(len(ids))
            ids += map(shared.setdefault, run.ids, run.ids)
        return ids + self._suffix_ids * add_special_tokens

    def offsets(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """Returns the character offset at which each token of `encode(text)` starts."""
        starts, covered = [0] * len(self._prefix_ids) * add_special_tokens, 0
        for run in self.runs(text):
            for start, end in run.spans:  # some tokenizers trim spaces from these spans
                starts.append(min(start, covered) if end else covered)
                covered = max(covered, end)
        return starts + [covered] * len(self._suffix_ids) * add_special_tokens

    def renamed(self, names: Mapping[int, str]) -> tuple[tokenizers.Tokenizer, dict[int, int]]:
        """Returns a tokenizer with the same vocabulary, in which added tokens have new `names`.

        It renumbers the added tokens, so the second result maps its ids back to the real ones.
        """
        inner = self._inner
        other = tokenizers.Tokenizer(inner.model)
        other.normalizer, other.pre_tokenizer = inner.normalizer, inner.pre_tokenizer
        added = inner.get_added_tokens_decoder()
        contents = {i: names.get(i, token.content) for i, token in added.items()}
        other.add_tokens(
            [
                tokenizers.AddedToken(contents[i], **{f: getattr(token, f) for f in _FLAGS})
                for i, token in added.items()
            ]
        )
        real_ids = {content: token_id for token_id, content in contents.items()}
        return other, {i: real_ids[t.content] for i, t in other.get_added_tokens_decoder().items()}

    def token_bytes(self, token_id: int, *, first: bool = False) -> bytes:
        """Returns the bytes that a token adds to the text, which may be part of a character.

        SentencePiece drops the leading space of a text's `first` token. An id in the padding of the
        model's vocabulary gives no bytes.
        """
        if (known := self._bytes.get((token_id, first))) is None:
            known = self._bytes[token_id, first] = self._decode_token(token_id, first)
        return known

    def token_text(self, token_id: int) -> str:
        return self.token_bytes(token_id).decode(errors="replace")

    def _decode_token(self, token_id: int, first: bool) -> bytes:
        token: str | None = self._inner.id_to_token(token_id)
        if token is None:
            return b""
        if "ByteLevel" in self._decoders:
            return self._decode_byte_level(token_id, token)
        byte = _BYTE_TOKEN.fullmatch(token) if "ByteFallback" in self._decoders else None
        if byte and int(byte[1], 16) >= 0x80:
            return bytes.fromhex(byte[1])
        decode = self._inner.decoder.decode if self._inner.decoder else " ".join
        text: str = decode([token]) if first else decode(["a", token]).removeprefix("a")
        return text.encode()

    def _decode_byte_level(self, token_id: int, token: str) -> bytes:
        """Decodes a byte-level token. An added token is plain text, unless BPE also produces it."""
        if not all(char in _BYTE_OF for char in token):
            return token.encode()
        is_added = token_id in self.added_tokens
        if is_added and [piece.id for piece in self._inner.model.tokenize(token)] != [token_id]:
            return token.encode()
        return bytes(_BYTE_OF[char] for char in token)

    def _add_listed_tokens(self, settings: Mapping[str, Any]) -> None:
        """Adds the tokens and flags that tokenizer_config.json lists, as transformers does."""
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

    def _apply_casing(self, settings: Mapping[str, Any]) -> str | None:
        """For BERT's tokenizers, transformers takes these from the config. Returns their values."""
        normalizer = self._inner.normalizer
        if not isinstance(normalizer, tokenizers.normalizers.BertNormalizer):
            return None
        names = {
            "do_lower_case": "lowercase",
            "strip_accents": "strip_accents",
            "tokenize_chinese_chars": "handle_chinese_chars",
        }
        for key, name in names.items():
            if isinstance(value := settings.get(key), bool):
                setattr(normalizer, name, value)
        return repr([getattr(normalizer, name) for name in names.values()])

    def _apply_prefix_space(self, settings: Mapping[str, Any]) -> str | None:
        """Applies the config's prefix-space setting, and returns the scheme if it changed anything.

        Older Llama-style tokenizer.json files put a space after every special token, whatever the
        config says.
        """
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


def read_tokenizer_settings(folder: Path) -> dict[str, Any]:
    settings = read_json(folder / "tokenizer_config.json", optional=True)
    older = read_json(folder / "special_tokens_map.json", optional=True)
    return older | settings if "added_tokens_decoder" in settings else settings | older


def special_tokens_in(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: text for name in SPECIAL_TOKEN_NAMES if (text := _content(settings.get(name)))}


def _decoder_types(decoder: Mapping[str, Any]) -> set[str]:
    return {decoder["type"]}.union(*map(_decoder_types, decoder.get("decoders", ())))


def checked_text(text: str) -> str:
    """Returns `text`, or raises if it is invalid Unicode or longer than `MAX_TEXT_BYTES`."""
    try:
        size = len(text) if len(text) > MAX_TEXT_BYTES else len(text.encode())
    except UnicodeEncodeError as error:
        half = f"U+{ord(text[error.start]):04X}"
        message = f"The prompt is not valid Unicode: it holds the lone surrogate {half}."
        raise InvalidRequestError(message, "prompt") from error
    if size > MAX_TEXT_BYTES:
        limit = f"the limit is {MAX_TEXT_BYTES} bytes of UTF-8"
        raise InvalidRequestError(f"The prompt has {len(text)} characters, and {limit}.", "prompt")
    return text
