"""A GGUF's header, and the config and tokenizer that follow from its metadata."""

import math

import gguf

from samebit import ModelError
from samebit.loading.file_watch import OpenFile
from samebit.loading.gguf.config import config_of, generation_of
from samebit.loading.gguf.header import read_header, stored_bytes
from samebit.loading.gguf.source import GgufDescription
from samebit.loading.model_config import parse_settings
from samebit.processing.tokenization.tokenizer import Tokenizer
from tests.fuzz.targets import folder_for, target, written
from tests.support.blocks import random_blocks
from tests.support.checkpoints import FAMILIES
from tests.support.ggufs import config_metadata, plain_config
from tests.support.unloaded import cache_specs

TOKENS = {
    "tokens": ["<s>", "a", "b", "ab", "▁", "▁a", "<0x0A>", "<think>", "[PAD8]"],
    "token_type": [3, 1, 1, 1, 1, 1, 6, 4, 5],
    "bos_token_id": 0,
    "add_bos_token": True,
}
KINDS = [
    {"model": "gpt2", "pre": "qwen2", "merges": ["a b"]},
    {"model": "llama", "scores": [0.5] * 9},
]


def small_file():
    writer = gguf.GGUFWriter(path := folder_for("gguf") / "seed.gguf", "llama")
    writer.add_token_list(["a", "b"])
    writer.add_token_scores([0.5, 1.0])
    writer.add_rope_freq_base(1e4)
    for name in ("Q8_0", "Q4_K"):
        kind = gguf.GGMLQuantizationType[name]
        writer.add_tensor(name, random_blocks(name, 0, 1, 256), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.read_bytes()


@target(small_file(), refusal=ModelError)
def gguf_headers(data):
    """Each tensor is found where the gguf package finds it."""
    with OpenFile(path := written(folder_for("gguf") / "model.gguf", data)) as file:
        entries = read_header(file).entries
    if entries:
        found = {(e.name, e.dtype, e.offset, stored_bytes(e.dtype, e.shape)) for e in entries}
        tensors = gguf.GGUFReader(path).tensors
        assert found == {(t.name, t.tensor_type.name, t.data_offset, t.n_bytes) for t in tensors}


def is_metadata(given):
    """Whether a header could hold it."""

    def is_scalar(value):
        if isinstance(value, str):
            return value.encode(errors="replace").decode() == value
        return isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**64)

    def is_array(value):
        return (
            isinstance(value, list) and len({*map(type, value)}) < 2 and all(map(is_scalar, value))
        )

    return isinstance(given, dict) and all(
        is_scalar(key) and (is_scalar(value) or is_array(value)) for key, value in given.items()
    )


def seed_config(family):
    own = {k: v for k, v in config_metadata(plain_config(family)).items() if v is not None}
    general = {"general.architecture": family.replace("mistral", "llama")}
    return own | general | {"general.sampling.temp": 0.6, "tokenizer.ggml.tokens": ["a"]}


@target(*map(seed_config, FAMILIES), refusal=ModelError, shape=is_metadata)
def gguf_configs(metadata):
    """A config that is accepted can describe its layers and give finite RoPE tables."""
    given = config_of(GgufDescription(metadata, frozenset(), {}), {})
    config = parse_settings(given, generation_of(metadata), {}).config
    assert 0 < len(config.rotary.turns) * 2 <= config.rope_head_dim
    assert all(map(math.isfinite, (*config.rotary.turns, config.rotary.magnitude)))
    assert all(0 not in spec[:5] for spec in cache_specs(config))


@target(
    *({f"tokenizer.ggml.{key}": value for key, value in (TOKENS | own).items()} for own in KINDS),
    refusal=ModelError,
    shape=is_metadata,
)
def gguf_tokenizers(metadata):
    """Every token keeps the id that the file gives it."""
    tokenizer, tokens = Tokenizer(metadata), metadata["tokenizer.ggml.tokens"]
    assert [*map(tokenizer.token_name, range(tokenizer.size))] == tokens[: tokenizer.size]
    for token_id in tokenizer.encode("<s>ab a\n潮<think>"):
        assert token_id < tokenizer.size and isinstance(tokenizer.token_bytes(token_id), bytes)
