"""The read-only description of a loaded model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samebit.engine.manifest import ModelManifest
from samebit.errors import ContextLengthError, InvalidRequestError, PoolTooSmallError, brief
from samebit.models.costs import ModelCosts
from samebit.models.pooling import Pooling
from samebit.processing.chat.special_tokens import Markers
from samebit.processing.chat.template import ChatTemplate
from samebit.processing.grammars.compiler import GrammarCompiler
from samebit.processing.images.processor import ImageProcessor
from samebit.processing.tokenization.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """What request handling needs of a loaded model: its tokenizer, templates and limits."""

    name: str
    fingerprint: str
    equivalent_fingerprints: frozenset[str]  # it, and those with other line ends in a template
    tokenizer: Tokenizer
    template: ChatTemplate | None
    tool_template: ChatTemplate | None  # set only if the model has a separate one
    markers: Markers | None  # None if callers' text may contain special tokens
    grammars: GrammarCompiler
    reasoning_parser: str | None
    processed_logprobs: bool
    vocab_size: int
    hidden_size: int
    takes_embeddings: bool
    max_model_len: int
    is_limited_by_pool: bool  # the KV pool set `max_model_len`, so it depends on the machine
    eos_token_ids: frozenset[int]
    suppressed_ids: frozenset[int]  # never sampled
    sampling_defaults: Mapping[str, Any]
    costs: ModelCosts
    manifest: ModelManifest
    images: ImageProcessor | str  # or else the sentence that says why the model takes none
    pooling: Pooling | None = None  # set if the model embeds or scores, and does not generate

    @property
    def task(self) -> Literal["generate", "embed", "score"]:
        return self.pooling.task if self.pooling else "generate"

    def require_generation(self) -> None:
        if self.pooling:
            does = "embeds texts" if self.pooling.task == "embed" else "is a reranker"
            raise InvalidRequestError(f"This model {does}, and cannot generate.", "model")

    def require_images(self, where: str) -> ImageProcessor:
        if isinstance(self.images, str):
            raise InvalidRequestError(f"{where} is an image. {self.images}", where)
        return self.images

    def require_pooling(self) -> Pooling:
        if not self.pooling:
            raise InvalidRequestError(
                "This model generates text. Serve an embedding model or a reranker, beside it with "
                "--extra-model. If this is one, give --convert embed or --convert classify.",
                "model",
            )
        return self.pooling

    def chat_template(self, *, with_tools: bool = False) -> ChatTemplate:
        self.require_generation()
        if with_tools and self.tool_template:
            return self.tool_template
        if self.template is None:
            raise InvalidRequestError(
                "This model has no chat template. Give one with --chat-template.", "messages"
            )
        return self.template

    def respelled(self, fingerprint: str) -> str:
        """Replaces an equivalent fingerprint by this model's, and keeps any adapter's suffix."""
        base, *adapter = fingerprint.partition("-lora-")
        return "".join(
            [self.fingerprint if base in self.equivalent_fingerprints else base, *adapter]
        )

    def context_length_error(self, message: str, param: str) -> InvalidRequestError:
        """Returns the error for a request that needs more than `max_model_len` tokens."""
        if not self.is_limited_by_pool:
            return ContextLengthError(message, param)
        remedy = (
            "The KV pool sets that limit. For a larger pool, raise --num-gpu-blocks-override, "
            "--kv-cache-memory-bytes or VLLM_CPU_KVCACHE_SPACE if one is set, and otherwise "
            "--gpu-memory-utilization."
        )
        return PoolTooSmallError(f"{message} {remedy}", param)

    def check_ids(self, name: str, ids: list[int]) -> None:
        if ids and not 0 <= min(ids) <= max(ids) < self.vocab_size:
            outside = brief(min(ids) if min(ids) < 0 else max(ids))
            message = (
                f"{name} holds the token id {outside}, outside the vocabulary of {self.vocab_size}."
            )
            raise InvalidRequestError(message, name)
