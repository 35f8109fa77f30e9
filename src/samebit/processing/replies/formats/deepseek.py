"""DeepSeek-R1 always reasons, and often leaves out the opening `<think>`."""

from dataclasses import replace

from samebit.processing.replies.reasoning import THINK_TAGS

REASONING = replace(THINK_TAGS, syntax=None, always=True)
