"""GPTQ, AWQ and packed compressed-tensors checkpoints."""

import tracemalloc

import numpy as np
import pytest

from samebit import LLM, ConfigError, LoRARequest, ModelError, SamplingParams
from samebit.backends.arrays import ArrayOps
from samebit.backends.base import Linear
from samebit.backends.cpu.selection import open_cpu_backend
from samebit.loading.checkpoint import read_checkpoint
from samebit.loading.digests import whole_digest
from samebit.loading.formats import packed
from samebit.loading.hub import ModelSource
from samebit.loading.model_config import read_settings
from samebit.loading.model_loader import open_model
from samebit.loading.sharding import ShardPlan
from samebit.loading.weights import WeightLoader
from tests.loading.test_fp8 import scores
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import alone, answer, internals, mixed_requests, run, same_bits
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.drafters import eager_drafting
from tests.support.packed import (
    AUTO_AWQ,
    AUTO_GPTQ,
    CONFIG,
    GPTQ_MODEL,
    KINDS,
    pack,
    w4a16,
    write_packed,
)

TENSORS = tiny_tensors(CONFIG)
ADAPTER = adapter_tensors("a", base={name: x for name, x in TENSORS.items() if x.ndim == 2})
DOWN = "model.layers.1.mlp.down_proj"
UP = "model.layers.0.mlp.up_proj"
REQUESTS = mixed_requests()[:3]
each_kind = pytest.mark.parametrize("kind", KINDS)


def opened(folder, *place):
    settings, backend = read_settings(folder, {}), open_cpu_backend()
    shard_plan = ShardPlan(settings.config, *place) if place else None
    decoder, weights, _ = open_model(
        ModelSource(str(folder)), settings, backend, shard_plan=shard_plan
    )
    matrices = {name: linear.weight for name, linear in weights.linears.items()}
    return weights, matrices | {"lm_head": decoder.lm_head}, ArrayOps(backend)


def digest_of(folder):
    return whole_digest(opened(folder)[0].read(1))


def assert_exact(folder, dequantized, *place):
    """Checks each weight's position by a product with the identity, and its bits by a lookup."""
    weights, matrices, ops = opened(folder, *place)
    digests = weights.read(1)
    for name, matrix in matrices.items():
        expected = dequantized[f"{name}.weight"].astype(np.float32) + np.float32(0)
        if place:
            matrix, expected = matrix.own, expected[matrix.split.own.start : matrix.split.own.stop]
        products = ops._product(np.eye(matrix.inputs, dtype=np.float32), Linear(matrix))
        assert np.allclose(products.T, expected, rtol=1e-5, atol=0)
        assert same_bits(np.sort(ops._rows_of(matrix) + np.float32(0)), np.sort(expected))
    return digests


def written(folder, kind, settings=None, changes=None):
    config, stored, _ = pack(CONFIG, TENSORS, KINDS[kind])
    config["quantization_config"] = KINDS[kind].settings | (settings or {})
    tensors = {name: x for name, x in (stored | (changes or {})).items() if x is not None}
    return write_checkpoint(folder, config, tensors)


@each_kind
def test_each_kind_unpacks_exactly_and_scores_like_its_dequantized_copy(tmp_path, kind):
    config, stored, dequantized = pack(CONFIG, TENSORS, KINDS[kind], skipped=[UP])
    folder = write_checkpoint(tmp_path / "packed", config, stored)
    assert_exact(folder, dequantized)
    exact = scores(write_checkpoint(tmp_path / "twin", CONFIG, dequantized))
    assert np.abs(scores(folder) - exact).mean() < 0.1


@pytest.mark.parametrize("kind", ["gptq, desc_act", "awq", "w8a16, channel"])
def test_a_batch_has_the_bits_of_each_request_alone(tmp_path, kind):
    expected = alone(write_packed(tmp_path, kind), REQUESTS)
    with LLM(tmp_path, max_num_batched_tokens=29) as llm:
        assert list(map(answer, run(llm, REQUESTS))) == expected


