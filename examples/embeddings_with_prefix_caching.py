"""LMDeploy issue 4933: the prefix cache saw only token ids, so other embeddings got a stale answer.

Here the same ids carry a span E and then -E. The second reuses only the blocks before the span.
"""

import numpy as np

from samebit import LLM, InputEmbeddings, RequestOutput, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
E = np.random.default_rng(0).normal(0, 0.1, (64, 576))


def ask(label: str, rows: np.ndarray) -> RequestOutput:
    spans = [InputEmbeddings(rows, start=200, end=264)]
    prompt = {"prompt_token_ids": list(range(1000, 1450)), "input_embeddings": spans}
    (output,) = llm.generate(prompt, SamplingParams(temperature=0, logprobs=0), use_tqdm=False)
    logprob = output.outputs[0].cumulative_logprob
    print(f"{label:9}{output.num_cached_tokens:4} cached, logprob {logprob}")
    return output


plus, minus = ask("E", E), ask("-E", -E)
assert ask("E again", E).outputs == plus.outputs != minus.outputs
llm.reset_prefix_cache()
assert ask("-E, cold", -E).outputs == minus.outputs
