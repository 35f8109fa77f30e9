"""Every family that samebit implements."""

from samebit.models.config import DecoderConfig
from samebit.models.llama import LlamaConfig
from samebit.models.mistral import MistralConfig
from samebit.models.qwen2 import Qwen2Config
from samebit.models.qwen3 import Qwen3Config

FAMILIES: tuple[type[DecoderConfig], ...] = (LlamaConfig, MistralConfig, Qwen2Config, Qwen3Config)
