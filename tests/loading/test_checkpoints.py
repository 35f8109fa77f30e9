import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from samebit import LLM, ModelError, SamplingParams
from samebit.loading import checkpoint
from tests.support.answers import answer
from tests.support.checkpoints import YARN_ROPE, tiny_config, tiny_tensors, write_checkpoint

Q_PROJ = "model.layers.1.self_attn.q_proj"
EMBEDDINGS = "model.embed_tokens.weight"


def identity(folder, **settings):
    with LLM(folder, **settings) as llm:
        (output,) = llm.generate("the tide", SamplingParams(seed=0, logprobs=2))
    return output.system_fingerprint, answer(output)


def shard(folder, tensors, parts):
    (folder / "model.safetensors").unlink()
    weight_map = {name: f"model-{i % parts}.safetensors" for i, name in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({n: t for n, t in tensors.items() if weight_map[n] == file}, folder / file)
    (folder / checkpoint.INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


def test_shards_change_neither_the_answer_nor_the_fingerprint(tiny, tmp_path, monkeypatch):
    _, in_one_slab = identity(tiny)
    monkeypatch.setattr(checkpoint, "SLAB_BYTES", 1)  # so that these small tensors have several
    fingerprint, _ = identity(tiny)
    shard(write_checkpoint(tmp_path), tiny_tensors(tiny_config()), 3)
    assert identity(tmp_path) == (fingerprint, in_one_slab)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_equal_values_in_another_type_give_the_same_answer(tiny, tmp_path, dtype):
    tensors = {name: tensor.astype(dtype) for name, tensor in tiny_tensors(tiny_config()).items()}
    assert identity(write_checkpoint(tmp_path, tensors=tensors))[1] == identity(tiny)[1]


def test_old_and_new_config_spellings_are_one_model(tmp_path):
    old = tiny_config("qwen2", rope_theta=5000, torch_dtype="bfloat16", sliding_window=4096)
    old["rope_scaling"] = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    new = tiny_config("qwen2", rope_scaling=None, dtype="bfloat16", _name_or_path="x")
    new["rope_parameters"] = YARN_ROPE | {"rope_theta": 5000.0}
    assert identity(write_checkpoint(tmp_path / "old", old)) == identity(
        write_checkpoint(tmp_path / "new", new)
    )


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_theta": 1e6},
        {"rope_scaling": None},
        {"rope_scaling": YARN_ROPE | {"attn_factor": 0.9}},
    ],
    ids=str,
)
def test_an_override_works_on_either_spelling(tmp_path, overrides):
    old = write_checkpoint(tmp_path / "old", tiny_config("qwen2", rope_theta=5000))
    new = tiny_config("qwen2", rope_scaling=None, rope_parameters=YARN_ROPE | {"rope_theta": 5000})
    overridden = identity(write_checkpoint(tmp_path / "new", new), hf_overrides=overrides)
    assert overridden == identity(old, hf_overrides=overrides)
    assert overridden[1] != identity(old)[1]


