import os

import pytest

from tests.support.combinations import FIRED, INTEGERS, check_many

CASES = int(os.environ.get("SAMEBIT_COMBINATIONS", 66))


@pytest.mark.timeout(600 + CASES)
def test_every_answer_equals_its_solo_run(tmp_path, tiny_models, caplog, device):
    seen = check_many(tmp_path, tiny_models, range(CASES), has_int8=device.name == "cpu")
    assert all(seen[name] > CASES / 10 for name in FIRED), seen
    formats = (*INTEGERS, "gguf", "gptq", "awq")
    assert device.name != "cpu" or all(seen[name] for name in formats), seen
    assert "failed" not in caplog.text
