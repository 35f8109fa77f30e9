"""vLLM issue 13133: an FP8 Qwen2 with an FP8 cache answered "hello" with endless noise.

Give it an FP8 checkpoint, or by default it rounds SmolLM2 to FP8 as it loads.
"""

import sys

from samebit import LLM, SamplingParams

llm = LLM(
    sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct",
    quantization="fp8",
    kv_cache_dtype="fp8",
    max_num_seqs=512,
    gpu_memory_utilization=0.9,
    swap_space=16,
)
params = SamplingParams(temperature=0, max_tokens=200)
(choice,) = llm.chat([{"role": "user", "content": "hello"}], params)[0].outputs
print(choice.text)
assert choice.finish_reason == "stop"