def test_the_same_weights_have_one_fingerprint_and_one_answer_in_every_format(tmp_path):
    """Their zero points include 0 and 15, which each format stores in its own way."""
    kinds = [KINDS[name] for name in ("gptq, asymmetric", "gptq_v2", "awq", "w4a16, asymmetric")]
    kinds.append(kinds[0]._replace(settings=GPTQ_MODEL | {"meta": None}, zero_shift="wraps"))
    seen = []
    for index, kind in enumerate(kinds):
        with LLM(write_checkpoint(tmp_path / str(index), *pack(CONFIG, TENSORS, kind)[:2])) as llm:
            seen.append((llm.system_fingerprint, list(map(answer, run(llm, REQUESTS)))))
    assert seen == [seen[0]] * len(kinds)


def test_awq_zero_points_of_0_and_15_are_kept(tmp_path):
    parts = {
        "qweight": np.full((288, 17), 0x76543210, np.int32),
        "qzeros": np.uint32([0, 0xFFFFFFFF, 0xF0F0F0F0] * 3)
        .view(np.int32)
        .repeat(17)
        .reshape(9, 17),
        "scales": np.full((9, 136), 0.5, np.float16),
    }
    changes = {f"{DOWN}.{name}": part for name, part in parts.items()}
    weights, matrices, ops = opened(written(tmp_path, "awq", changes=changes))
    weights.read(1)
    codes = np.float32([0, 4, 1, 5, 2, 6, 3, 7])
    zeros = np.float32([[0] * 8, [15] * 8, [0, 0, 15, 15] * 2])
    expected = np.tile(((codes - zeros) / 2).T.repeat(32, axis=1), (17, 3))
    assert same_bits(ops._rows_of(matrices[DOWN]), expected)


def test_the_digest_covers_what_decides_a_weight(tmp_path):
    stored = pack(CONFIG, TENSORS, KINDS["gptq, desc_act"])[1]
    edits = [({}, {}), ({"checkpoint_format": "gptq_v2"}, {})]
    for name in (f"{DOWN}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")):
        edits.append(({}, {name: stored[name][::-1].copy()}))
    folders = [written(tmp_path / str(i), "gptq, desc_act", *edit) for i, edit in enumerate(edits)]
    assert len(set(map(digest_of, folders))) == len(edits)


@pytest.mark.parametrize(
    ("settings", "changes"),
    [
        ({"damp_percent": 0.5, "desc_act": True, "dynamic": {"-:.*lm_head": {}}}, {}),
        ({"sym": False}, {}),
        ({"checkpoint_format": "gptq_v2"}, {}),
        ({}, {f"{DOWN}.qzeros": np.full((3, 17), 0x88888888, np.uint32).view(np.int32)}),
        ({}, {f"{DOWN}.bias": None, f"{DOWN}.g_idx": None}),
    ],
)
def test_settings_that_affect_no_weight_keep_the_digest_and_the_bits(tmp_path, settings, changes):
    plain, other = write_packed(tmp_path / "a", "gptq"), tmp_path / "b"
    assert digest_of(written(other, "gptq", settings, changes)) == digest_of(plain)
    assert np.array_equal(scores(other), scores(plain))


@pytest.mark.parametrize(
    ("kind", "fingerprint"),
    [
        ("gptq", "samebit-f32-v1-ce47a4319377d19d"),
        ("gptq, desc_act", "samebit-f32-v1-322a20e2a9e393ae"),
        ("awq", "samebit-f32-v1-61692dcd46481304"),
        ("w8a16, channel", "samebit-f32-v1-eefba615dd275227"),
    ],
)
def test_fingerprints_are_pinned(tmp_path, kind, fingerprint):
    with LLM(write_packed(tmp_path, kind)) as llm:
        assert llm.system_fingerprint == fingerprint


