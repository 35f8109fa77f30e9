"""Reads everything of a model except its weights, and computes its fingerprint."""

import hashlib
import json
import os
import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from samebit.backends.base import Adapter
from samebit.engine.args import EngineArgs
from samebit.engine.inputs.adapters import AdapterStore
from samebit.engine.inputs.processor import InputProcessor
from samebit.engine.manifest import ModelManifest, Origin, changed_settings
from samebit.engine.model_info import ModelInfo
from samebit.engine.startup.revisions import FIRST_DEFAULT_DATE
from samebit.engine.startup.tasks import fitted_pooling, pair_template, pooling_options
from samebit.engine.startup.vision import find_vision, image_processor, vision_identity
from samebit.engine.startup.worker import LoadResult, kv_format_of
from samebit.errors import ConfigError, InvalidRequestError, brief
from samebit.loading.adapter_data import AdapterData
from samebit.loading.digests import whole_digest
from samebit.loading.files import read_json
from samebit.loading.generation_config import GenerationOptions
from samebit.loading.gguf.source import GgufSource
from samebit.loading.lora import read_adapter
from samebit.loading.model_config import in_vocabulary
from samebit.loading.sources import Source, find_model, find_tokenizer, settings_of
from samebit.models.config import DecoderConfig
from samebit.processing.chat.special_tokens import Markers
from samebit.processing.chat.template import CLOCK, NO_DATE, ChatTemplate
from samebit.processing.chat.template_files import find_template, find_tool_template, is_path
from samebit.processing.grammars.compiler import GrammarCompiler
from samebit.processing.replies.selection import choose_parser
from samebit.processing.tokenization.tokenizer import (
    Tokenizer,
    read_tokenizer_settings,
    special_tokens_in,
)


def tokenizer_source(args: EngineArgs, model: Source) -> Source:
    if not (args.tokenizer or args.tokenizer_revision):
        return model
    return find_tokenizer(args.tokenizer or args.model, args.tokenizer_revision, args.hub)


def _generation_options(args: EngineArgs) -> GenerationOptions:
    overrides, choice = args.override_generation_config or {}, args.generation_config
    if choice in ("auto", "vllm"):
        return GenerationOptions(choice == "auto", overrides)
    if not os.path.isfile(path := Path(choice, "generation_config.json")):  # noqa: PTH113
        raise ConfigError(
            "--generation-config must be auto, vllm or a folder with a generation_config.json, "
            f"not {brief(choice)}."
        )
    return GenerationOptions(False, read_json(path) | overrides)


def _spellings(template: ChatTemplate | None) -> list[str | None]:
    """Returns a template's source, and then its other line ends, which Jinja reads alike."""
    if template is None:
        return [None]
    text = re.sub(r"\r\n?", "\n", template.source)
    bare = text.removesuffix("\n")  # Jinja drops one
    endings = [text] if bare.endswith("\n") else [bare, f"{bare}\n"]
    return [template.source, *(one.replace("\n", end) for one in endings for end in ("\n", "\r\n"))]


