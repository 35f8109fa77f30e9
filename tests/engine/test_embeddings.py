import asyncio
import dataclasses

import ml_dtypes
import numpy as np
import pytest

from samebit import AsyncEngineArgs, AsyncLLM, InputEmbeddings, InvalidRequestError, SamplingParams
from samebit.cache.keys import block_key, root_key
from samebit.step import EmbeddingSpan, ImageSpan, ModelInput, Tile
from tests.support.answers import alone, answer, internals, token_ids
from tests.support.checkpoints import numbers, tiny_config, tiny_tensors
from tests.support.stepping import Turnstile

pytestmark = pytest.mark.usefixtures("device")

IDS = [*token_ids(0, 99), 70]
TABLE = tiny_tensors(tiny_config())["model.embed_tokens.weight"]
E = numbers("E", 40, 72)
PARAMS = SamplingParams(seed=1, logprobs=2)


def spanned(*spans, ids=IDS):
    return {"prompt_token_ids": ids, "input_embeddings": [InputEmbeddings(*span) for span in spans]}


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32, np.float64])
def test_a_tokens_own_embedding_gives_that_tokens_bits(llm, dtype):
    rows, hidden = TABLE[IDS].astype(dtype), [1] * 20 + IDS[20:50] + [1] * 49 + IDS[99:]
    prompts = [IDS, {"prompt_embeds": rows}, {"prompt_embeds": rows[None]}]
    prompts.append(spanned((rows[:20], 0, 20), (rows[50:99], 50, 99), ids=hidden))
    first, *others = map(answer, llm.generate(prompts, PARAMS))
    assert others == [first] * 3


@pytest.mark.interpreted
def test_a_chat_may_hold_embeddings_between_its_text(llm, device):
    params = dataclasses.replace(PARAMS, max_tokens=device.sized(16, 2))
    ids = llm._model.tokenizer.encode("tide")
    parts = [{"type": "text", "text": "a"}, {"type": "prompt_embeds", "data": TABLE[ids]}, "b"]
    mixed, text = llm.chat(
        [[{"role": "user", "content": c}] for c in (parts, "a\ntide\nb")], params
    )
    assert answer(mixed) == answer(text)


def test_placeholders_are_no_tokens_to_the_repetition_penalty(llm):
    params = SamplingParams(
        temperature=0, max_tokens=1, logit_bias={0: 20}, repetition_penalty=1000
    )
    assert llm.generate({"prompt_embeds": E}, params)[0].outputs[0].token_ids == [0]


def test_the_cache_hits_up_to_the_first_element_that_differs(tiny, llm):
    nudged = E.copy()
    nudged[39, 71] = np.nextafter(nudged[39, 71], np.float32(2))
    prompts = [spanned((rows, 40, 80)) for rows in (E, -E, nudged, E, -E)]
    outputs = [llm.generate(prompt, PARAMS)[0] for prompt in prompts]
    assert [output.num_cached_tokens for output in outputs] == [0, 32, 64, 96, 96]
    assert list(map(answer, outputs)) == alone(tiny, [(prompt, PARAMS) for prompt in prompts])


def test_every_field_of_the_models_input_is_in_the_key():
    """A field that is added there fails here until it has a second value to be told apart by."""
    span = EmbeddingSpan(0, 1, b"1234")
    tiles = [Tile.of(b"", np.full((1, 1, 3), level, np.uint8)) for level in (0, 1)]
    image = ImageSpan(0, 1, tiles[0])
    given = ModelInput(0, (1, 2), (span,), "adapter", images=(image,))
    images = {"start": 1, "end": 2, "tile": tiles[1], "columns": 1, "is_two_way": True}
    spans = {"start": 1, "end": 2, "data": b"1235"}
    others = {"start": 16, "token_ids": (1, 3), "embeddings": (), "adapter": None, "second_text": 1}
    others |= {"images": (), "rope_shift": -1}
    assert list(images) == [field.name for field in dataclasses.fields(ImageSpan)]
    assert list(others) == [field.name for field in dataclasses.fields(ModelInput)]
    assert list(spans) == [field.name for field in dataclasses.fields(EmbeddingSpan)]
    changes = [
        *others.items(),
        *(("embeddings", (dataclasses.replace(span, **{k: v}),)) for k, v in spans.items()),
        *(("images", (dataclasses.replace(image, **{k: v}),)) for k, v in images.items()),
    ]
    inputs = [given, *(dataclasses.replace(given, **{name: value}) for name, value in changes)]
    assert len({block_key(root_key("model", None), x) for x in inputs}) == len(inputs)


def test_changing_the_array_after_input_processing_changes_nothing(tiny):
    async def scenario(engine, rows):
        async def last():
            return [output async for output in engine.generate(spanned((rows, 40, 80)), PARAMS, 0)][
                -1
            ]

        with Turnstile(internals(engine)) as turnstile:
            task = asyncio.create_task(last())
            await asyncio.to_thread(turnstile.hold_at, 1)
            rows *= -1
        return await task

    with AsyncLLM(AsyncEngineArgs(tiny, max_num_batched_tokens=9)) as engine:
        assert [answer(asyncio.run(scenario(engine, E.copy())))] == alone(
            tiny, [(spanned((E, 40, 80)), PARAMS)]
        )


def test_truncation_moves_the_spans_with_their_tokens(llm):
    (cut,) = llm.generate(
        spanned((E, 40, 80)), dataclasses.replace(PARAMS, truncate_prompt_tokens=50)
    )
    assert answer(cut) == answer(llm.generate(spanned((E[10:], 0, 30), ids=IDS[50:]), PARAMS)[0])


def poisoned(value, dtype=np.float32):
    rows = E.astype(dtype)
    rows[3, 5] = value
    return rows


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt_embeds": E[:, :70]}, r"shape \[40, 70\], and this model needs \[tokens, 72\]"),
        ({"prompt_embeds": E[0]}, "shape"),
        ({"prompt_embeds": E[:0]}, "shape"),
        ({"prompt_embeds": E.astype(np.int32)}, "must hold floats"),
        ({"prompt_embeds": [[1.0], [1.0, 2.0]]}, "not an array"),
        ({"prompt_embeds": poisoned(np.nan)}, r"not finite.* at \[3, 5\]"),
        ({"prompt_embeds": poisoned(1e20)}, "beyond 1e"),
        ({"prompt_embeds": poisoned(1e300, np.float64)}, "not finite"),
        ({"prompt_embeds": np.zeros((600, 72))}, "600 tokens"),
        ({"prompt_embeds": E, "prompt_token_ids": IDS}, "use input_embeddings"),
        (spanned((poisoned(np.inf), 0, 40)), r"input_embeddings\[0\] is not finite"),
        (spanned((E, 0, 40), (E, 39, 79)), "must not overlap"),
        (spanned((E, 50, 90), (E, 0, 40)), "must be sorted"),
        (spanned((E, 61, 101)), "no span of 100 tokens"),
        (spanned((E, -1, 39)), "no span"),
        (spanned((E, 0, 41)), "has 40 rows"),
        ({"prompt_token_ids": IDS, "input_embeddings": E}, "a list of InputEmbeddings"),
        (
            {"prompt": "a", "input_embeddings": [InputEmbeddings(E[:1], 0, 1)]},
            "needs a prompt of token ids",
        ),
    ],
)
def test_bad_embeddings_are_refused_by_name(llm, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        llm.generate(prompt)
