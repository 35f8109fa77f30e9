"""Unforced tool calls are the same on a replica, after a resume and with `expected_ids`."""

import pickle
from dataclasses import replace

import pytest

from samebit import EngineArgs, SamplingParams
from samebit.engine.args import checked
from samebit.engine.inputs.constraints import Constraints
from samebit.engine.inputs.processor import ResumeState
from samebit.engine.startup.build import build_engine
from samebit.processing.replies.formats import TOOL_FORMATS
from samebit.processing.replies.tools import ToolUse, functions_of
from tests.support.tools import TOOLS, write_tool_model


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    model = write_tool_model(tmp_path_factory.mktemp("m"))
    input_processor, engine, *_ = build_engine(checked(EngineArgs(model)))
    yield input_processor, engine
    engine.close()


def run(engine, request):
    """Returns the request's samples, and the number of steps that they took."""
    engine.add(request)
    deltas = []
    while engine.has_work:
        deltas += (delta for delta in engine.step() if delta.samples or delta.error)
    assert not any(delta.error for delta in deltas)
    return [sample for delta in deltas for sample in delta.samples], len(deltas)


@pytest.mark.parametrize("continued", ["", '<tool_call>{"name": "n'])
def test_no_way_of_running_a_request_changes_its_calls(built, continued):
    (input_processor, engine), tokenizer = built, built[0].model.tokenizer
    biases = {tokenizer.token_id(text): 5 for text in ("<tool_call>", '"', "}", "n")}
    biases |= {tokenizer.encode(space)[0]: -9 for space in " \t\r\n"}
    params = SamplingParams(seed=1, max_tokens=90, ignore_eos=True, logprobs=1, logit_bias=biases)
    tools = ToolUse(TOOL_FORMATS["hermes"], functions_of(TOOLS), forced=False, parallel=True)
    request = input_processor.process(
        0, f"a{continued}", params, constraints=Constraints(None, tools, continued)
    )
    samples, _ = run(engine, request)
    ids = [sample.token_id for sample in samples]
    assert "".join(map(tokenizer.token_text, ids)).count('"name"') >= 1

    sent = pickle.loads(pickle.dumps(request.constraints._replace(grammar=None)))
    request = replace(request, constraints=sent._replace(grammar=request.constraints.grammar))
    for cut in range(0, len(ids), 7):
        assert (
            run(engine, replace(request, resumed={0: ResumeState(ids[:cut])}))[0] == samples[cut:]
        )
    replayed, steps = run(engine, replace(request, expected_ids=[tuple(ids)]))
    assert replayed == samples and steps < len(ids)
