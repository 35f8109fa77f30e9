"""samebit: LLM inference that gives a request the same bits whatever else is going on.

The names exported here, the command line and the HTTP routes are the public interface.
"""

from samebit.engine.adapters import LoRARequest
from samebit.engine.args import AsyncEngineArgs, EngineArgs
from samebit.engine.outputs import CompletionOutput, Logprob, RequestOutput
from samebit.engine.prompts import EmbedsPrompt, TextPrompt, TokensPrompt
from samebit.errors import (
    ConfigError,
    EngineDeadError,
    GenerationError,
    InvalidRequestError,
    ModelError,
    SamebitError,
)
from samebit.inputs.embeddings import InputEmbeddings
from samebit.library.async_llm import AsyncLLM
from samebit.library.llm import LLM
from samebit.sampling.params import RequestOutputKind, SamplingParams
from samebit.sampling.structured import GuidedDecodingParams, StructuredOutputsParams
from samebit.version import __version__

AsyncLLMEngine = AsyncLLM  # its older name in vLLM

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "ConfigError",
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
    "RequestOutput",
    "RequestOutputKind",
    "SamebitError",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
]
