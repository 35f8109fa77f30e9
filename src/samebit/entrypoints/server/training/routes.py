"""The routes with which trainers pause a server, give it new weights, and ask about it."""

import asyncio
import json
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, TypeVar

from fastapi import FastAPI, Request, Response

from samebit.entrypoints.server import openapi
from samebit.entrypoints.server.budgets import Capacity
from samebit.entrypoints.server.guards import cache_salt
from samebit.entrypoints.server.openai.api import Api
from samebit.entrypoints.server.openai.schemas import Body, CompletionBody
from samebit.entrypoints.server.request_context import Context
from samebit.entrypoints.server.streaming import json_response
from samebit.entrypoints.server.training.tokens import GenerateBody, TokensReply
from samebit.errors import ConfigError, InvalidRequestError, ModelError, brief
from samebit.policy import requests as policy
from samebit.policy.decisions import Decisions
from samebit.policy.screening import Screen

_Result = TypeVar("_Result")
_UNLIMITED = 2**16  # stands for a limit on adapters that is not set


class UpdateBody(Body):
    """The body of /update_weights, as prime-rl sends it."""

    decisions: ClassVar[Decisions] = policy.WEIGHT_UPDATE

    weight_dir: str
    abort_all_requests: bool = False


class UpdateFromDiskBody(Body):
    """The body of /update_weights_from_disk, as SGLang has it."""

    decisions: ClassVar[Decisions] = policy.WEIGHT_UPDATE

    model_path: str
    abort_all_requests: bool = False


class RpcBody(Body):
    """The body of /collective_rpc."""

    decisions: ClassVar[Decisions] = policy.COLLECTIVE_RPC

    method: str
    kwargs: dict[str, Any] | None = None


def add_training_routes(app: FastAPI, api: Api, capacity: Capacity) -> None:
    api.engine.repeats.are_varied = True
    _add_state_routes(app, api)
    _add_weight_routes(app, api)

    @app.post("/inference/v1/generate", openapi_extra=openapi.generation({"token_ids": [1, 2]}))
    async def generate(body: GenerateBody, context: Context) -> None:
        """Continues token ids, and returns token ids."""
        given = body.as_completion(api.find(body.model, "generate")[0].engine.model.max_model_len)
        completion = CompletionBody.model_validate(given)
        with capacity.take(completion.sequences()):
            completion.cache_salt = cache_salt(context.scope, completion.cache_salt)
            async with api.admitted(body.model) as own:
                reply = await own.reply_to(completion, size=context.size, form=TokensReply)
                context.lease.add(reply.size)
                data = json.dumps(given).encode() if context.recorder else b""
                keep = context._replace(data=data).begin_record(
                    own, reply.entry, url="/v1/completions"
                )
                await context.writer.send_reply(reply, keep)

    @app.get("/server_info")
    async def server_info() -> Response:
        """Describes the first model, in the shape of vLLM's config."""
        return json_response(_server_info(api))


def _add_state_routes(app: FastAPI, api: Api) -> None:
    live = api.live

    @app.post("/pause")
    async def pause(request: Request) -> Response:
        """Holds new requests back. `mode` is abort, wait or keep, for the running ones."""
        query = request.query_params
        waits = query.get("wait_for_inflight_requests", "").lower() in ("1", "true")
        await _run(partial(live.pause, "wait" if waits else query.get("mode", "abort")))
        return json_response({"status": "paused"})

    @app.post("/resume")
    async def resume() -> Response:
        """Lets the waiting requests start."""
        live.resume()
        return json_response({"status": "resumed"})

    @app.get("/is_paused")
    async def is_paused() -> Response:
        """Says whether /pause is in effect."""
        return json_response({"is_paused": live.is_paused})

    @app.post("/sleep")
    async def sleep(request: Request) -> Response:
        """Frees the weights and the KV cache, once the running requests have finished."""
        level = request.query_params.get("level", "1")
        await _run(partial(api.sleep, {"1": 1, "2": 2}.get(level, level)))
        return Response()

    @app.post("/wake_up")
    async def wake_up(request: Request) -> Response:
        """Loads the weights again."""
        await _run(partial(live.wake_up, request.query_params.getlist("tags")))
        return Response()

    @app.get("/is_sleeping")
    async def is_sleeping() -> Response:
        """Says whether /sleep is in effect."""
        return json_response({"is_sleeping": live.is_sleeping})


def _add_weight_routes(app: FastAPI, api: Api) -> None:
    async def load(folder: str, *, abort: bool = False) -> dict[str, Any]:
        fingerprint = await _run(partial(api.live.load_weights, folder, abort=abort))
        return {"status": "ok", "success": True, "system_fingerprint": fingerprint}

    @app.post("/update_weights")
    async def update_weights(body: UpdateBody, _: Context) -> Response:
        """Gives new requests the weights in a folder."""
        return json_response(await load(body.weight_dir, abort=body.abort_all_requests))

    @app.post("/update_weights_from_disk")
    async def update_weights_from_disk(body: UpdateFromDiskBody, _: Context) -> Response:
        """The same, as SGLang spells it."""
        loaded = await load(body.model_path, abort=body.abort_all_requests)
        return json_response(loaded | {"message": "The weights have been updated."})

    @app.post("/collective_rpc")
    async def collective_rpc(body: RpcBody, _: Context) -> Response:
        """The same, as the method `reload_weights`. By default it reads the last folder again."""
        if body.method != "reload_weights":
            message = f"The only method is reload_weights, and not {brief(body.method)}."
            raise InvalidRequestError(message, "method")
        given = Screen("key of kwargs", policy.RELOAD_WEIGHTS).check(
            body.kwargs or {}, ["weights_path"]
        )
        if not isinstance(folder := given.get("weights_path") or api.live.folder, str):
            raise InvalidRequestError("weights_path must be a string.", "kwargs")
        return json_response(await load(folder) | {"results": [None]})


async def _run(work: Callable[[], _Result]) -> _Result:
    try:
        return await asyncio.to_thread(work)
    except (ConfigError, ModelError) as error:
        raise InvalidRequestError(f"Nothing was changed. {error}") from error


def _server_info(api: Api) -> dict[str, Any]:
    args, model = api.engine.args, api.engine.model
    adapters = {"max_lora_rank": args.max_lora_rank or _UNLIMITED, "max_loras": _UNLIMITED}
    config = {
        "model_config": {
            "model": api.registry.default,
            "max_model_len": model.max_model_len,
            "dtype": args.dtype,
            "quantization": args.quantization,
            "logprobs_mode": args.logprobs_mode,
            "seed": args.seed,
        },
        "parallel_config": {
            "tensor_parallel_size": args.tensor_parallel_size,
            "data_parallel_size": args.data_parallel_size,
            "pipeline_parallel_size": 1,
        },
        "lora_config": adapters if args.enable_lora else None,
        "weight_transfer_config": None,
    }
    return {"vllm_config": config, "system_fingerprint": model.fingerprint}
