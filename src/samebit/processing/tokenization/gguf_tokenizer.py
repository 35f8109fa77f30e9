"""Rebuilds a tokenizer from a GGUF's metadata."""

import hashlib
import json
import math
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

from samebit.errors import ModelError, brief
from samebit.loading.gguf.header import Metadata
from samebit.loading.gguf.keys import MetadataReader
from samebit.loading.gguf.vocabulary import (
    ADDED_TYPES,
    SPECIAL_TYPES,
    TokenType,
    Vocabulary,
    read_vocabulary,
)
from samebit.processing.tokenization.split_rules import SPLIT_RULES

MAX_PIECE_CHARACTERS = 256  # finding a piece's merges takes time quadratic in its length

_REMEDY = "Give the original model's folder or Hub id as --tokenizer."
_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")  # in Phi-3
_SPECIAL_TOKENS = {
    **{name: f"{name}_token" for name in ("bos", "eos", "mask", "cls")},
    "unknown": "unk_token",
    "padding": "pad_token",
    "seperator": "sep_token",
}
# These keys are read with the model's config, or do not affect the ids of a single text.
_OTHER_KEYS = ("suppress_tokens", "eos_token_ids", "clean_spaces", "add_sep_token")


class Rebuilt(NamedTuple):
    """A tokenizer rebuilt from a GGUF, with its special tokens and its digest for fingerprints."""

    inner: tokenizers.Tokenizer
    special_tokens: dict[str, str]
    digest: str  # hashes the metadata, so it does not depend on the library's serialization


class _BaseTokenizer(NamedTuple):
    """The tokenizer before added tokens, BOS and EOS are configured."""

    inner: tokenizers.Tokenizer
    adds_bos: bool
    identity: object


def rebuild_tokenizer(metadata: Metadata) -> Rebuilt:
    keys = MetadataReader(metadata, "tokenizer.ggml.")
    if (kind := keys.take("model", str)) not in _KINDS:
        raise keys.refusal("model", kind, f"samebit implements {', '.join(_KINDS)}. {_REMEDY}")
    is_phi3 = kind == "llama" and metadata.get("general.architecture") == "phi3"
    vocabulary = read_vocabulary(keys)
    ids = {n: _special_id(keys, key, vocabulary) for key, n in _SPECIAL_TOKENS.items()}
    special = {name: vocabulary.tokens[i] for name, i in ids.items() if i is not None}
    base = (_phi3 if is_phi3 else _KINDS[kind])(keys, vocabulary)
    _add_tokens(base.inner, vocabulary, strips=is_phi3)

    ends: dict[str, int] = {}
    for name, usual in (("bos_token", base.adds_bos), ("eos_token", False)):
        asked, token_id = keys.take(f"add_{name}", bool), ids[name]
        if asked and token_id is None:
            raise keys.refusal(f"add_{name}", asked, f"It names no such token. {_REMEDY}")
        if token_id is not None and (usual if asked is None else asked):
            ends[name] = token_id
    if ends:
        form = [part for part in ("bos_token", "$A", "eos_token") if part in (*ends, "$A")]
        listed = [{"id": name, "ids": [i], "tokens": [special[name]]} for name, i in ends.items()]
        base.inner.post_processor = processors.TemplateProcessing(form, special_tokens=listed)

    for key, value in keys.left().items():
        if value and not key.endswith("_token_id") and key not in _OTHER_KEYS:
            name = brief(keys.prefix + key)
            raise ModelError(f"samebit does not implement {name} of the GGUF. {_REMEDY}")
    identity = json.dumps([kind, *vocabulary, base.identity, special, ends], sort_keys=True)
    return Rebuilt(base.inner, special, hashlib.sha256(identity.encode()).hexdigest())


def _special_id(keys: MetadataReader, name: str, vocabulary: Vocabulary) -> int | None:
    """Returns a special token's id, or None for -1 or an id in the vocabulary's padding."""
    token_id = keys.take(f"{name}_token_id", int)
    return token_id if token_id is not None and 0 <= token_id < len(vocabulary.tokens) else None


def _byte_level(keys: MetadataReader, vocabulary: Vocabulary) -> _BaseTokenizer:
    name = keys.take("pre", str)
    if (rule := SPLIT_RULES.get(name or "")) is None:
        raise keys.refusal("pre", name, f"samebit implements {', '.join(SPLIT_RULES)}. {_REMEDY}")
    stated = keys.take("normalizer.nfc", bool)
    nfc = rule.nfc if stated is None else stated
    if keys.take("add_space_prefix", bool):
        raise keys.refusal("add_space_prefix", True, f"samebit lacks that for gpt2. {_REMEDY}")
    keys.take_list("scores", float)  # older converters wrote them, though the merges decide
    merges = keys.take_list("merges", str)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    inner = _bpe(vocabulary, pairs, ignore_merges=rule.ignore_merges)
    if nfc:
        inner.normalizer = normalizers.NFC()
    inner.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(own), "isolated") for own in rule.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    inner.decoder = decoders.ByteLevel()
    return _BaseTokenizer(inner, rule.adds_bos, [merges, rule.patterns, nfc, rule.ignore_merges])


