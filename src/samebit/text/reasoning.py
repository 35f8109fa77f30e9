"""Where a reasoning model stands when its reply begins."""

import enum

THINK, THINK_END = "<think>", "</think>"
REASONING_PARSERS = ("qwen3", "deepseek_r1")


class Thinking(enum.Enum):
    MAY_BEGIN = enum.auto()
    UNDER_WAY = enum.auto()
    OVER = enum.auto()


def thinking_after(parser: str | None, prompt_tail: str, continued: str = "") -> Thinking:
    """A template may open or close the reasoning itself. `continued` is a reply's given start."""
    if parser is None or prompt_tail.rstrip().endswith(THINK_END):
        return Thinking.OVER
    if prompt_tail.rstrip().endswith(THINK) or continued.rfind(THINK) > continued.rfind(THINK_END):
        return Thinking.UNDER_WAY
    if continued:
        return Thinking.OVER
    # DeepSeek-R1 always reasons, and often leaves out the opening marker.
    return Thinking.UNDER_WAY if parser == "deepseek_r1" else Thinking.MAY_BEGIN
