"""The flags that decide how `serve`, `run-batch` and `verify` interpret a request's body."""

from argparse import ArgumentParser, Namespace

from samebit.engine.flags import add_decided_flags
from samebit.entrypoints.server.options import ApiOptions
from samebit.policy.flags import API
from samebit.processing.replies.formats import TOOL_FORMATS


def add_api_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("request flags").add_argument
    add(
        "--served-model-name",
        nargs="+",
        action="extend",
        metavar="NAME",
        help="One or more names for the model. Default: MODEL.",
    )
    add(
        "--extra-model",
        nargs="+",
        action="extend",
        metavar="MODEL",
        help="More models to serve, each a MODEL or a JSON object of its own settings.",
    )
    add(
        "--lora-modules",
        nargs="+",
        action="extend",
        metavar="NAME=PATH",
        help="One or more LoRA adapters to serve.",
    )
    add(
        "--enable-auto-tool-choice",
        action="store_true",
        help="Not needed. With it, start-up fails unless there is a tool-call parser.",
    )
    add(
        "--tool-call-parser",
        metavar="NAME",
        help=f"{', '.join(TOOL_FORMATS)} or none. Default: auto, which follows the template.",
    )
    add(
        "--return-tokens-as-token-ids",
        action="store_true",
        help="Write tokens in logprobs as token_id:123, unless a request says otherwise.",
    )
    add(
        "--enable-force-include-usage",
        action="store_true",
        help="End every stream with its usage.",
    )
    add_decided_flags(parser, API)


def api_options(flags: Namespace) -> ApiOptions:
    return ApiOptions(
        model_names=flags.served_model_name or (),
        lora_modules=flags.lora_modules or (),
        extra_models=flags.extra_model or (),
        enable_auto_tool_choice=flags.enable_auto_tool_choice,
        tool_call_parser=flags.tool_call_parser,
        return_tokens_as_token_ids=flags.return_tokens_as_token_ids,
        force_include_usage=flags.enable_force_include_usage,
    )