class ModelMetadata:
    """Reads a model's config, tokenizer and chat templates at start-up, without its weights."""

    def __init__(self, args: EngineArgs) -> None:
        source, self._args = find_model(args.model, args.revision, args.hub), args
        self._generation, self._origin = (
            _generation_options(args),
            Origin.of(args.model, source.commit),
        )
        settings = settings_of(
            source, args.config_overrides, self._generation, pooling_options(args)
        )
        self.settings = settings._replace(config=settings.config.within(args.max_model_len))
        model_source = source
        self.tokenizer_source = source = tokenizer_source(args, source)
        self._tokenizer_origin = Origin.of(args.tokenizer or args.model, source.commit)
        origin = source.description.metadata if isinstance(source, GgufSource) else source.folder
        self._tokenizer = Tokenizer(origin)
        template = find_template(origin, args.chat_template)
        tool_template = find_tool_template(origin) if args.chat_template is None else None
        self.context_limit = settings.config.context_limit  # the default of --max-model-len
        if settings.pooling:
            pooling = fitted_pooling(settings, args, self._tokenizer)
            self.settings = self.settings._replace(pooling=pooling)
            if pooling.lowercases:
                self._tokenizer.lowercase()
            template, tool_template = pair_template(settings, args, template), None
            declared = settings.default_length or self._tokenizer.max_length
            self.context_limit = min(self.context_limit, declared or self.context_limit)
        self._template, self._tool_template = map(self._compiled, (template, tool_template))
        self._templates = [t for t in (self._template, self._tool_template) if t]
        eos = self.settings.eos_token_ids | {self._tokenizer.eos_token_id}
        eos |= {self._tokenizer.token_id(x) for t in self._templates for x in t.stop_tokens}
        self._eos_token_ids = in_vocabulary(eos, self.settings.config)
        self.vision = find_vision(args, model_source, self.settings, self._tokenizer)

    def input_processor(
        self, loaded: LoadResult, max_model_len: int, prepare: Callable[[AdapterData], Adapter]
    ) -> InputProcessor:
        """Builds the input processor and its `ModelInfo`, after the weights have been loaded."""
        args, config = self._args, self.settings.config
        sources = [template.source for template in self._templates]
        if not (loaded.vision_digest or isinstance(self.vision, str)):
            self.vision = "This model's vision encoder is not used. The log says why."
        vision, identity = self.vision, self._identity(loaded)
        fingerprints = [
            _fingerprint(loaded.arithmetic, identity, *pair)
            for pair in product(_spellings(self._template), _spellings(self._tool_template))
        ]
        implied = self._template.reasoning_parser if self._template else None
        parser = None if self.settings.pooling else choose_parser(args.reasoning_parser, implied)
        model = ModelInfo(
            name=args.model,
            fingerprint=fingerprints[0],
            equivalent_fingerprints=frozenset(fingerprints),
            tokenizer=self._tokenizer,
            template=self._template,
            tool_template=self._tool_template,
            markers=None if args.trust_special_tokens else Markers(self._tokenizer, sources),
            grammars=GrammarCompiler(self._tokenizer, config.vocab_size, self._eos_token_ids),
            reasoning_parser=parser,
            processed_logprobs=args.logprobs_mode == "processed_logprobs",
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            takes_embeddings=config.takes_embeddings,
            max_model_len=max_model_len,
            is_limited_by_pool=max_model_len < (args.max_model_len or self.context_limit),
            eos_token_ids=self._eos_token_ids,
            suppressed_ids=self.settings.suppressed_ids,
            sampling_defaults=self.settings.sampling_defaults,
            costs=loaded.costs,
            manifest=self._manifest(fingerprints[0], identity, max_model_len, parser),
            images=vision
            if isinstance(vision, str)
            else image_processor(args, vision, self._tokenizer, config.vocab_size),
            pooling=self.settings.pooling,
        )
        read = partial(read_adapter, shapes=loaded.linear_shapes, max_rank=args.max_lora_rank)
        adapters = AdapterStore(
            read if args.enable_lora else None,
            prepare,
            self._chat_conflict,
            args.max_cpu_loras,
            args.hub,
        )
        return InputProcessor(
            model, adapters, args.seed, args.max_logprobs, args.scheduling_policy == "priority"
        )

    def _manifest(
        self, fingerprint: str, identity: dict[str, object], limit: int, parser: str | None
    ) -> ModelManifest:
        args, templates = self._args, [_spellings(own)[1] for own in self._templates]
        if args.generation_config not in ("auto", "vllm"):  # a folder, whose file is taken in
            overrides = dict(self._generation.overrides)
            args = replace(args, generation_config="vllm", override_generation_config=overrides)
        given = args.chat_template
        own_template = self._template.source if given and self._template else None
        return ModelManifest(
            system_fingerprint=fingerprint,
            model=self._origin,
            tokenizer=self._tokenizer_origin if args.tokenizer or args.tokenizer_revision else None,
            digests={
                "config": _digest(identity["config"]),
                "weights": str(identity["weights"]),
                "tokenizer": self._tokenizer.digest,
                "chat_template": _digest(templates),
                **({"vision": _digest(identity["vision"])} if "vision" in identity else {}),
            },
            mmproj=Origin.of(args.mmproj, None) if args.mmproj else None,
            settings=dict(changed_settings(args)),
            has_own_template=own_template is not None,
            chat_template=own_template,
            chat_template_file=Origin.of(given, None) if given and is_path(given) else None,
            max_model_len=limit,
            reasoning_parser=parser,
        )

    def _chat_conflict(self, adapter: Path) -> str | None:
        """Returns an error message if the adapter's template or special tokens are not ours."""
        if self._args.tokenizer or self._args.chat_template:
            return None
        ours, theirs = (
            self._tokenizer.special_tokens,
            special_tokens_in(read_tokenizer_settings(adapter)),
        )
        pairs = [
            (find_template(adapter, None), self._template and self._template.source),
            (find_tool_template(adapter), self._tool_template and self._tool_template.source),
            *((theirs.get(name), ours.get(name)) for name in ("bos_token", "eos_token")),
        ]
        if all(
            own is None or own.strip().splitlines() == (served or "").strip().splitlines()
            for own, served in pairs
        ):
            return None
        return (
            "The adapter has a chat template or special tokens of its own, so chats with it need a "
            "choice: start with --tokenizer ADAPTER for its own, or --tokenizer MODEL for the "
            "model's."
        )

    def _compiled(self, source: str | None) -> ChatTemplate | None:
        if source is None:
            return None
        args = self._args
        template = ChatTemplate(source, self._tokenizer.special_tokens, args.chat_template_date)
        try:
            template = template.with_defaults(args.default_chat_template_kwargs or {})
            return template.with_content_format(args.chat_template_content_format)
        except InvalidRequestError as error:
            raise ConfigError(str(error)) from error

    def _identity(self, loaded: LoadResult) -> dict[str, object]:
        """Returns everything about the engine that can change an answer, but the templates' text.

        Users store fingerprints, so a new setting joins `identity` only when it is not at its
        default.
        """
        args, config = self._args, self.settings.config
        date = args.chat_template_date
        if date in (NO_DATE, CLOCK) and not any(t.reads_date for t in self._templates):
            date = FIRST_DEFAULT_DATE  # which released fingerprints hash
        identity: dict[str, object] = {
            "architecture": config.architecture,
            "config": config.model_dump(mode="json", exclude_defaults=True),
            "weights": whole_digest(*loaded.digests),  # which covers their quantization
            "tokenizer": self._tokenizer.digest,
            "template": date,
            "eos_token_ids": sorted(self._eos_token_ids),
            "sampling_defaults": self.settings.sampling_defaults,
        }
        if pooling := self.settings.pooling:
            identity["pooling"] = {
                name: value
                for name, value in pooling._asdict().items()
                if value != pooling._field_defaults.get(name)
            }
        if (kv_format := kv_format_of(args)) != "float16" and isinstance(config, DecoderConfig):
            identity["kv_cache"] = kv_format
        if any(options := [template.options for template in self._templates]):
            identity["template_options"] = options
        if args.logprobs_mode == "processed_logprobs" and not pooling:
            identity["logprobs_mode"] = args.logprobs_mode
        if loaded.vision_digest and not isinstance(self.vision, str):
            assert isinstance(config, DecoderConfig)
            identity["vision"] = vision_identity(self.vision, config, loaded.vision_digest)
        if args.trust_special_tokens:
            identity["trust_special_tokens"] = True
        if self.settings.suppressed_ids:
            identity["suppressed_ids"] = sorted(self.settings.suppressed_ids)
        return identity


def _fingerprint(
    arithmetic: str, identity: dict[str, object], template: str | None, tool_template: str | None
) -> str:
    identity = identity | {"template": [template, identity["template"]]}
    identity |= {"tool_template": tool_template} if tool_template else {}
    return f"samebit-{arithmetic}-{_digest(identity)[:16]}"


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
