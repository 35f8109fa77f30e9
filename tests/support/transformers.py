"""The outside reference: transformers in float32. It needs the `reference` extra."""

import numpy as np

from samebit import LLM, SamplingParams


def reference_logprobs(model, ids):
    """[len(ids) - 1, vocabulary], from a model or from where one is stored."""
    import torch
    from transformers import AutoModelForCausalLM

    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    with torch.no_grad():
        return model.eval()(torch.tensor([ids])).logits[0, :-1].log_softmax(-1).numpy()


def mean_difference(model, ids, reference, adapter=None, where=True, **settings):
    """The mean |logprob difference| of the given tokens."""
    with LLM(model, **settings) as llm:
        (output,) = llm.generate(
            ids, SamplingParams(max_tokens=0, prompt_logprobs=0), lora_request=adapter
        )
    ours = [entry[i].logprob for i, entry in zip(ids[1:], output.prompt_logprobs[1:], strict=True)]
    return np.abs(ours - reference[np.arange(len(ours)), ids[1:]]).mean(where=where)
