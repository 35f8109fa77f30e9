"""Real servers with the faults of four public reports put back into the engine."""

import dataclasses
from contextlib import contextmanager
from unittest import mock

import numpy as np

from samebit.cache.keys import block_key
from samebit.processing.images import processor
from samebit.sampling import SamplerOutput
from samebit.speculation.cost_model import MachineBalance
from tests.support.drafters import eager_drafting
from tests.support.servers import server_thread


@contextmanager
def _after_each_step(server, meddle):
    runner = server.background.engine.runner
    execute = runner.execute
    with mock.patch.object(runner, "execute", lambda plan: meddle(plan, execute(plan))):
        yield server


@contextmanager
def vllm_7845(model):
    """A chunk attends to its own keys and values as they are, and the cache keeps them as FP8."""
    with server_thread(model) as server:
        runner = server.background.engine.runner
        size = runner.memory_plan.block_size
        block = np.empty(size * server.background.model.costs.kv_bytes, np.uint8)

        def round_the_cache(plan, result):
            for chunk in plan.chunks:
                for number in chunk.blocks[chunk.input.start // size : -(-chunk.input.end // size)]:
                    for cache in runner.caches.layers:
                        cache.save(number * size, block)
                        halves = block.view(np.uint16)  # the scales, powers of two, stay whole
                        halves[:] = (halves + 0x40) & 0xFF80  # three bits of mantissa
                        cache.restore(number * size, block)
            return result

        with _after_each_step(server, round_the_cache):
            yield server


@contextmanager
def vllm_9441(model):
    """Beside a seeded request, an unseeded one whose draft is rejected recovers a wrong token."""
    with server_thread(model, speculative_model="[ngram]", num_speculative_tokens=4) as server:
        engine = server.background.engine

        def is_seeded(chunk):
            sequence = engine.scheduler.running[chunk.sequence_id]
            return engine._choices[sequence].request.params.seed is not None

        def recovered(chunk, result):
            drafts = chunk.input.token_ids[-chunk.drafts :] if chunk.drafts else ()
            for place, (draft, sample) in enumerate(zip(drafts, result.samples, strict=False)):
                if draft != sample.token_id and sample.top and not is_seeded(chunk):
                    wrong = SamplerOutput(*sample.top[-1], len(sample.top), sample.top)
                    return result._replace(samples=(*result.samples[:place], wrong))
            return result

        def spoil(plan, result):
            if not any(map(is_seeded, plan.chunks)):
                return result
            return result._replace(chunks=tuple(map(recovered, plan.chunks, result.chunks)))

        # That server drafted for every request in every step, to a fixed length.
        with (
            eager_drafting(),
            mock.patch.object(MachineBalance, "needs_plain_step", False),
            _after_each_step(server, spoil),
        ):
            yield server


@contextmanager
def vllm_13133(qwen2):
    """Keys are rounded to FP8 with their large bias still in them."""
    with (
        mock.patch("samebit.models.layers.attention.KeyBias", return_value=None),
        server_thread(qwen2, kv_cache_dtype="fp8") as server,
    ):
        yield server


@contextmanager
def lmdeploy_4933(model):
    """A block's key leaves out supplied embeddings."""

    def key(parent, block):
        return block_key(parent, dataclasses.replace(block, embeddings=()))

    with (
        mock.patch("samebit.scheduler.sequence.block_key", key),
        server_thread(model, enable_prompt_embeds=True) as server,
    ):
        yield server


@contextmanager
def blocks_without_images(model):
    """A block's key has the placeholders of a picture, and not the picture."""

    def key(parent, block):
        return block_key(parent, dataclasses.replace(block, images=()))

    with mock.patch("samebit.scheduler.sequence.block_key", key), server_thread(model) as server:
        yield server


@contextmanager
def images_known_by_their_bytes(model):
    """A cache of processed images hashes their pixels' bytes, and not their size or palette."""
    cached, real = {}, processor._processed

    def processed(config, given, image):
        return cached.setdefault(image.tobytes(), real(config, given, image))

    with mock.patch.object(processor, "_processed", processed), server_thread(model) as server:
        yield server
