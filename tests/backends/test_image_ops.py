"""Every kernel set gives the specification's bits in the ops that images need."""

from itertools import pairwise

import numpy as np
import pytest

from samebit import arithmetic
from samebit.backends.base import AttentionSpec, Rotary
from samebit.backends.cpu.stages import StagedForward
from samebit.processing.images.processor import resize
from samebit.step import Chunk, EmbeddingSpan, ImageSpan, ModelInput, Tile
from tests.support.answers import same_bits
from tests.support.arrays import normal
from tests.support.vision import picture, resized_across_first

TILE = Tile.of(b"", np.zeros((1, 1, 3), np.uint8))
FILTERS = {"lanczos": 1, "bilinear": 2, "bicubic": 3}


@pytest.mark.parametrize("kind", FILTERS)
@pytest.mark.parametrize("size", [(43, 61), (1, 1), (7, 200), (43, 9), (130, 61), (21, 30)])
def test_resizing_is_the_specifications_and_pillows(kind, size):
    image = picture("a")
    resized = resize(np.array(image), size, FILTERS[kind])
    assert np.array_equal(resized, arithmetic.resize(np.array(image), *size, kind))
    assert np.array_equal(resized, resized_across_first(image, size[::-1], FILTERS[kind]))


@pytest.mark.parametrize("first", [0, 6])
def test_rope_on_a_grid(backend, first):
    x, turns, axes = normal(0, 9, 2, 26), [1 / (6 + 7**i) for i in range(7)], (1, 2, 0, 1, 2, 0, 0)
    places = np.random.default_rng(0).integers(0, 5000, (9, 3))
    rotary = Rotary((*turns,), axes=axes, first=first)
    forward = StagedForward(backend, lambda ops, x: ops.rope(x, rotary, 26), 52, 9)
    forward.begin(x.reshape(9, -1), places.reshape(-1).tolist())
    expected = arithmetic.grid_rope(x, places, turns, axes, first)
    assert same_bits(forward.output(0).reshape(x.shape), expected)


@pytest.mark.parametrize("parts", [1, 2, 50])
def test_attention_in_parts_and_clamping(backend, parts):
    def layer(ops, x):
        x = ops.clamp(x, -1.5, 1.0)
        ops.pause(x)
        ops.pause(attended := ops.encoder_attention(x, x, x, 10))
        return ops.scale(attended, 2)

    x = normal(0, 300, 3, 10)
    (forward := StagedForward(backend, layer, 30, 300)).begin(x.reshape(300, -1))
    for part in range(parts):
        forward.resume(1, part, parts)
    forward.resume(2)
    expected = 2 * arithmetic.encoder_attention(*[x.clip(-1.5, 1.0)] * 3)
    assert same_bits(forward.output(2).reshape(x.shape), expected)


@pytest.mark.parametrize("window", [None, 23])
@pytest.mark.parametrize("cuts", [[0, 400], [0, 3, 40, 41, 390, 400]])
def test_an_images_positions_see_each_other(backend, ops, window, cuts):
    spans = [range(3, 40), range(50, 51), range(100, 390)]
    queries, (keys, values) = normal(0, 400, 4, 18), normal(1, 2, 400, 2, 18)
    spec = AttentionSpec(4, 2, 18, window, is_two_way=True)
    cache = backend.kv_layer(spec.kv_shape, "float16", 416)
    tables = [ops.matrix(own) for own in (queries, keys, values)]
    forward = backend.compile(lambda ops: ops.attention(*map(ops.embed, tables), cache, spec), 400)
    images = tuple(ImageSpan(own.start, own.stop, TILE, is_two_way=True) for own in spans)
    whole, rows = ModelInput(0, tuple(range(400)), images=images), []
    for start, end in pairwise(cuts):
        forward.run([Chunk(0, whole.slice(start, end), tuple(range(26)), ())], 16, {})
        rows.append(forward.output(range(end - start)))
    expected = arithmetic.attention(queries, keys, values, window, two_way=spans)
    assert same_bits(np.vstack(rows).reshape(queries.shape), expected)


def test_features_replace_rows_and_then_add_to_them(backend, ops):
    table, features = normal(0, 5, 7), normal(1, 2, 2, 7)

    def both(own):
        return own.image_features(own.image_features(own.embed(ops.matrix(table)), 0, 2), 1, 2)

    given = (EmbeddingSpan(2, 4, features.tobytes()),)
    model_input = ModelInput(0, tuple(range(5)), images=(ImageSpan(2, 4, TILE),))
    (forward := backend.compile(both, 5)).run(
        [Chunk(0, model_input, (0,), (), features=given)], 16, {}
    )
    table[2:4] = features[:, 0] + features[:, 1]
    assert same_bits(forward.output(range(5)), table)