def test_the_fingerprint_covers_the_weights_config_tokenizer_and_template(tiny, tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors[f"{Q_PROJ}.weight"].view(np.uint16)[-1, -1] ^= 1
    defaults, tokenizer = (
        write_checkpoint(tmp_path / "defaults"),
        write_checkpoint(tmp_path / "tokenizer"),
    )
    (defaults / "generation_config.json").write_text('{"temperature": 0.5}')
    (tokenizer / "tokenizer.json").write_text(
        (tiny / "tokenizer.json").read_text().replace('"use_regex": true', '"use_regex": false')
    )
    variants = [
        identity(tiny),
        identity(write_checkpoint(tmp_path / "weights", tensors=tensors)),
        identity(defaults),
        identity(tiny, tokenizer=tokenizer),
        identity(tiny, hf_overrides={"rms_norm_eps": 1e-5}),
        identity(tiny, hf_overrides={"eos_token_id": [2, 3]}),
        identity(tiny, chat_template="{{ messages }}"),
        identity(tiny, chat_template_date="2030-01-01"),
    ]
    assert len({fingerprint for fingerprint, _ in variants}) == len(variants)
    assert identity(tiny, block_size=4, threads=1, max_model_len=99, seed=1) == variants[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]},
            "GPT2LMHeadModel.*It has .*Llama",
        ),
        ({"architectures": ["LlamaForTokenClassification"]}, "LlamaForTokenClassification"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifier has 2 labels"),
        ({"hidden_act": "gelu"}, "hidden_act: 'gelu'"),
        ({"logit_scale": 0.5}, "'logit_scale'=0.5 is not supported"),
        ({"sliding_window": 8}, "'sliding_window'=8 is not supported"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "longrope"),
        ({"rope_scaling": YARN_ROPE | {"novel": 1}}, "novel"),
        ({"rope_scaling": "yarn"}, "rope_scaling must be an object"),
        ({"rope_interleaved": True}, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"num_key_value_heads": 4}, "multiple of num_key_value_heads"),
        ({"hidden_size": None}, "'hidden_size' is required"),
        ({"eos_token_id": "2"}, "eos_token_id"),
        ({"intermediate_size": 140}, r"\[139, 72\], but the config implies \[140, 72\]"),
        ({"num_hidden_layers": 1}, "no use for: 'model.layers.1.input_layernorm.weight'"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"tie_word_embeddings": False}, "lacks the tensor lm_head.weight"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(tiny, changes, message):
    with pytest.raises(ModelError, match=message):
        LLM(tiny, hf_overrides=changes)


def test_a_refused_setting_can_be_unset_with_hf_overrides(tiny, tmp_path):
    folder = write_checkpoint(tmp_path, tiny_config(logit_scale=2))
    with pytest.raises(ModelError, match=r"""--hf-overrides '{"logit_scale": null}'"""):
        LLM(folder)
    assert identity(folder, hf_overrides={"logit_scale": None}) == identity(tiny)


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ({f"{Q_PROJ}.bias": np.zeros(120, np.float32)}, f"no use for: '{Q_PROJ}.bias'"),
        ({f"{Q_PROJ}.weight": np.zeros((120, 72), np.int8)}, f"{Q_PROJ}.weight is I8"),
        ({"lm_head.weight": np.zeros((301, 72), np.float32)}, "lm_head.weight differs"),
    ],
)
def test_a_tensor_that_cannot_be_used_is_refused_by_name(tmp_path, extra, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_checkpoint(tmp_path, tensors=tiny_tensors(tiny_config()) | extra))


def test_redundant_tensors_are_skipped(tiny, tmp_path):
    tensors = tiny_tensors(tiny_config())
    tensors["lm_head.weight"] = tensors[EMBEDDINGS].copy()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = np.ones(10, np.float32)
    assert identity(write_checkpoint(tmp_path, tensors=tensors)) == identity(tiny)


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("model.safetensors", lambda data: data[:-9], "not a whole safetensors file"),
        ("model.safetensors", lambda _: b"version https://git-lfs", "not a whole safetensors file"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("config.json", lambda data: data[:-1], "not valid JSON"),
        ("config.json", lambda _: b"9" * 4301, "not valid JSON"),
        ("config.json", lambda _: b"[]", "must hold a JSON object"),
        ("config.json", lambda _: b'{"a": "\xe9"}', "not UTF-8"),
        ("config.json", None, "Cannot read .*config.json"),
        ("tokenizer.json", lambda _: b"{}", "is no tokenizer"),
        ("tokenizer.json", None, "has no tokenizer.json"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, damage, message):
    path = write_checkpoint(tmp_path) / name
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../x.safetensors", "not a file beside it"),
        ("a" * 300, "not a file beside it"),
        ("gone", "has no gone"),
    ],
)
def test_an_index_must_name_files_beside_it(tmp_path, file, message):
    (write_checkpoint(tmp_path) / checkpoint.INDEX_FILE).write_text(
        json.dumps({"weight_map": {"a": file}})
    )
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_as_the_clean_ones(tiny, tmp_path, encoding):
    for path in write_checkpoint(tmp_path).glob("*.json"):
        path.write_text(path.read_text(), encoding)
    assert identity(tmp_path) == identity(tiny)
