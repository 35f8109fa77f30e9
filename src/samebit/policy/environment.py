"""Decisions for vLLM's environment variables. Any that has none tunes vLLM's own machinery."""

import os

from samebit.errors import brief
from samebit.policy.decisions import Decisions, refused
from samebit.policy.screening import Screen, config_error, log_once

HONOURED = (
    "VLLM_ALLOW_RUNTIME_LORA_UPDATING",
    "VLLM_API_KEY",
    "VLLM_CPU_KVCACHE_SPACE",
    "VLLM_CPU_OMP_THREADS_BIND",
    "VLLM_LOGGING_LEVEL",
    "VLLM_SERVER_DEV_MODE",
)
ENVIRONMENT: Decisions = refused(
    "Models come from Hugging Face or a folder. Unset it, or give the model's folder.",
    "VLLM_MODEL_REDIRECT_PATH",
    VLLM_USE_MODELSCOPE=("0", "false"),
)


def screen_environment() -> None:
    given = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("VLLM_") and value and name not in HONOURED
    }
    Screen("variable", ENVIRONMENT, config_error).check(given, given.keys() - ENVIRONMENT.keys())
    if others := sorted(given.keys() - ENVIRONMENT.keys()):
        log_once(f"These variables of vLLM's change nothing: {', '.join(map(brief, others))}.")
