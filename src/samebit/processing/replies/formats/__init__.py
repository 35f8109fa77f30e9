"""Each model family's format of reasoning and of tool calls, under vLLM's parser names.

To add a format, give it a file here and a row below. `selection.py` finds it by its `syntax`.
"""

from samebit.processing.replies.formats import (
    deepseek,
    gemma4,
    granite,
    harmony,
    hermes,
    llama3,
    mistral,
    phi,
    qwen_xml,
)
from samebit.processing.replies.reasoning import THINK_TAGS, ReasoningFormat
from samebit.processing.replies.tool_format import ToolFormat

TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": hermes.CALLS,
    "mistral": mistral.CALLS,
    "llama3_json": llama3.CALLS,
    "qwen3_coder": qwen_xml.CALLS,
    "qwen3_xml": qwen_xml.CALLS,
    "gemma4": gemma4.CALLS,
    "phi4_mini_json": phi.CALLS,
    "granite": granite.CALLS,
    "granite4": hermes.CALLS,
    "openai": harmony.CALLS,
}
REASONING_FORMATS: dict[str, ReasoningFormat] = {
    "qwen3": THINK_TAGS,
    "deepseek_r1": deepseek.REASONING,
    "gemma4": gemma4.REASONING,
    "granite": granite.REASONING,
    "openai_gptoss": harmony.REASONING,
}
