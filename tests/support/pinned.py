"""Whole answers that every machine must reproduce. Run as a program, it reports on this one."""

import json
import platform
import sys
import tempfile
from pathlib import Path

from samebit import LLM, LoRARequest
from samebit.backends.cpu.selection import open_cpu_backend
from tests.support.adapters import adapter_tensors, write_adapter
from tests.support.answers import FP8, answer, digest, mixed_requests, run
from tests.support.checkpoints import tiny_config, tiny_tensors, write_checkpoint
from tests.support.families import LATER_FAMILIES
from tests.support.pooling import KINDS, TEXTS, results

# A change here is a new arithmetic, and needs a new name beside the old.
PINNED = {
    "llama": "25b8b680bf117849 ccdf53b7bc2a0121 5d5e1f00db6fadc8",
    "mistral": "dcd726fd371c95e9 005e406c8d4b80de 8eebda773fc9c2e3",
    "qwen2": "707e853e984dcb40 f17ad5678467b0dc a5cc7617dea8312d",
    "qwen3": "3a0a51e6d2e8dfa8 5f9552b6102d1297 7e5e27faeb5c98c7",
    "smollm3": "996bed7e815fd5e3 195187977b94eaae d6b2257dd299cd7a",
    "qwen3_moe": "97d797e3ce7b20b7 e04f24b41750256b 85882b8af3c26794",
    "mixtral": "5265b575441ad80b 53c6a2c139a4d315 581f483cbaa28a03",
    "granite": "3bedcc21d768366f 503cb9da79de48af e291a0596a5f15dc",
    "granitemoe": "06be4fc3c19db2bb 6692309b536fe0be b5ab5f6541567f59",
    "phi3": "2f3fd9633fc97a1d aeee6c725843551c c6348dbf314e663d",
    "qwen3_5_text": "e1b644b67a9d7223 0d54d5d4c53e8b46 9952fc0f382b6a56",
    "qwen3_5_moe_text": "22d36c9938eb01c1 9430baeac894d4e2 5f7dfb9ac5a1cee2",
    "gemma3_text": "5b55d9af431e1b19 dea744db433c5cb8 0e76244b71c7c3ef",
    "gemma4_text": "dd4bb6d061308c54 483b20c3aa2c88f2 0ad37596ae6078a7",
    "gpt_oss": "96ed468d61e75ecc 3ff27b31ce45f647 b9137a2ee8a7d53b",
}
# The same for `image_chats`.
WITH_IMAGES = {
    "idefics3": "1a857e8498722c05",
    "qwen3_vl": "13228a1c3a006433",
    "qwen3_5": "14c0292ee5a54baf",
    "gemma3": "585617d6b7ace96e",
    "gemma4": "feef6d28b5df34e1",
    "gemma4, two-way": "a0a1c0a9398b608f",
}
# The same for vectors and scores, with the fingerprint: as stored, and then in int8.
POOLED = {
    "bert": "10a9a936120db07c 48a6361f63882fc3",
    "roberta, max, dense": "ba53841c60c95d9a a4334682cac80016",
    "mpnet": "895fd72833459f9e 2c5089e4825981b7",
    "bert reranker": "90e9051648c2f75a 252d281b20c7a8f1",
    "qwen3 reranker": "867cd3ef935b04c9 87fba61a6298038d",
}


def pooled_digest(kind, folder):
    digests = []
    for quantization in (None, "int8"):
        with LLM(folder, quantization=quantization, threads=2, **KINDS[kind][1]) as llm:
            digests.append(digest([results(llm, TEXTS[4:]).tolist(), llm.system_fingerprint]))
    return " ".join(digests)


def adapter_for(model, folder):
    config = json.loads((model / "config.json").read_text())
    if config["model_type"] not in LATER_FAMILIES:
        return write_adapter(folder)
    tensors = adapter_tensors("a", ["o_proj"], base=tiny_tensors(config))
    return write_adapter(folder, "a", tensors, ["o_proj"])


def answer_digest(folder):
    """As stored, and then in FP8 and in int8, with an adapter."""
    with LLM(folder, max_num_batched_tokens=70, threads=2) as llm:
        runs = [run(llm, mixed_requests())]
    for settings in (FP8, {"quantization": "int8"}):
        with (
            tempfile.TemporaryDirectory() as scratch,
            LLM(folder, enable_lora=True, **settings) as llm,
        ):
            adapter = LoRARequest("pinned", 1, adapter_for(folder, Path(scratch)))
            runs.append(run(llm, mixed_requests()[:3], lora_request=adapter))
    return " ".join(digest([answer(output) for output in outputs]) for outputs in runs)


def _digest_in(folder, family):
    if family in PINNED:
        return answer_digest(write_checkpoint(folder, tiny_config(family)))
    return pooled_digest(family, KINDS[family][0](folder))


def main(families):
    with tempfile.TemporaryDirectory() as scratch:
        digests = {family: _digest_in(Path(scratch, family), family) for family in families}
    kernels = open_cpu_backend().kernel_set  # one that failed its self-check would not be chosen
    print(json.dumps({"machine": platform.machine(), "kernels": kernels, "digests": digests}))


if __name__ == "__main__":
    main(sys.argv[1:])