def test_zero_points_that_compressed_tensors_did_not_pack(tmp_path):
    name = f"{DOWN}.weight_zero_point"
    words = pack(CONFIG, TENSORS, KINDS["w4a16, asymmetric"])[1][name]
    loose = (words[:, None] >> np.arange(0, 32, 4)[:, None] & 15).reshape(136, 9) - 8
    folder = written(tmp_path / "loose", "w4a16, asymmetric", changes={name: np.int8(loose)})
    assert digest_of(folder) == digest_of(write_packed(tmp_path / "packed", "w4a16, asymmetric"))


WIDER = {"bits": 8, "group_size": 32}
GROUPS = w4a16()["config_groups"] | {
    "group_1": w4a16(num_bits=8, group_size=32)["config_groups"]["group_0"]
    | {"targets": ["re:.*down_proj"]}
}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gptq", {"dynamic": {r"+:.*\.down_proj": WIDER, "-:lm_head": {}}}),
        ("auto-round", {"extra_config": {DOWN: WIDER, r"\.0\.mlp\.down": WIDER, UP: {"bits": 16}}}),
        ("w4a16", {"config_groups": GROUPS}),
    ],
)
def test_modules_may_have_schemes_of_their_own(tmp_path, kind, settings):
    downs = {name: x for name, x in TENSORS.items() if "down_proj" in name}
    others = {name: x for name, x in TENSORS.items() if name not in downs}
    usual = KINDS[kind]._replace(settings=KINDS[kind].settings | settings)
    config, stored, dequantized = pack(CONFIG, others, usual, skipped=[UP])
    _, own, own_dequantized = pack(CONFIG, downs, usual._replace(bits=8, group=32))
    assert_exact(write_checkpoint(tmp_path, config, stored | own), dequantized | own_dequantized)


@pytest.mark.parametrize("kind", ["gptq_v2, head", "awq, from AutoRound", "w4a16, actorder"])
def test_ranks_hold_their_own_rows_and_arrive_at_the_same_digest(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(packed, "_SLAB_WEIGHTS", 1)
    monkeypatch.setattr(packed, "_BAND_BYTES", 1)
    config, stored, dequantized = pack(CONFIG, TENSORS, KINDS[kind])
    whole = assert_exact(write_checkpoint(tmp_path, config, stored), dequantized)
    per_rank = [assert_exact(tmp_path, dequantized, rank, 3) for rank in range(3)]
    assert [len(digests["lm_head.weight"]) for digests in (*per_rank, whole)] == [2, 2, 2, 5]
    assert whole_digest(*per_rank) == whole_digest(whole)


@pytest.mark.cluster
def test_ranks_an_adapter_and_a_draft_model_keep_the_bits(tmp_path):
    folder = write_packed(tmp_path / "model", "gptq, desc_act")
    lora = LoRARequest("a", 1, write_adapter(tmp_path / "adapter", tensors=ADAPTER))

    def answers(llm):
        plain, adapted = (run(llm, REQUESTS, lora_request=own) for own in (None, lora))
        return llm.system_fingerprint, list(map(answer, plain)), list(map(answer, adapted))

    with LLM(folder, enable_lora=True) as llm:
        expected = answers(llm)
    assert expected[1] != expected[2]
    with LLM(folder, enable_lora=True, tensor_parallel_size=2) as llm:
        assert answers(llm) == expected
    drafts = {"model": folder, "num_speculative_tokens": 3}
    with eager_drafting(), LLM(folder, enable_lora=True, speculative_config=drafts) as llm:
        assert answers(llm) == expected
        assert internals(llm).scheduler.counts.accepted_tokens > 20


def test_an_adapter_on_reordered_inputs_scores_like_one_on_dequantized_weights(tmp_path):
    config, stored, dequantized = pack(CONFIG, TENSORS, KINDS["gptq, desc_act"])
    adapter = write_adapter(tmp_path / "adapter", tensors=ADAPTER)
    params, seen = SamplingParams(max_tokens=0, prompt_logprobs=0), []
    for name, *model in (("packed", config, stored), ("twin", CONFIG, dequantized)):
        with LLM(write_checkpoint(tmp_path / name, *model), enable_lora=True) as llm:
            (out,) = llm.generate(REQUESTS[1][0], params, lora_request=LoRARequest("a", 1, adapter))
        seen.append([x.logprob for entry in out.prompt_logprobs[1:] for x in entry.values()])
    assert np.abs(np.subtract(*seen)).mean() < 0.1


@pytest.mark.parametrize(("kind", "shape"), [("gptq", (256, 2**15)), ("awq", (2048, 2**12))])
def test_a_large_matrix_is_never_held_whole_beside_its_copy(tmp_path, kind, shape):
    config = tiny_config("qwen2", hidden_size=2048, vocab_size=2**15, num_hidden_layers=1)
    config |= {"quantization_config": KINDS[kind].settings | {"group_size": -1}}
    tensors = {
        "lm_head.qweight": np.zeros(shape, np.int32),
        "lm_head.qzeros": np.full((1, 2**12), 0x77777777, np.int32),
        "lm_head.scales": np.ones((1, 2**15), np.float16),
    }
    folder = write_checkpoint(tmp_path, config, tensors)
    layout = read_settings(folder, {}).layout
    weights = WeightLoader(read_checkpoint(folder), open_cpu_backend(), layout)
    weights.head("lm_head", 2**15, 2048)
    tracemalloc.start()
    try:
        weights.read(1)
        assert tracemalloc.get_traced_memory()[1] < 0.6 * tensors["lm_head.qweight"].nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("kind", "accepted"),
    [
        ("gptq", {"gptq", "gptq_marlin"}),
        ("awq", {"awq", "awq_marlin"}),
        ("auto-round", {"auto-round", "gptq", "gptq_marlin"}),
        ("w4a16", {"compressed-tensors"}),
    ],
)
def test_the_flag_may_only_name_the_checkpoints_kind(tmp_path, kind, accepted):
    with LLM(write_packed(tmp_path, kind)) as llm:
        fingerprint = llm.system_fingerprint
    for flag in accepted:
        with LLM(tmp_path, quantization=flag) as llm:
            assert llm.system_fingerprint == fingerprint
    for flag in {"gptq", "awq_marlin", "compressed-tensors", "int4", "fp8"} - accepted:
        with pytest.raises(ConfigError, match=f"{flag} (needs a checkpoint|cannot round)"):
            LLM(tmp_path, quantization=flag)


