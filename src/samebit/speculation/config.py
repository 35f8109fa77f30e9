"""The schema of `--speculative-config`."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

Method = Literal["suffix", "mtp", "ngram", "draft_model", "mlp_speculator"]


class SpeculativeConfig(BaseModel):
    """The settings of speculative decoding, under vLLM's names."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    method: Method | None = None  # inferred from `model`; with neither, samebit chooses
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = Field(None, ge=1, le=64)
    prompt_lookup_min: int | None = Field(None, ge=1, le=64)
    prompt_lookup_max: int | None = Field(None, ge=1, le=64)

    @property
    def is_built_in(self) -> bool:
        """Whether it asks for suffix lookup, alone or with what the checkpoint offers."""
        return self.model is None and self.method in (None, "suffix", "mtp")
