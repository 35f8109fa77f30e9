"""Gathers a model's task from the flags that spell it, and fits a pooling model to the others."""

from samebit.engine.args import EngineArgs
from samebit.errors import ConfigError, ModelError, brief
from samebit.loading.model_config import ModelSettings, validated
from samebit.loading.pooling import PoolerConfig, PoolingOptions, Task
from samebit.models.pooling import Pooling
from samebit.processing.pooling_texts import QWEN3_PAIR_TEMPLATE, is_pair_template
from samebit.processing.tokenization.tokenizer import Tokenizer

_TASKS: dict[str | None, Task] = {
    "generate": "generate",
    "pooling": "pooling",
    **dict.fromkeys(("embed", "embedding"), "embed"),
    **dict.fromkeys(("score", "classify"), "score"),
}


def pooling_options(args: EngineArgs) -> PoolingOptions:
    """Merges --runner, --convert and --pooler-config with their older spellings."""
    if None not in (args.pooler_config, args.override_pooler_config):
        raise ConfigError("Give --pooler-config or --override-pooler-config, and not both.")
    given = args.pooler_config or args.override_pooler_config or {}
    try:
        kept = {key: value for key, value in given.items() if value is not None}
        pooler = validated(PoolerConfig, kept, "--pooler-config")
    except ModelError as error:
        raise ConfigError(str(error)) from error
    words = (args.runner, args.convert, args.task, pooler.task, "pooling" if kept else None)
    tasks = {_TASKS[word] for word in words if word in _TASKS}
    if tasks & {"embed", "score"}:
        tasks.discard("pooling")
    if len(tasks) > 1:
        raise ConfigError(
            "--runner, --convert, --task and --pooler-config ask for different tasks."
        )
    return PoolingOptions(tasks.pop() if tasks else "auto", pooler)


def fitted_pooling(settings: ModelSettings, args: EngineArgs, tokenizer: Tokenizer) -> Pooling:
    """Refuses the flags that a pooling model lacks, and looks up the ids of its label tokens."""
    assert settings.pooling
    if args.device == "cuda":
        raise ConfigError("--device cuda lacks embedding models and rerankers.")
    if args.enable_lora:
        raise ConfigError("--enable-lora needs a model that generates. Merge the adapter.")
    ids = []
    for token in settings.pooling.label_tokens:
        if (token_id := tokenizer.token_id(token) if isinstance(token, str) else token) is None:
            raise ModelError(
                f"A reranker scores by the token {brief(token)}, which this one lacks."
            )
        ids.append(token_id)
    return settings.pooling._replace(label_tokens=tuple(ids))


def pair_template(settings: ModelSettings, args: EngineArgs, source: str | None) -> str | None:
    """Returns the template that formats a reranker's pairs. Most have inherited one for chats."""
    assert settings.pooling
    if settings.pooling.task != "score":
        return None
    if args.chat_template or is_pair_template(source):
        return source
    if not settings.pooling.label_tokens:
        return None
    if settings.config.model_type == "qwen3":
        return QWEN3_PAIR_TEMPLATE
    raise ConfigError(
        "This reranker needs a --chat-template that shows the roles query and document."
    )
