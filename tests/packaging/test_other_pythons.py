"""conda's Python is built for an old C library, and lacks some of Linux's calls and constants."""

from samebit import LLM, SamplingParams, StructuredOutputsParams
from tests.support.drafters import tiny_models_count


def test_grammars_and_the_weight_cache_need_none_of_them(tiny, monkeypatch, caplog):
    for name in ("os.memfd_create", "mmap.MADV_HUGEPAGE"):
        monkeypatch.delattr(name, raising=False)
    params = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["tide"]))
    for _ in ("stored", "mapped"):
        with tiny_models_count(), LLM(tiny) as llm:
            assert llm.generate("a", params)[0].outputs[0].text == "tide"
