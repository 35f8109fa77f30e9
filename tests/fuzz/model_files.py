"""What a model's or an adapter's folder holds."""

import json
import math
from functools import cache

import numpy as np
import safetensors
from safetensors.numpy import save

from samebit import ConfigError, ModelError
from samebit.loading.checkpoint import INDEX_FILE, read_checkpoint
from samebit.loading.formats.packed import PackedLayout
from samebit.loading.hub import ModelSource
from samebit.loading.lora import read_adapter
from samebit.loading.model_config import read_settings
from samebit.loading.pooling import PoolingOptions, vector_size
from samebit.loading.quantization import parse_quantization
from samebit.loading.sources import settings_of
from samebit.sampling_params import SamplingParams
from tests.fuzz.targets import any_json, folder_for, target, written
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.checkpoints import ALL_FAMILIES, tiny_config
from tests.support.packed import GPTQ_MODEL, KINDS
from tests.support.pooling import write_encoder, write_modules
from tests.support.quantized import LAYOUTS
from tests.support.unloaded import cache_specs

TENSORS = {"a": np.arange(6, dtype="<f4").reshape(2, 3), "b": np.ones(4, "<f2")}
FILE = save(TENSORS, {"format": "pt"})
DATA_START = 8 + int.from_bytes(FILE[:8], "little")
MODULES = [f"model.layers.{i}.self_attn.{name}_proj" for i in (0, 1) for name in "qv"]
EMBEDDER_FILES = (
    *("config.json", "modules.json", "1_Pooling/config.json", "2_Dense/config.json"),
    *("sentence_bert_config.json", "config_sentence_transformers.json"),
)
ADAPTER = {"peft_type": "LORA", "r": 5, "lora_alpha": 12, "target_modules": ["q_proj", "v_proj"]}


@target(FILE[8:DATA_START], refusal=ModelError)
def safetensors_headers(header):
    """Each tensor is found where the safetensors library finds it."""
    data = len(header).to_bytes(8, "little") + header + FILE[DATA_START:]
    tensors = read_checkpoint(written(folder_for("weights") / "model.safetensors", data).parent)
    expected = dict(safetensors.deserialize(data))
    assert tensors.keys() == expected.keys()
    for name, tensor in tensors.items():
        slabs = [slab.tobytes() for _, slab in tensor.slabs()] if tensor.size_bytes else []
        found = {"dtype": tensor.dtype, "shape": list(tensor.shape), "data": b"".join(slabs)}
        assert found == expected[name]


@cache
def sharded():
    """Each tensor has a shard, and one more lies outside the folder."""
    written(folder_for("sharded") / "outside", save({"outside": np.ones(1)}))
    folder = folder_for("sharded/model")
    for name, tensor in TENSORS.items():
        written(folder / f"{name}.safetensors", save({name: tensor}))
    return folder


@target(
    json.dumps({"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}),
    json.dumps({"weight_map": {"a": "a.safetensors"}, "metadata": {"other": "../outside"}}),
    refusal=ModelError,
)
def shard_indexes(data):
    """Only the shards that it names are read, and only those beside it."""
    tensors = read_checkpoint(written(sharded() / INDEX_FILE, data).parent)
    named = set(json.loads(data)["weight_map"].values())
    assert {f"{name}.safetensors" for name in tensors} == named


@target(*(json.dumps(tiny_config(family)) for family in ALL_FAMILIES), refusal=ModelError)
def model_configs(data):
    """A config that is accepted can describe its layers and give finite RoPE tables."""
    config = read_settings(written(folder_for("config") / "config.json", data).parent, {}).config
    assert config.context_limit > 0 and 0 < len(config.rotary.turns) * 2 <= config.rope_head_dim
    assert all(map(math.isfinite, (*config.rotary.turns, config.rotary.magnitude)))
    assert all(0 not in spec[:5] for spec in cache_specs(config))


@target(
    json.dumps({"eos_token_id": [2, -1], "do_sample": True, "top_k": 20, "max_new_tokens": 9}),
    json.dumps({"temperature": 0.6, "top_p": 0.9, "min_p": 0, "repetition_penalty": 1.1}),
    refusal=ModelError,
)
def generation_configs(data):
    """Defaults that are accepted make a valid request."""
    folder = written(folder_for("generation") / "generation_config.json", data).parent
    written(folder / "config.json", json.dumps(tiny_config()).encode())
    settings = read_settings(folder, {})
    SamplingParams(**{"max_tokens": None, **settings.sampling_defaults})
    assert all(type(token_id) is int and token_id >= 0 for token_id in settings.eos_token_ids)


@cache
def embedder_files():
    folder = write_encoder(folder_for("embedder"))
    write_modules(folder, after=("Dense", "Normalize"), prompts={"query": "a"}, truncate_dim=8)
    return {name: json.loads((folder / name).read_text()) for name in EMBEDDER_FILES}


@target(
    embedder_files(),
    refusal=(ModelError, ConfigError),
    shape=lambda files: isinstance(files, dict) and files.keys() == set(EMBEDDER_FILES),
)
def embedder_configs(files):
    """Files that are accepted give vectors of some length, or one score."""
    for name, value in files.items():
        written(folder_for("embedder") / name, json.dumps(value).encode())
    source = ModelSource(str(folder_for("embedder")))
    settings = settings_of(source, {}, options=PoolingOptions("pooling"))
    size = vector_size(pooling := settings.pooling, settings.config.hidden_size)
    assert 0 < (pooling.dimensions or size) <= size and settings.config.context_limit > 0


@target(
    *(layout[0] for layout in LAYOUTS.values()),
    *(kind.settings for kind in KINDS.values()),
    GPTQ_MODEL | {"dynamic": {"+:.*q_proj": {"group_size": 64}, "-:lm_head": {}}},
    KINDS["auto-round"].settings | {"extra_config": {MODULES[0]: {"bits": 8}}},
    refusal=ModelError,
    shape=any_json,
)
def quantization_configs(config):
    """A layout that is accepted gives each output its scales, in a form that a kernel reads."""
    if (layout := parse_quantization(config)) is None:
        return
    if isinstance(layout, PackedLayout):
        for scheme in map(layout.scheme_of, ("lm_head", *MODULES)):
            assert scheme.bits == 4 or (scheme.bits == 8 and scheme.is_symmetric)
            assert scheme.group is None or (scheme.group > 0 and scheme.group % 32 == 0)
        return
    for module in ("lm_head", *MODULES):
        layout.skips(module)
    for block in layout.blocks:
        rows, columns = block.grid(70, 300)
        assert block.by_output(np.ones(rows * columns), 70, 300).shape == (70, columns)


@cache
def adapter_folder():
    base = {f"{module}.weight": np.empty((4, 6)) for module in MODULES}
    return write_adapter(folder_for("adapter"), tensors=adapter_tensors("a", base=base))


@target(
    json.dumps(ADAPTER | {"use_rslora": True, "layers_to_transform": [0, 1], "use_dora": False}),
    json.dumps(ADAPTER | {"target_modules": ".*[qv]_proj", "exclude_modules": ["k_proj"]}),
    json.dumps(ADAPTER | {"r": 1, "rank_pattern": {"._proj": 5}, "alpha_pattern": {"v_proj": 2}}),
    refusal=ModelError,
)
def adapter_configs(data):
    """An adapter is never half read."""
    folder = written(adapter_folder() / "adapter_config.json", data).parent
    updates = read_adapter(folder, dict.fromkeys(MODULES, (4, 6)), None).updates
    assert list(updates) == MODULES
    assert all(math.isfinite(update.scale) for update in updates.values())
