"""An answer is the same with any drafter, good, bad or broken, as without one."""

import numpy as np
import pytest

from samebit import LLM, ConfigError, GenerationError, ModelError, SamplingParams
from samebit.backends.base import Memory
from samebit.sampling import SamplerInput
from samebit.speculation.drafter import DraftToken
from samebit.step import LogitsRequest
from tests.support.answers import (
    alone,
    answer,
    few_requests,
    internals,
    mixed_requests,
    run,
    token_ids,
)
from tests.support.checkpoints import VOCAB, numbers, tiny_config, tiny_tensors, write_checkpoint
from tests.support.drafters import (
    eager_drafting,
    fit_mlp,
    mlp_config,
    mlp_stage,
    mlp_tensors,
    write_mlp,
)
from tests.support.tokenizers import write_sentencepiece

pytestmark = pytest.mark.usefixtures("device")

REQUEST = (token_ids(0, 30), SamplingParams(seed=1, max_tokens=40, logprobs=1, ignore_eos=True))


@pytest.fixture(autouse=True)
def eager():
    with eager_drafting():
        yield


@pytest.fixture(scope="module")
def drafters(tiny, tiny_models, tmp_path_factory):
    with LLM(tiny, speculation=False) as llm:
        mlp = fit_mlp(
            tmp_path_factory.mktemp("mlp"), llm, [prompt for prompt, _ in mixed_requests()[:2]]
        )
    padded = write_checkpoint(tmp_path_factory.mktemp("unpadded"), tiny_config(vocab_size=269))
    return {
        "ngram": "[ngram]",
        "itself": tiny,
        "stranger": tiny_models["qwen3"],
        "smaller vocabulary": padded,
        "mlp": mlp,
    }


@pytest.mark.parametrize("drafter", ["ngram", "itself", "stranger", "smaller vocabulary", "mlp"])
def test_drafts_skip_no_rule(tiny, drafters, drafter, caplog):
    with LLM(tiny, speculative_model=drafters[drafter], num_speculative_tokens=4) as llm:
        assert list(map(answer, run(llm, mixed_requests()))) == alone(tiny, mixed_requests())
        assert internals(llm).scheduler.counts.accepted_tokens > 0
    assert "failed" not in caplog.text


@pytest.mark.interpreted
def test_a_model_that_drafts_for_itself_is_always_right_at_any_temperature(tiny, device):
    """This shows that the drafter gets the target's random numbers, penalties and context."""
    requests = device.sized(mixed_requests()[:5], few_requests()[1::2])
    expected = alone(tiny, requests)
    with LLM(
        tiny,
        speculative_config={"model": tiny, "num_speculative_tokens": 3},
        max_num_batched_tokens=29,
    ) as llm:
        for _ in ("cold", "warm"):
            assert list(map(answer, run(llm, requests))) == expected
        counts, drafter = internals(llm).scheduler.counts, internals(llm).speculator.drafters[-1]
        assert counts.accepted_tokens == counts.draft_tokens > device.sized(100, 4)
        drafter.pool.check_invariants([])
        assert drafter.pool._idle and llm.reset_prefix_cache() and not drafter.pool._idle


@pytest.mark.parametrize("token_id", [VOCAB, -1])
def test_a_draft_outside_the_vocabulary_is_dropped(tiny, token_id):
    with LLM(tiny, speculative_model="ngram") as llm:
        internals(llm).speculator.drafters[-1].propose = lambda d: dict.fromkeys(
            d, DraftToken(token_id, 0)
        )
        assert [answer(run(llm, [REQUEST])[0])] == alone(tiny, [REQUEST])
        assert internals(llm).scheduler.counts.draft_tokens == 0


def test_a_failing_drafter_proposes_nothing_and_is_soon_left_alone(tiny, tmp_path, caplog):
    tensors = tiny_tensors(tiny_config())
    tensors["model.norm.weight"][0] = np.nan
    with LLM(tiny, speculative_model=write_checkpoint(tmp_path, tensors=tensors)) as llm:
        assert [answer(run(llm, [REQUEST])[0])] == alone(tiny, [REQUEST])
        assert (
            internals(llm).scheduler.counts.draft_tokens,
            internals(llm).speculator._failures,
        ) == (0, 2)
    assert caplog.text.count("The drafter failed") == 1


@pytest.mark.cpu_only
def test_a_drafter_never_shortens_the_context(tiny, monkeypatch):
    monkeypatch.setattr("samebit.backends.cpu.machine.memory", lambda _: Memory(10**9, 900_000))
    with LLM(tiny) as llm:
        assert llm._model.max_model_len == 512
    with pytest.raises(ConfigError, match="fewer than --max-model-len 512"):
        LLM(tiny, speculative_model=tiny)


