"""MLP speculators for tests, and a way to make any drafter draft as much as it may."""

import json
import math
from contextlib import contextmanager
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

from samebit import SamplingParams
from samebit.loading import weight_cache
from samebit.speculation import defaults
from samebit.speculation.cost_model import MachineBalance, StepCost
from tests.support.answers import internals
from tests.support.checkpoints import numbers, tiny_shapes


@contextmanager
def eager_drafting():
    """As if drafts were free. With tiny models they seldom pay, and would then go untested."""
    with (
        mock.patch.object(StepCost, "pays", return_value=True),
        mock.patch.object(MachineBalance, "is_loaded", return_value=False),
    ):
        yield


@contextmanager
def tiny_models_count():
    """As if tiny models were worth a 4-bit copy, and a place in the weight cache."""
    with (
        mock.patch.object(defaults, "MIN_COPIED_WEIGHTS", 0),
        mock.patch.object(weight_cache, "MIN_BYTES", 0),
    ):
        yield


def ready(handle):
    """Waits for the last drafter's weights, and returns it."""
    drafter = internals(handle).speculator.drafters[-1]
    if hasattr(drafter, "rounding"):
        drafter.rounding.thread.join()
    assert drafter.is_ready
    return drafter


def mtp_tensors(config):
    """A random MTP head for a Qwen3.5 config, whose layer 1 has full attention."""
    hidden = config["hidden_size"]
    shapes = {
        name.replace("model.layers.1.", "mtp.layers.0."): shape
        for name, shape in tiny_shapes(config).items()
        if name.startswith("model.layers.1.")
    }
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{norm}.weight"] = (hidden,)
    shapes["mtp.fc.weight"] = (hidden, 2 * hidden)
    return {name: numbers(name, *shape) / 4 for name, shape in shapes.items()}


def mlp_config(emb_dim, vocab_size, **settings):
    defaults = {"model_type": "mlp_speculator", "inner_dim": 40, "n_predict": 4, "n_candidates": 5}
    defaults |= {"base_model_name_or_path": "org/model", "top_k_tokens_per_head": [4, 3, 2, 2]}
    defaults |= {"architectures": ["MLPSpeculatorPreTrainedModel"], "torch_dtype": "float16"}
    return defaults | {"emb_dim": emb_dim, "vocab_size": vocab_size} | settings


def mlp_tensors(config):
    inner, tensors = config["inner_dim"] or config["emb_dim"], {}
    for stage in range(config["n_predict"]):
        own = {
            "proj.{}.weight": (inner, inner if stage else config["emb_dim"]),
            "emb.{}.weight": (config["vocab_size"], inner),
            "head.{}.weight": (config["vocab_size"], inner),
            "ln.{}.weight": (inner,),
            "ln.{}.bias": (inner,),
        }
        for pattern, shape in own.items():
            if not config.get("tie_weights") or stage <= pattern.startswith("proj"):
                name = f"speculator.{pattern.format(stage)}"
                tensors[name] = numbers(name, *shape) / 2 + ("ln" in name and "weight" in name)
    return tensors


def mlp_stage(config, tensors, stage, states, token_ids):
    """The published formula, in float64. Returns the next states and their logits."""

    def weight(part, kind="weight"):
        index = min(stage, int(part == "proj")) if config.get("tie_weights") else stage
        return tensors[f"speculator.{part}.{index}.{kind}"]

    def rms(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    states, a = states.astype(np.float64), 0.5 ** (0.5 / config["n_predict"])
    b = math.sqrt((1 - a * a) * len(weight("ln")) / 2)
    if stage == 0 and config.get("scale_input"):
        states = rms(states) / math.sqrt(2)
    x = weight("ln") * rms(states @ weight("proj").T + b / a * weight("emb")[token_ids]) + weight(
        "ln", "bias"
    )
    states = x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))
    return states, states @ weight("head").T


def write_mlp(folder, config, tensors=None):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file(mlp_tensors(config) if tensors is None else tensors, folder / "model.safetensors")
    return folder


def fit_mlp(folder, llm, prompts, tokens=24):
    """Fits each stage's head, by ridge regression, to the model's greedy answers to `prompts`."""
    runner, steps = internals(llm).runner, []
    execute, runner.keeps_hidden = runner.execute, True
    with mock.patch.object(
        runner, "execute", lambda plan: steps.append(execute(plan)) or steps[-1]
    ):
        for prompt in prompts:
            llm.generate(prompt, SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True))
    runner.keeps_hidden = False
    drawn = [chunk for step in steps for chunk in step.chunks if chunk.samples]
    ids = np.array([chunk.samples[0].token_id for chunk in drawn]).reshape(len(prompts), tokens)
    config = mlp_config(
        llm._model.hidden_size, llm._model.vocab_size, inner_dim=96, scale_input=True
    )
    tensors, usable = mlp_tensors(config), tokens - config["n_predict"]
    states = np.vstack([chunk.hidden for chunk in drawn]).reshape(*ids.shape, -1)[:, :usable]
    states = states.reshape(-1, config["emb_dim"])
    for stage in range(config["n_predict"]):
        states, _ = mlp_stage(
            config, tensors, stage, states, ids[:, stage : stage + usable].ravel()
        )
        wanted, which = np.unique(
            ids[:, stage + 1 : stage + 1 + usable].ravel(), return_inverse=True
        )
        gram = states.T @ states + 1e-3 * np.eye(states.shape[1])
        head = tensors[f"speculator.head.{stage}.weight"]
        head[:] = 0
        head[wanted] = 25 * np.linalg.solve(gram, states.T @ np.eye(len(wanted))[which]).T
    return write_mlp(folder, config, tensors)
