"""Reads a checkpoint's `quantization_config`: how its weights are stored."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, TypeAlias

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from samebit.backends.base import SEGMENT
from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.formats.fp8 import Block, Fp8Layout
from samebit.loading.formats.packed import PackedLayout
from samebit.loading.packed_configs import (
    PACKED_PARSERS,
    pack_quantized,
    refusal,
    refuse_unknown,
)
from samebit.validation import Rule, explain

Layout: TypeAlias = Fp8Layout | PackedLayout

# These tensors are ignored: activations stay float32, and the KV cache computes its own scales.
UNUSED_SCALES = re.compile(r".*\.(input|output|k|v|kv|q|prob)_scale")

# The values of --quantization, as vLLM spells them, that only name what a checkpoint is.
STORED_KINDS = (
    *("compressed-tensors", "gptq", "gptq_marlin", "awq", "awq_marlin", "auto-round"),
    *("modelopt", "fbgemm_fp8", "mxfp4"),
)

_COMMON_KEYS = {
    "quant_method",
    "kv_cache_scheme",
    "ignore",
    "ignored_layers",
    "modules_to_not_convert",
}
_FP8_KEYS = _COMMON_KEYS | {"activation_scheme", "fmt", "weight_block_size", "scale_fmt"}
_COMPRESSED_KEYS = _COMMON_KEYS | {
    *("format", "config_groups", "quantization_status"),
    *("global_compression_ratio", "version", "sparsity_config"),
}
_MODELOPT_KEYS = _COMMON_KEYS | {
    *("quant_algo", "kv_cache_quant_algo", "exclude_modules", "config_groups", "producer"),
    "group_size",
}
_MODELOPT_BLOCKS = {"FP8": Block(None, None), "FP8_PER_CHANNEL_PER_TOKEN": Block(1, None)}
_MALFORMED = (
    *(AssertionError, AttributeError, KeyError, OverflowError, RecursionError, TypeError),
    re.error,
)


def _compiles(module: str) -> str:
    if module.startswith("re:"):
        re.compile(module.removeprefix("re:"))
    return module


_Side: TypeAlias = Annotated[int, Field(strict=True, gt=0, le=2**30)]
_BlockSize: TypeAlias = Annotated[
    tuple[_Side, _Side],
    Rule(
        f"[rows, columns] with columns a divisor or multiple of {SEGMENT}",
        holds=lambda size: SEGMENT % size[1] == 0 or size[1] % SEGMENT == 0,
    ),
]
_Modules: TypeAlias = Annotated[
    tuple[Annotated[str, AfterValidator(_compiles)], ...],
    Field(fail_fast=True),
    BeforeValidator(tuple),
]


@dataclass(kw_only=True)
class _SkipLists:
    """The modules that are not FP8, under each of the three keys that programs use for them."""

    ignore: _Modules = ()
    ignored_layers: _Modules = ()
    modules_to_not_convert: _Modules = ()

    @property
    def skipped(self) -> tuple[str, ...]:
        return self.ignore + self.ignored_layers + self.modules_to_not_convert


@dataclass(kw_only=True)
class _Fp8Config(_SkipLists):
    """The config whose `quant_method` is fp8."""

    fmt: Literal["e4m3"] = "e4m3"
    weight_block_size: _BlockSize | None = None


@dataclass(kw_only=True)
class _Fp8Weights:
    """The `weights` of an FP8 group in a compressed-tensors config."""

    type: Literal["float"]
    num_bits: Literal[8] = 8
    symmetric: Literal[True] = True
    strategy: Literal["tensor", "channel", "block"]


@dataclass(kw_only=True)
class _Fp8Blocks:
    """The further key of `weights` whose strategy is block."""

    block_structure: _BlockSize


def parse_quantization(config: Any) -> Layout | None:
    """Returns the layout of the weights. An unsupported config raises `ModelError`."""
    if config is None:
        return None
    parsers: dict[str, Callable[[Mapping[str, Any]], Layout | None]]
    parsers = {"fp8": _fp8, "fbgemm_fp8": _fbgemm, "modelopt": _modelopt}
    parsers |= {"mxfp4": _mxfp4, "compressed-tensors": _compressed_tensors, **PACKED_PARSERS}
    try:
        assert isinstance(config, Mapping)
        config = config.get("quantization", config)  # as in ModelOpt's hf_quant_config.json
        method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
        if method not in list(parsers):
            raise refusal("quant_method", method, ", ".join(parsers))
        return parsers[method](config)
    except ValidationError as error:
        raise ModelError(f"In quantization_config: {explain(error)}") from error
    except _MALFORMED as error:
        raise ModelError(f"quantization_config is malformed: {brief(config, 200)}.") from error


def check_kind(quantization: str | None, layout: Layout | None, *, has_mxfp4: bool) -> None:
    """Refuses a --quantization value that names another kind of checkpoint than this one."""
    if quantization not in STORED_KINDS or (quantization == "mxfp4" and has_mxfp4):
        return
    packing = layout.packing if isinstance(layout, PackedLayout) else None
    if layout is None or quantization.removesuffix("_marlin") not in (layout.method, packing):
        raise ConfigError(f"--quantization {quantization} needs a checkpoint of that kind.")


def _fp8(config: Mapping[str, Any]) -> Layout:
    refuse_unknown(config, _FP8_KEYS)
    fp8 = _adapter(_Fp8Config).validate_python(_switched_on(config))
    if size := fp8.weight_block_size:
        return Fp8Layout("fp8", "weight_scale_inv", (Block(*size),), fp8.skipped)
    return Fp8Layout("fp8", "weight_scale", (Block(None, None),), fp8.skipped)


def _mxfp4(config: Mapping[str, Any]) -> None:
    """The names of gpt-oss's tensors say which are MXFP4."""
    refuse_unknown(config, _COMMON_KEYS | {"dequantize"})