@pytest.mark.parametrize("fault", ["nan", "exception"])
def test_an_error_in_a_draft_row_counts_only_if_the_draft_is_accepted(tmp_path, fault):
    config, cursed = tiny_config("mistral"), 1
    tensors = tiny_tensors(config)
    tensors["model.embed_tokens.weight"][cursed, 5] = np.nan
    folder, prompt = write_checkpoint(tmp_path, config, tensors), token_ids(0, 30)
    avoids = SamplingParams(seed=1, logprobs=1, logit_bias={cursed: -100})
    with LLM(folder, speculative_model="ngram") as llm:
        engine = internals(llm)
        engine.speculator.drafters[-1].propose = lambda drafts: dict.fromkeys(
            drafts, DraftToken(cursed, 0)
        )
        if fault == "exception":
            real = engine.runner._forward.run
            engine.runner._forward.run = lambda chunks, *rest: (
                1 / 0 if chunks[0].drafts else real(chunks, *rest)
            )
        assert [answer(llm.generate(prompt, avoids)[0])] == alone(folder, [(prompt, avoids)])
        assert engine.scheduler.counts.draft_tokens > 0
        with pytest.raises(GenerationError, match="NaN"):
            llm.generate(
                prompt, SamplingParams(min_tokens=1, stop_token_ids=[7], allowed_token_ids=[cursed])
            )


@pytest.mark.cpu_only  # its tolerance is float32's
@pytest.mark.parametrize(
    "settings", [{}, {"tie_weights": True, "scale_input": True}, {"inner_dim": 0}], ids=str
)
def test_the_mlp_speculator_follows_its_formula(tiny, tmp_path, settings):
    config, states, tokens = (
        mlp_config(72, VOCAB, **settings),
        numbers("states", 3, 72),
        [5, 9, 300],
    )
    with LLM(tiny, speculative_model=write_mlp(tmp_path, config)) as llm:
        model = internals(llm).speculator.drafters[-1]._model
        for stage in range(4):
            expected, logits = mlp_stage(config, mlp_tensors(config), stage, states, tokens)
            states, samples = model.stage(
                stage,
                states,
                tokens,
                [LogitsRequest(row, SamplerInput(temperature=0), None) for row in range(3)],
            )
            np.testing.assert_allclose(states, expected, atol=1e-4)
            tokens = [sample.token_id for sample in samples]
            assert tokens == logits.argmax(-1).tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"spec_method": "draft_model"}, "needs a model"),
        ({"ngram_prompt_lookup_max": 3}, 'needs a draft model, or the method "ngram"'),
        ({"speculative_config": {"method": "ngarm"}}, "method: 'ngarm'"),
        (
            {"speculative_config": {"method": "ngram", "num_spec_tokens": 3}},
            "Did you mean 'num_speculative_tokens'",
        ),
        (
            {"speculative_config": {"method": "ngram", "num_speculative_tokens": 0}},
            "num_speculative_tokens: 0",
        ),
        (
            {"speculative_config": {"model": "ngram"}, "speculative_model": "other"},
            "--speculative-model disagrees",
        ),
        (
            {
                "speculative_model": "ngram",
                "ngram_prompt_lookup_min": 5,
                "ngram_prompt_lookup_max": 4,
            },
            "above prompt_lookup_max",
        ),
        ({"speculative_model": "itself", "ngram_prompt_lookup_max": 4}, "does not apply"),
        (
            {"speculative_model": "itself", "speculative_config": {"method": "mlp_speculator"}},
            "is for draft_model",
        ),
        ({"speculative_model": "mlp", "num_speculative_tokens": 5}, "n_predict is 4"),
    ],
)
def test_a_bad_configuration_is_refused_by_name(tiny, drafters, settings, message):
    if (name := settings.get("speculative_model")) in ("itself", "mlp"):
        settings = settings | {"speculative_model": drafters[name]}
    with pytest.raises(ConfigError, match=message):
        LLM(tiny, **settings)


def test_a_drafter_that_does_not_fit_is_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match="another vocabulary"):
        LLM(
            tiny,
            speculative_model=write_checkpoint(tmp_path / "model", tokenizer=write_sentencepiece),
        )
    with pytest.raises(ConfigError, match="emb_dim is 64, and the model needs 72"):
        LLM(tiny, speculative_model=write_mlp(tmp_path, mlp_config(64, VOCAB)))
    with pytest.raises(ModelError, match=r"no use for: .*speculator.emb.3"):
        LLM(
            tiny,
            speculative_model=write_mlp(
                tmp_path, mlp_config(72, VOCAB, n_predict=3), mlp_tensors(mlp_config(72, VOCAB))
            ),
        )