@pytest.mark.parametrize(
    ("kind", "part", "tensor", "message"),
    [
        ("gptq", "scales", None, "lacks the tensor"),
        ("awq", "qzeros", None, "lacks the tensor"),
        ("gptq, desc_act", "g_idx", None, "lacks the tensor"),
        ("w4a16, actorder", "weight_g_idx", None, "lacks the tensor"),
        ("w4a16, asymmetric", "weight_zero_point", None, "lacks the tensor"),
        ("gptq", "qweight", np.zeros((288, 17), np.int32), r"implies \[36, 136\]"),
        ("awq", "qweight", np.zeros((36, 136), np.int32), r"implies \[288, 17\]"),
        ("gptq", "qweight", np.zeros((36, 136), np.int16), "is I16"),
        ("gptq", "scales", np.ones((9, 136), np.float16), r"implies \[3, 136\]"),
        ("gptq", "scales", np.ones((3, 136), np.float64), "is F64"),
        ("gptq", "scales", np.full((3, 136), np.inf, np.float16), "a NaN or an infinity"),
        ("gptq", "qzeros", np.full((3, 17), 0x77777787, np.int32), "holds other zero points"),
        ("gptq", "g_idx", np.zeros(288, np.int32), "groups of 128"),
        ("gptq", "g_idx", np.arange(288, dtype=np.int32) // 128 - 1, "groups of 128"),
        ("gptq", "bias", np.ones(136, np.float16), "is not zero"),
        ("gptq", "weight", np.ones((136, 288), np.float16), "no use for"),
        ("w4a16", "weight_shape", np.int64([136, 287]), r"holds \[136, 287\]"),
        ("w4a16", "weight_zero_point", np.ones((136, 3), np.int8), "holds other zero points"),
        ("w4a16, asymmetric", "weight_zero_point", np.full((136, 9), 8, np.int8), "in 4 bits"),
    ],
)
def test_a_bad_tensor_is_refused_by_name(tmp_path, kind, part, tensor, message):
    with pytest.raises(ModelError, match=message) as caught:
        LLM(written(tmp_path, kind, changes={f"{DOWN}.{part}": tensor}))
    assert f"{DOWN}.{part}" in str(caught.value)


def with_group(**changes):
    return w4a16() | {"config_groups": {"a": w4a16()["config_groups"]["group_0"] | changes}}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (None, "packed integers, but the config has no quantization_config"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        (AUTO_GPTQ | {"bits": 3}, "bits is 3"),
        (AUTO_GPTQ | {"bits": 4.0}, "bits is 4.0"),
        (AUTO_GPTQ | {"bits": 8, "sym": False}, "8 bits only for symmetric"),
        (AUTO_GPTQ | {"group_size": 16}, "group_size is 16"),
        (AUTO_GPTQ | {"group_size": None}, "group_size is None"),
        (AUTO_GPTQ | {"group_size": 32 * 10**30}, "scales has the shape"),
        (AUTO_GPTQ | {"sym": "no"}, "sym is 'no'"),
        (AUTO_GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ_MODEL | {"checkpoint_format": "marlin"}, "checkpoint_format is 'marlin'"),
        (GPTQ_MODEL | {"format": "gptq_v2"}, "checkpoint_format and format disagree"),
        (GPTQ_MODEL | {"method": "qqq"}, "method is 'qqq'"),
        (GPTQ_MODEL | {"pack_dtype": "int16"}, "pack_dtype is 'int16'"),
        (GPTQ_MODEL | {"adapter": {"name": "lora"}}, "adapter"),
        (GPTQ_MODEL | {"dynamic": {"+:.*": {"bits": 2}}}, "bits is 2"),
        (GPTQ_MODEL | {"dynamic": {"+:(": {}}}, "malformed"),
        (GPTQ_MODEL | {"meta": {"quantizer": ["gptqmodel:7.3.1"]}}, "Save the model as gptq_v2"),
        (GPTQ_MODEL | {"sym": True}, "holds other zero points"),
        (GPTQ_MODEL | {"act_bits": 8}, "act_bits is 8"),
        (GPTQ_MODEL | {"data_type": "mx_fp"}, "data_type is 'mx_fp'"),
        (AUTO_AWQ, "qweight has the shape"),
        (AUTO_AWQ | {"version": "GEMV"}, "version is 'gemv'"),
        (AUTO_AWQ | {"backend": "llm-awq"}, "backend is 'llm-awq'"),
        (AUTO_AWQ | {"bits": 8}, "bits is 8"),
        (KINDS["auto-round"].settings | {"packing_format": "fake"}, "packing_format is 'fake'"),
        (w4a16(), "lacks the tensor .*weight_packed"),
        (w4a16(num_bits=2), "num_bits is 2"),
        (w4a16(num_bits=8, symmetric=False), "8 bits only for symmetric"),
        (w4a16(strategy="tensor"), "strategy is 'tensor'"),
        (w4a16(dynamic=True), "dynamic"),
        (with_group(input_activations={"num_bits": 8}), "input_activations"),
        (with_group(targets=["Embedding"]), "no target"),
        (with_group(targets="Linear"), "malformed"),
        (w4a16() | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tmp_path, settings, message):
    folder = write_packed(tmp_path, "gptq, asymmetric")
    with pytest.raises(ModelError, match=message):
        LLM(folder, hf_overrides={"quantization_config": settings})


def test_a_packed_config_without_packed_weights_warns(tiny, caplog):
    stale = {"quantization_config": AUTO_AWQ}
    assert np.array_equal(scores(tiny, hf_overrides=stale), scores(tiny))
    assert "no weight is stored as packed integers" in caplog.text
