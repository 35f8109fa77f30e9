"""Qwen3.5's multi-token head, against the same formula over transformers' own layer."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebit import LLM
from samebit.models.layers.draft_rows import as_prompt_embeds
from samebit.sampling import SamplerInput
from samebit.step import Chunk, LogitsRequest, StepPlan
from tests.support.answers import token_ids
from tests.support.checkpoints import numbers
from tests.support.drafters import ready
from tests.support.families import LATER_FAMILIES
from tests.support.llama_cpp import convert
from tests.support.random_models import random_model, save

pytestmark = pytest.mark.reference

ROWS = 12


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5_moe_text"])
def test_the_head_of_a_checkpoint_and_of_its_gguf(tmp_path, family):
    import torch

    settings, folder = LATER_FAMILIES[family], tmp_path / "model"
    save(target := random_model(family, settings), folder)
    one = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    save(layer := random_model(family, settings | one), tmp_path / "layer")
    size = target.config.hidden_size
    head = {
        name.replace("model.", "mtp.").replace("language_mtp.", ""): values
        for name, values in load_file(tmp_path / "layer" / "model.safetensors").items()
        if ".layers." in name or name.endswith("model.norm.weight")
    }
    norms = [f"mtp.pre_fc_norm_{part}.weight" for part in ("embedding", "hidden")]
    head |= {name: numbers(name, size) / 2 for name in norms}
    head["mtp.fc.weight"] = numbers("fc", size, 2 * size) / 4
    weights = folder / "model.safetensors"
    save_file(load_file(weights) | head, weights, {"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mtp_num_hidden_layers": 1}))
    convert([folder], "ALL_F32")

    ids, hidden = token_ids(0, ROWS), numbers("hidden", ROWS, size)
    with torch.no_grad():
        parts = (target.get_input_embeddings()(torch.tensor(ids)), torch.from_numpy(hidden))
        normed = [
            torch.rms_norm(x, [size], torch.from_numpy(1 + head[name]), target.config.rms_norm_eps)
            for x, name in zip(parts, norms, strict=True)
        ]
        mixed = torch.cat(normed, -1) @ torch.from_numpy(head["mtp.fc.weight"]).T
        expected = layer.model(inputs_embeds=mixed[None], use_cache=False).last_hidden_state[0]

    requests = tuple(LogitsRequest(row, SamplerInput(), None) for row in range(ROWS))
    for source in (folder, folder / "model.gguf"):
        with LLM(source) as llm:
            drafter = ready(llm)
            given = as_prompt_embeds(drafter._head.inputs(ids, hidden))
            (result,) = drafter._runner.execute(StepPlan((Chunk(0, given, (0,), requests),))).chunks
        assert np.abs(result.hidden - expected.numpy()).mean() < 0.002
