"""Each family's GGUF, as llama.cpp's own converter writes it, gives its checkpoint's answers."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebit import LLM, SamplingParams
from tests.support.answers import answer, token_ids
from tests.support.checkpoints import numbers
from tests.support.families import LATER_FAMILIES
from tests.support.llama_cpp import convert
from tests.support.random_models import random_model, routed_logprobs, save
from tests.support.transformers import mean_difference

pytestmark = [pytest.mark.reference, pytest.mark.xdist_group("converted")]

TOKENS = 272  # of the tokenizer, to which Gemma's converter cuts its tables
IDS = [token % TOKENS for token in token_ids(0, 300)]
# A GGUF cannot state the tiny configs' values of these.
STATED = {
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "mixtral": {"sliding_window": None},
    "gemma3_text": {
        "sliding_window_pattern": 6,
        "num_hidden_layers": 6,
        "query_pre_attn_scalar": 20,
    },
}
for _gemma in ("gemma3_text", "gemma4_text"):
    STATED.setdefault(_gemma, {}).update(vocab_size=TOKENS, vocab_size_per_layer_input=TOKENS)
WHOLE_BLOCKS = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, references = tmp_path_factory.mktemp("converted"), {}
    for family, settings in LATER_FAMILIES.items():
        model = random_model(family, settings | STATED.get(family, {}), wrapped="3_5" in family)
        references[family] = routed_logprobs(model, IDS)
        save(model, root / family)
    convert([root / family for family in references], "ALL_F32")
    return root, references


@pytest.mark.parametrize("family", LATER_FAMILIES)
def test_a_float_file_matches_transformers(converted, family):
    root, references = converted
    logprobs, is_clear = references[family]
    assert mean_difference(root / family / "model.gguf", IDS, logprobs, where=is_clear) < 0.002


def as_mxfp4(folder):
    """Replaces the experts by random MXFP4 ones, as published. Returns their values."""
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        codes = (numbers(name, experts, outputs, inputs // 32, 32) * 8 + 8).astype(np.uint8)
        exponents = (numbers(f"{name} scales", *codes.shape[:3]) * 1.5 + 121).astype(np.uint8)
        tensors[f"{name}_blocks"] = codes[..., ::2] | codes[..., 1::2] << 4
        tensors[f"{name}_scales"] = exponents
        own = np.ldexp(np.append(E2M1, -E2M1)[codes], exponents[..., None].astype(int) - 127)
        values[name] = own.reshape(experts, outputs, inputs).swapaxes(1, 2)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}
    (folder / "config.json").write_text(json.dumps(config))
    return values


def test_mxfp4_experts_as_published_match_transformers_and_their_gguf(tmp_path):
    import torch

    model = random_model(
        "gpt_oss", LATER_FAMILIES["gpt_oss"] | WHOLE_BLOCKS | {"rms_norm_eps": 2**-17}
    )
    for name, values in as_mxfp4(save(model, tmp_path)).items():
        model.state_dict()[name].copy_(torch.from_numpy(values))
    logprobs, is_clear = routed_logprobs(model, IDS)
    # The experts' inputs are rounded to 8 bits.
    assert mean_difference(tmp_path, IDS, logprobs, where=is_clear, quantization="mxfp4") < 0.01

    convert([tmp_path], "ALL_F32")
    answers = []
    for source in (tmp_path, tmp_path / "model.gguf"):
        with LLM(source) as llm:
            params = SamplingParams(seed=1, logprobs=2, ignore_eos=True)
            answers.append(answer(*llm.generate(IDS[:50], params)))
    assert answers[0] == answers[1]


def test_a_quantized_qwen3_5_has_its_value_heads_put_back(tmp_path):
    """The converter reorders nothing if there are as many key heads, which shows Q8_0's error."""
    settings = LATER_FAMILIES["qwen3_5_text"] | WHOLE_BLOCKS | {"linear_value_head_dim": 24}
    models = {
        tmp_path / str(heads): random_model(
            "qwen3_5_text", settings | {"linear_num_key_heads": heads}
        )
        for heads in (2, 4)
    }
    convert([save(model, folder) for folder, model in models.items()], "MOSTLY_Q8_0")
    reordered, plain = (
        mean_difference(folder / "model.gguf", IDS, routed_logprobs(model, IDS)[0])
        for folder, model in models.items()
    )
    assert reordered < 1.5 * plain < 0.15
