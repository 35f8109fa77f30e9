"""Reads the files in which sentence-transformers describes what follows a model's layers."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt, PositiveInt

from samebit.errors import ModelError, brief
from samebit.loading.files import parse_json_file, read_json
from samebit.loading.hub import ModelSource
from samebit.loading.model_config import validated
from samebit.models.pooling import Dense, PoolingMode

Schema = TypeVar("Schema", bound=BaseModel)

_MODES: dict[str, PoolingMode] = {"cls": "cls", "lasttoken": "last", "mean": "mean", "max": "max"}
_OLDER_MODES = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_ORDER = re.compile(r"Transformer( Pooling( Dense)*( Normalize)?| LogitScore)?")
_Folder = Annotated[str, Field(pattern=r"^(\w[\w.-]*)?$")]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", defer_build=True)


class _Module(BaseModel):
    path: _Folder
    type: str


class _Modules(BaseModel):
    modules: Annotated[list[_Module], Field(max_length=16)]


class _Transformer(_Strict):
    max_seq_length: PositiveInt | None = None
    do_lower_case: bool = False
    processing_kwargs: dict[
        Literal["chat_template"], dict[Literal["add_generation_prompt"], bool]
    ] = {}
    # These follow from the modules after it, or affect only speed.
    transformer_task: Any = None
    modality_config: Any = None
    module_output_name: Any = None
    unpad_inputs: Any = None


class _Pooling(_Strict):
    pooling_mode: str | list[str] = []
    include_prompt: bool = True
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None


class _Dense(_Strict):
    in_features: PositiveInt
    out_features: PositiveInt
    bias: bool = True
    activation_function: Literal[
        "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"
    ] = "torch.nn.modules.activation.Tanh"
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] = "sentence_embedding"
    use_residual: Literal[False] = False


class _LogitScore(_Strict):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class _Model(BaseModel):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: PositiveInt | None = None
    activation_fn: str | None = None


class Modules(NamedTuple):
    """What a checkpoint declares. One without sentence-transformers' files has the defaults."""

    modes: tuple[str, ...] = ()  # as the file spells them
    pools_prompts: bool = True
    layers: tuple[Dense, ...] = ()
    normalizes: bool = False
    label_tokens: tuple[int, ...] = ()
    activation: str | None = None  # the class that is applied to a score
    prompts: Mapping[str, str] = {}
    default_prompt: str = ""
    dimensions: int | None = None
    max_length: int | None = None
    lowercases: bool = False
    adds_generation_prompt: bool = False

    def mode(self) -> PoolingMode:
        if len(self.modes) > 1 or self.modes[0] not in _MODES:
            raise ModelError(
                f"samebit does not implement the pooling mode {brief(' and '.join(self.modes))}. "
                f"It has one of {', '.join(_MODES)}."
            )
        return _MODES[self.modes[0]]


def read_modules(source: ModelSource) -> Modules:
    """Returns what `modules.json` lists, with each module's settings. None of it is ever run."""
    if not (path := source.folder / "modules.json").exists():
        return Modules()
    listed = validated(_Modules, {"modules": parse_json_file(path)}, path.name).modules
    kinds = [re.sub(r"^sentence_transformers(\.\w+)*\.", "", module.type) for module in listed]
    if not _ORDER.fullmatch(" ".join(kinds)) or listed[0].path:
        raise ModelError(
            f"samebit does not implement the modules {brief(kinds, 300)} of modules.json. It has a "
            "Transformer in the model's own folder, and then Pooling, Dense and Normalize, or "
            "LogitScore."
        )
    source.fetch([f"{module.path}/config.json" for module in listed[1:]], is_small=True)
    found = _settings(source.folder)._replace(normalizes="Normalize" in kinds)
    for kind, module in zip(kinds, listed, strict=True):
        name = str(Path(module.path, "config.json"))
        if kind == "Pooling":
            found = _with_pooling(found, read_json(source.folder / name), name)
        elif kind == "Dense":
            dense = _read(_Dense, source.folder, name)
            has_tanh = dense.activation_function.endswith("Tanh")
            layer = Dense(f"{module.path}/linear", dense.out_features, dense.bias, has_tanh)
            found = found._replace(layers=(*found.layers, layer))
        elif kind == "LogitScore":
            score = _read(_LogitScore, source.folder, name)
            tokens = (score.true_token_id, score.false_token_id)
            found = found._replace(label_tokens=tuple(i for i in tokens if i is not None))
    return found


def _settings(folder: Path) -> Modules:
    body = _read(_Transformer, folder, "sentence_bert_config.json", optional=True)
    model = _read(_Model, folder, name := "config_sentence_transformers.json", optional=True)
    prompts = {key: text or "" for key, text in model.prompts.items()}
    if model.default_prompt_name not in (None, *prompts):
        raise ModelError(f"In {name}: prompts lacks {brief(model.default_prompt_name)}.")
    return Modules(
        activation=model.activation_fn,
        prompts=prompts,
        default_prompt=prompts.get(model.default_prompt_name or "", ""),
        dimensions=model.truncate_dim,
        max_length=body.max_seq_length,
        lowercases=body.do_lower_case,
        adds_generation_prompt=any(body.processing_kwargs.get("chat_template", {}).values()),
    )


def _with_pooling(found: Modules, given: dict[str, Any], name: str) -> Modules:
    """Older versions wrote a switch for each mode."""
    switches = {key: given.pop(key) for key in [*given] if key.startswith("pooling_mode_")}
    pooling = validated(_Pooling, given, name)
    older = [key.removeprefix("pooling_mode_") for key, is_on in switches.items() if is_on]
    modes = pooling.pooling_mode or [_OLDER_MODES.get(key, key) for key in older] or "mean"
    return found._replace(
        modes=(modes,) if isinstance(modes, str) else tuple(modes),
        pools_prompts=pooling.include_prompt,
    )


def _read(schema: type[Schema], folder: Path, name: str, *, optional: bool = False) -> Schema:
    given = read_json(folder / name, optional=optional)
    return validated(schema, {k: v for k, v in given.items() if v is not None}, name)
