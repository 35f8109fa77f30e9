"""Finds, loads and fingerprints a model's vision encoder. Without one, a model reads only text."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from samebit.backends.cpu.backend import CpuBackend
from samebit.engine.args import EngineArgs
from samebit.engine.images import ImageFeatures
from samebit.engine.startup.worker import use_weight_cache
from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.digests import whole_digest
from samebit.loading.formats.base import WEIGHT_TYPES
from samebit.loading.formats.online_quantization import OnlineQuantization
from samebit.loading.gguf.mmproj import choose_mmproj, read_mmproj
from samebit.loading.gguf.source import GgufSource
from samebit.loading.model_config import ModelSettings
from samebit.loading.sources import Source
from samebit.loading.vision import VisionSource, has_vision, read_vision
from samebit.loading.weights import WeightLoader
from samebit.models.config import DecoderConfig
from samebit.models.costs import ModelCosts
from samebit.policy.screening import log_once
from samebit.processing.images.processor import ImageProcessor, with_options
from samebit.processing.images.sources import MediaAccess
from samebit.processing.tokenization.tokenizer import Tokenizer
from samebit.runner.encoder import ImageEncoder

DEFAULT_MAX_IMAGES = 100
_ROUNDED: dict[str | None, OnlineQuantization] = {"int16": "int16", "int8": "int8"}


def max_images(args: EngineArgs) -> int:
    """vLLM also takes an object with a `count`, whose other keys only guide its memory."""
    given = (args.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
    count = given.get("count", DEFAULT_MAX_IMAGES) if isinstance(given, Mapping) else given
    if type(count) is not int or count < 0:
        raise ConfigError(f"--limit-mm-per-prompt needs a count of images, not {brief(given)}.")
    return 0 if args.language_model_only else count


def find_vision(
    args: EngineArgs, source: Source, settings: ModelSettings, tokenizer: Tokenizer
) -> VisionSource | str:
    """Returns the encoder, or else the sentence that a request with an image will get."""
    if args.mmproj and not isinstance(source, GgufSource):
        raise ConfigError("--mmproj is for a GGUF model. Others have their own vision encoder.")
    if not max_images(args):
        return "Images are turned off by --language-model-only or --limit-mm-per-prompt."
    if settings.pooling or not isinstance(text := settings.config, DecoderConfig):
        return "Only text is embedded or scored."
    if args.device != "cpu":
        return f"--device {args.device} lacks vision encoders."
    try:
        if isinstance(source, GgufSource):
            if (path := _mmproj_path(args, source)) is None:
                return "This model reads only text, unless --mmproj gives it a vision encoder."
            found = read_mmproj(path, text)
        elif has_vision(source):
            found = read_vision(source)
        else:
            return "This model reads only text."
        if tokenizer.token_id(found.config.placeholder) is None:
            raise ModelError(f"The tokenizer lacks {found.config.placeholder}.")
    except ModelError as error:
        return unusable(args, error)
    try:
        return found._replace(config=with_options(found.config, args.mm_processor_kwargs))
    except ModelError as error:
        raise ConfigError(str(error)) from error


def unusable(args: EngineArgs, error: ModelError) -> str:
    """A model whose own encoder cannot be used still serves text."""
    if args.mmproj:
        raise error
    log_once(reason := f"This model's vision encoder is not used. {error}")
    return reason


def _mmproj_path(args: EngineArgs, source: GgufSource) -> Path | None:
    if args.mmproj and ((path := Path(args.mmproj).expanduser()).exists() or not source.repository):
        return path
    if not (repository := source.repository):
        return None
    if name := args.mmproj or choose_mmproj(repository.known_files()[0]):
        repository.fetch([name])
    return repository.folder / name if name else None


def image_processor(
    args: EngineArgs, vision: VisionSource, tokenizer: Tokenizer, vocab_size: int
) -> ImageProcessor:
    """A GGUF of Gemma 3 has no token for an image's positions, which are then 0."""
    token_id = tokenizer.token_id(vision.config.image_token) or 0
    access = MediaAccess(args.allowed_media_domains or (), args.allowed_local_media_path or None)
    return ImageProcessor(
        vision.config, token_id if token_id < vocab_size else 0, access, max_images(args)
    )


def vision_identity(vision: VisionSource, text: DecoderConfig, digest: str) -> dict[str, Any]:
    return {
        "tower": vision.config.placeholder,
        "config": vision.config.model_dump(mode="json", exclude_defaults=True),
        "rope_axes": text.rotary.axes,
        "weights": digest,
    }


class PendingEncoder:
    """A vision encoder whose tensors' names and shapes have been checked."""

    def __init__(
        self, args: EngineArgs, vision: VisionSource, settings: ModelSettings, backend: CpuBackend
    ) -> None:
        self._args, self._backend, tensors = args, backend, vision.read_tensors()
        is_float = all(tensor.dtype in WEIGHT_TYPES for tensor in tensors.values())
        rounding = _ROUNDED.get(args.quantization) if is_float else None
        layout = None if is_float else settings.layout
        self.weights = WeightLoader(tensors, backend, layout, quantize=rounding)
        self._tower = vision.tower(vision.config, self.weights, settings.config.hidden_size)
        self.weights.refuse_unused_tensors()
        title = f"the vision encoder of {args.model}"
        use_weight_cache(args, backend, self.weights, title, [rounding, vision.config.patch_size])

    def read(self) -> str:
        """Reads the weights, and returns their digest."""
        return whole_digest(self.weights.read(self._backend.threads))

    def features(self, costs: ModelCosts) -> ImageFeatures:
        weights = sum(own.outputs * own.inputs for own, _ in self.weights.usage())
        return ImageFeatures(
            ImageEncoder(self._tower, self._backend, weights, self.weights.cached),
            costs.layer_weights,
            int(self._args.mm_processor_cache_gb * 2**30),
            is_shared=self._args.enable_prefix_caching,
        )
