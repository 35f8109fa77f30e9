"""Reads a LoRA adapter in PEFT's format."""

import hashlib
import json
import logging
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from samebit.errors import ModelError, brief
from samebit.loading.adapter_data import AdapterData, LoraUpdate, PlainMatrices
from samebit.loading.checkpoint import read_safetensors
from samebit.loading.digests import whole_digest
from samebit.loading.file_watch import FileWatch
from samebit.loading.files import read_json
from samebit.loading.model_config import validated
from samebit.loading.names import DRAFT_HEAD, text_tensors
from samebit.loading.weights import WeightLoader, listed

logger = logging.getLogger(__name__)

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

_INERT_KEYS = {
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    *("inference_mode", "lora_dropout", "megatron_core", "qalora_group_size", "eva_config"),
    *("layers_pattern", "runtime_config"),
}
_VOCABULARY_MODULE = re.compile(r"\.(lm_head|embed_tokens)\.")
_EXPERT = re.compile(r"\.mlp\.(experts|gate|input_linear|output_linear)\.")
_MERGE = (
    "samebit adapts only the dense linear layers inside the decoder. Merge the adapter into the "
    "model with PEFT's merge_and_unload(), and serve the result."
)

Rank = Annotated[int, Field(strict=True, gt=0, le=2**20)]
Alpha = Annotated[float, Field(strict=True, ge=-1e9, le=1e9)]


class LoraConfig(BaseModel):
    """The supported options of PEFT's `adapter_config.json`. Others are refused unless off."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    peft_type: Literal["LORA"] = "LORA"
    r: Rank = 8
    lora_alpha: Alpha = 8.0
    use_rslora: bool = False
    rank_pattern: dict[re.Pattern[str], Rank] = {}
    alpha_pattern: dict[re.Pattern[str], Alpha] = {}
    target_modules: list[str] | re.Pattern[str]
    exclude_modules: list[str] | re.Pattern[str] = []
    layers_to_transform: list[int] | int | None = None
    bias: Literal["none"] = "none"
    # The others, such as PiSSA, also change the base model's weights.
    init_lora_weights: Literal[True, False, "gaussian", "eva", "orthogonal"] = True

    def targets(self, module: str) -> bool:
        layers, wanted = self.layers_to_transform, self.target_modules
        if _matches(self.exclude_modules, module):
            return False
        if wanted == re.compile("all-linear") or (isinstance(wanted, list) and module in wanted):
            return True
        chosen = [layers] if isinstance(layers, int) else layers
        layer = module.partition(".layers.")[2].partition(".")[0]
        return _matches(wanted, module) and (not chosen or layer in map(str, chosen))

    def rank_and_scale(self, module: str) -> tuple[int, float]:
        rank = _match_pattern(self.rank_pattern, module, self.r)
        alpha = _match_pattern(self.alpha_pattern, module, self.lora_alpha)
        return rank, alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int | None
) -> AdapterData:
    """Reads and checks an adapter. `shapes` has the model's linear layers, by checkpoint name."""
    with FileWatch([folder / CONFIG_FILE, folder / WEIGHTS_FILE]):
        return _read_adapter(folder, shapes, max_rank)


def _read_adapter(
    folder: Path, shapes: Mapping[str, tuple[int, int]], max_rank: int | None
) -> AdapterData:
    config = _read_config(folder)
    if not (folder / WEIGHTS_FILE).is_file():
        raise ModelError(f"{folder} has no {WEIGHTS_FILE}. Weights are read from safetensors only.")
    tensors = text_tensors(read_safetensors(folder / WEIGHTS_FILE), is_wrapped=True)
    tensors = {name: own for name, own in tensors.items() if not name.startswith(DRAFT_HEAD)}
    if routed := [tensor.spelling for name, tensor in tensors.items() if _EXPERT.search(name)]:
        raise ModelError(f"It trains experts or their router ({listed(routed, 1)}). {_MERGE}")
    # Patterns in the config spell modules as the adapter's tensors do, within any wrapper.
    spelt = (tensor.spelling.removeprefix("base_model.model.") for tensor in tensors.values())
    root = next((name.partition("layers.")[0] for name in spelt if ".layers." in name), "model.")
    if trained := [name for name in tensors if _VOCABULARY_MODULE.search(name)]:
        raise ModelError(f"It trains the head or the embeddings ({listed(trained, 1)}). {_MERGE}")
    loader = WeightLoader(tensors, matrices := PlainMatrices(), is_adapter=True)
    updates, scales = {}, {}
    for module, (outputs, inputs) in shapes.items():
        if config.targets(spelling := root + module.removeprefix("model.")):
            rank, scales[module] = config.rank_and_scale(spelling)
            if max_rank is not None and rank > max_rank:
                raise ModelError(f"The adapter has rank {rank}, above --max-lora-rank {max_rank}.")
            loader.matrix(f"base_model.model.{module}.lora_A.weight", rank, inputs)
            loader.matrix(f"base_model.model.{module}.lora_B.weight", outputs, rank)
            updates[module] = LoraUpdate(matrices.made[-2], matrices.made[-1], scales[module])
        if module.endswith(".q_proj"):  # a layer that shares a KV cache never uses its own
            stem = module.removesuffix("q_proj")
            unused = (own for own in (f"{stem}k_proj", f"{stem}v_proj") if own not in shapes)
            loader.skip(*(f"base_model.model.{own}." for own in unused))
    if not updates:
        raise ModelError(f"In {CONFIG_FILE}, target_modules matches no linear layer of the model.")
    loader.refuse_unused_tensors()
    if isinstance(names := config.target_modules, list) and (
        unmatched := [name for name in names if not any(_matches([name], m) for m in shapes)]
    ):
        logger.warning("Skipping %s in target_modules: no weights are given.", listed(unmatched))
    identity = json.dumps([whole_digest(loader.read(threads=1)), scales], sort_keys=True)
    return AdapterData(hashlib.sha256(identity.encode()).hexdigest(), updates)


def _read_config(folder: Path) -> LoraConfig:
    def counts(key: str, value: Any) -> bool:
        # A null here must be refused, and not replaced by the default.
        if key in ("r", "lora_alpha"):
            return True
        is_set = value is not None if key in LoraConfig.model_fields else bool(value)
        return is_set and key not in _INERT_KEYS

    given = read_json(folder / CONFIG_FILE)
    for key in ("modules_to_save", "trainable_token_indices", "target_parameters"):
        if given.get(key):
            raise ModelError(f"It replaces weights, by {key}={brief(given[key])}. {_MERGE}")
    try:
        for key in ("target_modules", "exclude_modules"):
            if isinstance(given.get(key), str):
                given[key] = re.compile(given[key])
        return validated(LoraConfig, {k: v for k, v in given.items() if counts(k, v)}, CONFIG_FILE)
    except (re.error, OverflowError, RecursionError) as error:
        where = "target_modules, exclude_modules or a pattern"
        raise ModelError(f"In {CONFIG_FILE}, {where} is no regular expression: {error}.") from error


def _matches(names: list[str] | re.Pattern[str], module: str) -> bool:
    if isinstance(names, re.Pattern):
        return bool(names.fullmatch(module))
    return any(module == name or module.endswith(f".{name}") for name in names)


def _match_pattern(patterns: Mapping[re.Pattern[str], Any], module: str, default: Any) -> Any:
    """Returns the value of the first pattern that matches `module`, or its suffix after a dot."""
    starts = [0, *(index + 1 for index, char in enumerate(module) if char == ".")]
    for pattern, value in patterns.items():
        if any(pattern.fullmatch(module, start) for start in starts):
            return value
    return default
