"""The pre-tokenizer rules of byte-level tokenizers, keyed by a GGUF's `tokenizer.ggml.pre`.

A GGUF stores only the rule's name. Rules are hashed into fingerprints, so a released rule must
never change.
"""

from typing import NamedTuple


class SplitRule(NamedTuple):
    """How a byte-level BPE tokenizer normalizes text and splits it into words."""

    patterns: tuple[str, ...]  # applied in order, each to the pieces from the one before
    nfc: bool = False
    ignore_merges: bool = False  # a word that is in the vocabulary is one token
    adds_bos: bool = False  # unless the file says otherwise


_DIGIT, _DIGITS = r"\p{N}", r"\p{N}{1,3}"
_ENDING = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


def _by_letters(number: str, letters: str = r"\p{L}") -> tuple[str]:
    word = letters if letters == r"\p{L}" else f"[{letters}]"
    return (rf"{_ENDING}|{_LEAD}{word}+|{number}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}",)


def _by_case(number: str, ending: str = "") -> tuple[str]:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return (rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}",)


_RULES = {
    ("gpt-2", "phi-2"): SplitRule((_GPT2,)),
    ("mpt", "olmo"): SplitRule((_GPT2,), nfc=True),
    ("smollm", "starcoder", "refact"): SplitRule((_DIGIT, _GPT2)),
    ("llama-bpe", "llama3", "llama-v3"): SplitRule(
        _by_letters(_DIGITS), ignore_merges=True, adds_bos=True
    ),
    ("dbrx", "smaug-bpe"): SplitRule(_by_letters(_DIGITS)),
    ("qwen2", "deepseek-r1-qwen"): SplitRule(_by_letters(_DIGIT), nfc=True),
    ("qwen35",): SplitRule(_by_letters(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    ("tekken", "pixtral"): SplitRule(_by_case(_DIGIT), ignore_merges=True, adds_bos=True),
    ("gpt-4o", "llama4"): SplitRule(_by_case(_DIGITS, f"{_ENDING}?")),
    ("deepseek-coder",): SplitRule(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u0800-\u9fa5\uac00-\ud7ff]+", _DIGIT)
    ),
}
SPLIT_RULES = {name: rule for names, rule in _RULES.items() for name in names}
