"""Lets a script import from vLLM's module paths, with `samebit` in place of `vllm`.

These modules only repeat public names, so they are generated and do not shape the package.
"""

import sys
from collections.abc import Sequence
from importlib.abc import InspectLoader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from types import ModuleType

from samebit.policy import absent


def _command(name: str) -> str:
    return (
        "if __name__ == '__main__':\n"
        f"    import sys, samebit.cli.main; sys.argv.insert(1, {name!r}); samebit.cli.main.main()"
    )


_PROMPTS = (
    "from samebit import EmbedsPrompt, TextPrompt, TokensPrompt\n"
    "from samebit.engine.inputs.prompts import Prompt as PromptType"
)
_ASYNC = "from samebit import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine"
_PARSER = "from samebit.cli.parser import FlexibleArgumentParser"
# Scripts call these after `del llm`. An engine is closed when it is collected.
_CLEAN_UP = (
    "import gc\n"
    "def cleanup_dist_env_and_memory(shutdown_ray=False): gc.collect()\n"
    "destroy_model_parallel = destroy_distributed_environment = cleanup_dist_env_and_memory"
)

# Each module's source, by its path below `samebit`.
SOURCES = {
    "engine.arg_utils": "from samebit import AsyncEngineArgs, EngineArgs",
    "engine.async_llm_engine": _ASYNC,
    "v1.engine.async_llm": _ASYNC,
    "lora.request": "from samebit import LoRARequest",
    "inputs": _PROMPTS,
    "inputs.data": _PROMPTS,
    "distributed": _CLEAN_UP,
    "distributed.parallel_state": _CLEAN_UP,
    "outputs": (
        "from samebit import CompletionOutput, EmbeddingOutput, EmbeddingRequestOutput, "
        "PoolingRequestOutput, RequestOutput, ScoringOutput, ScoringRequestOutput"
    ),
    "logprobs": "from samebit import Logprob",
    "sequence": "from samebit import Logprob",
    "utils": f"{_PARSER}\nimport uuid\ndef random_uuid(): return uuid.uuid4().hex",
    "utils.argparse_utils": _PARSER,
    "entrypoints.openai.api_server": _command("serve"),
    "entrypoints.openai.run_batch": _command("run-batch"),
}
# Importing one of vLLM's inner packages says what to use instead.
_ABSENT = {
    name: f"raise ImportError({f'samebit has no module {name}. {remedy}'!r})"
    for name, remedy in absent.MODULES.items()
}
_PACKAGES = {
    path[:end] for path in SOURCES for end, character in enumerate(path) if character == "."
}


class _Finder(MetaPathFinder, InspectLoader):
    """It comes last in `sys.meta_path`, so real packages such as `samebit.engine` win."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package, _, below = fullname.partition(".")
        if package == "samebit" and any(below in paths for paths in (SOURCES, _PACKAGES, _ABSENT)):
            return spec_from_loader(fullname, self, is_package=below in _PACKAGES)
        return None

    def get_source(self, fullname: str) -> str:
        return (SOURCES | _ABSENT).get(fullname.partition(".")[2], "")


def install() -> None:
    sys.meta_path.append(_Finder())