def _sentencepiece(keys: MetadataReader, vocabulary: Vocabulary) -> _BaseTokenizer:
    keys.take("pre", str)  # only byte-level tokenizers use it
    keys.take_list("merges", str)  # the scores decide
    scheme = keys.take("metaspace.prepend_scheme", str) or "first"
    if scheme not in ("first", "always", "never"):
        raise keys.refusal("metaspace.prepend_scheme", scheme, _REMEDY)
    if keys.take("add_space_prefix", bool) is False:
        scheme = "never"
    scores = keys.take_list("scores", float)
    if len(scores) < len(vocabulary.tokens) or any(map(math.isnan, scores)):
        raise ModelError(f"In the GGUF, {keys.prefix}scores lacks some tokens. {_REMEDY}")
    merges = _merges_by_score(vocabulary, scores)
    unknown = next((t for t, k in zip(*vocabulary, strict=True) if k == TokenType.UNKNOWN), None)
    fallback = {"unk_token": unknown, "fuse_unk": True} if unknown else {}
    inner = _bpe(vocabulary, merges, byte_fallback=True, **fallback)
    inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1)] * (scheme != "never"))
    return _BaseTokenizer(inner, True, [merges, scheme])


def _phi3(keys: MetadataReader, vocabulary: Vocabulary) -> _BaseTokenizer:
    """The file does not say so, but a space goes before the text and after each marker.

    The markers take any white space that follows them.
    """
    base = _sentencepiece(keys, vocabulary)
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    base.inner.normalizer, base.inner.pre_tokenizer = normalizers.Sequence(steps), None
    return base


def _gemma(keys: MetadataReader, vocabulary: Vocabulary) -> _BaseTokenizer:
    """SentencePiece's conventions, with listed merges and no space before the text."""
    keys.take("pre", str)
    keys.take_list("scores", float)
    if keys.take("add_space_prefix", bool):
        raise keys.refusal("add_space_prefix", True, f"samebit lacks that for gemma4. {_REMEDY}")
    merges = keys.take_list("merges", str)
    pairs = [(left, right) for left, _, right in (merge.partition(" ") for merge in merges)]
    inner = _bpe(vocabulary, pairs, byte_fallback=True)
    inner.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps)
    return _BaseTokenizer(inner, True, [merges])


_KINDS = {"gpt2": _byte_level, "llama": _sentencepiece, "gemma4": _gemma}


def _merges_by_score(vocabulary: Vocabulary, scores: list[float]) -> list[tuple[str, str]]:
    """Derives BPE merges from SentencePiece scores: every split of a piece, best piece first.

    On ties SentencePiece merges the leftmost pair, so a longer left half goes first. If the
    converter had no scores and gave all pieces the same one, the order of the ids is used.
    """
    tokens, types = vocabulary
    pieces = {token: i for i, token in enumerate(tokens) if types[i] == TokenType.NORMAL}
    if len(longest := max(pieces, key=len, default="")) > MAX_PIECE_CHARACTERS:
        raise ModelError(
            f"The GGUF's token {brief(longest)} has over {MAX_PIECE_CHARACTERS} characters."
        )
    has_scores = len({scores[i] for i in pieces.values()}) > 1
    ranked = [
        (-scores[i] if has_scores else i, -cut, cut - len(piece), i)
        for piece, i in pieces.items()
        for cut in range(1, len(piece))
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]
    return [(tokens[i][:-minus], tokens[i][-minus:]) for _, minus, _, i in sorted(ranked)]


def _bpe(
    vocabulary: Vocabulary, merges: list[tuple[str, str]], **options: object
) -> tokenizers.Tokenizer:
    """Builds the BPE model. Trailing added tokens are left out, as in a `tokenizer.json`."""
    tokens, types = vocabulary
    if not tokens or len({*tokens}) < len(tokens):
        raise ModelError(f"The GGUF has no tokens, or it has one twice. {_REMEDY}")
    end = len(tokens)
    while end and types[end - 1] in (TokenType.CONTROL, TokenType.USER_DEFINED):
        end -= 1
    ids = dict(zip(tokens, range(end), strict=False))
    for left, right in merges:
        if left not in ids or right not in ids or left + right not in ids:
            merge = brief(f"{left} {right}")
            raise ModelError(f"The GGUF's merge {merge} is not made of its tokens. {_REMEDY}")
    return tokenizers.Tokenizer(models.BPE(ids, merges, **options))


def _add_tokens(inner: tokenizers.Tokenizer, vocabulary: Vocabulary, *, strips: bool) -> None:
    tokens, types = vocabulary
    added = [token_id for token_id, kind in enumerate(types) if kind in ADDED_TYPES]
    inner.add_tokens(
        [
            tokenizers.AddedToken(
                tokens[i],
                special=types[i] in SPECIAL_TYPES,
                normalized=False,
                rstrip=strips and tokens[i] not in _UNSTRIPPED,
            )
            for i in added
        ]
    )
    for token_id in added:
        if not tokens[token_id] or inner.token_to_id(tokens[token_id]) != token_id:
            token = brief(tokens[token_id])
            raise ModelError(f"The GGUF's token {token} cannot have the id {token_id}. {_REMEDY}")
