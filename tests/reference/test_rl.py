"""Training with PyTorch on samebit's rollouts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from samebit import LLM
from samebit.rl import on_policy_logprobs
from tests.support.answers import SMOL

pytestmark = pytest.mark.reference

EXAMPLE = Path(__file__).parents[2] / "examples" / "rl" / "grpo.py"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_helper_has_the_samplers_values_and_the_trainers_gradients(dtype):
    import torch

    own = torch.tensor([-0.3, -7.1, -torch.inf], dtype=getattr(torch, dtype), requires_grad=True)
    sampled = torch.tensor([-0.30001, -7.09, 0.0])
    logprobs = on_policy_logprobs(own, sampled)
    ratios = (logprobs - sampled).exp()
    assert torch.equal(logprobs, sampled) and ratios.tolist() == [1, 1, 1]
    (ratios * torch.tensor([2.0, -3.0, 5.0])).sum().backward()
    assert own.grad.tolist() == [2, -3, 0]
    with pytest.raises(ValueError, match="Keep it as float32"):
        on_policy_logprobs(own, sampled.bfloat16())


def test_a_trainers_model_loads_as_tensors_and_as_its_saved_folder(tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype="bfloat16")
    with LLM(SMOL) as llm:
        first = llm.system_fingerprint
        assert llm.load_weights(model.named_parameters()) == first
        model.model.norm.weight.data[0] += 1
        model.save_pretrained(tmp_path)
        assert llm.load_weights(model.state_dict()) == llm.load_weights(tmp_path) != first
        AutoTokenizer.from_pretrained(SMOL).save_pretrained(tmp_path)
        with LLM(tmp_path) as fresh:
            assert llm.load_weights(tmp_path) == fresh.system_fingerprint


def test_two_steps_of_the_example_repeat_under_other_engine_settings():
    def lines(*flags):
        command = [sys.executable, EXAMPLE, "--steps", "2", *flags]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return [json.loads(line) for line in result.stdout.splitlines()]

    *steps, end = lines()
    assert [*steps, end] == lines("--threads", "1", "--max-num-seqs", "5", "--no-speculation")
    assert len(steps) == 2 and end["final_weights"]
    assert all(0 == step["gap_with_helper"] < step["gap"] < 0.05 for step in steps)
