"""samebit: LLM inference whose output for a request is bit-identical under any batching or load.

The names exported here, the command line and the HTTP routes are the public interface.
"""

import importlib
import typing

from samebit import import_paths
from samebit.policy import absent
from samebit.version import __version__

if typing.TYPE_CHECKING:
    from samebit.engine.args import AsyncEngineArgs, EngineArgs
    from samebit.engine.inputs.adapters import LoRARequest
    from samebit.engine.inputs.prompts import EmbedsPrompt, TextPrompt, TokensPrompt
    from samebit.engine.outputs.pooling import (
        EmbeddingOutput,
        EmbeddingRequestOutput,
        PoolingRequestOutput,
        ScoringOutput,
        ScoringRequestOutput,
    )
    from samebit.engine.outputs.request_output import CompletionOutput, Logprob, RequestOutput
    from samebit.entrypoints.async_llm import AsyncLLM
    from samebit.entrypoints.llm import LLM
    from samebit.errors import (
        ConfigError,
        EngineDeadError,
        GenerationError,
        InvalidRequestError,
        ModelError,
        SamebitError,
    )
    from samebit.pooling_params import PoolingParams
    from samebit.processing.prompt_embeddings import InputEmbeddings
    from samebit.sampling_params import RequestOutputKind, SamplingParams
    from samebit.structured_outputs import GuidedDecodingParams, StructuredOutputsParams

    AsyncLLMEngine = AsyncLLM

import_paths.install()

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConfigError",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "EmbedsPrompt",
    "EngineArgs",
    "EngineDeadError",
    "GenerationError",
    "GuidedDecodingParams",
    "InputEmbeddings",
    "InvalidRequestError",
    "LoRARequest",
    "Logprob",
    "ModelError",
    "PoolingParams",
    "PoolingRequestOutput",
    "RequestOutput",
    "RequestOutputKind",
    "SamebitError",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
# The modules that define them. They are imported on first use, so that a command starts sooner.
_MODULES = (
    "errors",
    "pooling_params",
    "processing.prompt_embeddings",
    "sampling_params",
    "structured_outputs",
    "engine.args",
    "engine.inputs.adapters",
    "engine.inputs.prompts",
    "engine.outputs.pooling",
    "engine.outputs.request_output",
    "entrypoints.async_llm",
    "entrypoints.llm",
)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not typing.TYPE_CHECKING:  # or a type checker would accept every name

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise absent.no_attribute(__name__, name)
        own = "AsyncLLM" if name == "AsyncLLMEngine" else name  # its older name in vLLM
        modules = (vars(importlib.import_module(f"samebit.{path}")) for path in _MODULES)
        return globals().setdefault(name, next(names[own] for names in modules if own in names))