def _fbgemm(config: Mapping[str, Any]) -> Layout:
    refuse_unknown(config, _COMMON_KEYS | {"activation_scale_ub"})
    return Fp8Layout("fbgemm_fp8", "weight_scale", (Block(1, None),), _skipped(config))


def _modelopt(config: Mapping[str, Any]) -> Layout:
    """Its lists of skipped modules are globs, and only the tensors' types are consulted."""
    if (algorithm := config.get("quant_algo")) not in list(_MODELOPT_BLOCKS):
        raise refusal("quant_algo", algorithm, " and ".join(_MODELOPT_BLOCKS))
    refuse_unknown(config, _MODELOPT_KEYS)
    return Fp8Layout("modelopt", "weight_scale", (_MODELOPT_BLOCKS[algorithm],), ())


def _compressed_tensors(config: Mapping[str, Any]) -> Layout | None:
    refuse_unknown(config, _COMPRESSED_KEYS)
    if (sparse := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise refusal("sparsity_config.format", sparse, "only dense: save it uncompressed")
    if config.get("sparsity_config") and not config.get("config_groups"):
        return None  # pruned, and not quantized
    groups = list(config["config_groups"].values())
    formats = [group.get("format") or config.get("format") for group in groups]
    if set(formats) == {"pack-quantized"}:
        return pack_quantized(groups)
    blocks = []
    for group, stored in zip(groups, formats, strict=True):
        if stored not in ("float-quantized", "naive-quantized"):
            raise refusal(
                "format", stored, "float-quantized and naive-quantized, or pack-quantized alone"
            )
        blocks.append(_block(group["weights"]))
    return Fp8Layout("compressed-tensors", "weight_scale", tuple(blocks), _skipped(config))


def _skipped(config: Mapping[str, Any]) -> tuple[str, ...]:
    lists: _SkipLists = _adapter(_SkipLists).validate_python(_switched_on(config))
    return lists.skipped


def _block(weights: object) -> Block:
    strategy = _adapter(_Fp8Weights).validate_python(weights).strategy
    if strategy == "block":
        return Block(*_adapter(_Fp8Blocks).validate_python(weights).block_structure)
    return Block(1 if strategy == "channel" else None, None)


@cache
def _adapter(schema: type) -> TypeAdapter[Any]:
    return TypeAdapter(schema)


def _switched_on(config: Mapping[str, Any]) -> dict[str, Any]:
    """Drops the settings that are null, false or empty, so that they take their defaults."""
    return {key: value for key, value in config.items() if value}
