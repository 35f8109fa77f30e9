"""A checkpoint's files and the flags decide how it pools. What samebit lacks is refused."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from samebit import LLM, ConfigError, ModelError, SamplingParams
from samebit.processing.pooling_texts import QWEN3_PAIR_TEMPLATE
from tests.support.answers import same_bits
from tests.support.checkpoints import tiny_tensors, write_checkpoint
from tests.support.ggufs import plain_config, write_gguf
from tests.support.pooling import (
    KINDS,
    LIMIT,
    TEXTS,
    results,
    write_json,
    write_qwen_tokenizer,
)

POOLING, MODEL = "1_Pooling/config.json", "config_sentence_transformers.json"


@pytest.fixture
def edited(pooling_models, tmp_path):
    """Copies a model. A dict is merged into its file, None removes it, and the rest replace it."""

    def copy(kind, files):
        folder = shutil.copytree(pooling_models[kind], tmp_path / "copy", dirs_exist_ok=True)
        for name, given in files.items():
            if given is None:
                (folder / name).unlink()
            elif isinstance(given, dict) and (folder / name).exists():
                write_json(folder / name, json.loads((folder / name).read_text()) | given)
            else:
                write_json(folder / name, given)
        return folder

    return copy


def outcome(folder, **settings):
    with LLM(folder, threads=1, **settings) as llm:
        return results(llm, TEXTS[:2]).tobytes(), llm.system_fingerprint


def modules(*kinds):
    return [
        {"path": str(i or ""), "type": f"sentence_transformers.x.{x}"} for i, x in enumerate(kinds)
    ]


def test_the_fingerprint_covers_the_pooling_however_it_is_spelt(pooling_models, edited):
    mean, cls = outcome(pooling_models["bert"]), outcome(pooling_models["bert, cls"])
    assert mean[0] != cls[0] and mean[1] != cls[1]
    flags = {"pooler_config": {"seq_pooling_type": "CLS", "use_activation": False}}
    older_flags = {
        "task": "embed",
        "override_pooler_config": {"pooling_type": "CLS", "normalize": False},
    }
    assert outcome(pooling_models["bert"], **flags) == cls
    assert outcome(pooling_models["bert"], **older_flags) == cls
    switches = {
        "pooling_mode": [],
        "pooling_mode_cls_token": True,
        "pooling_mode_max_tokens": False,
    }
    assert outcome(edited("bert, cls", {POOLING: switches})) == cls
    assert outcome(edited("bert", {MODEL: {"prompts": {"query": "a"}}}))[1] != mean[1]


def test_what_cannot_change_a_vector_is_accepted(pooling_models):
    unused = {"kv_cache_dtype": "fp8", "speculative_model": "[ngram]", "swap_space": 1}
    assert outcome(pooling_models["bert"], **unused, runner="pooling") == outcome(
        pooling_models["bert"]
    )


def test_older_names_and_the_heads_of_pretraining_change_nothing(pooling_models, edited):
    folder = edited("bert", {"config.json": {"architectures": ["BertForMaskedLM"]}})
    tensors = {
        "bert."
        + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    unused = {
        "cls.predictions.bias": np.ones(3, np.float32),
        "bert.embeddings.position_ids": np.arange(3),
    }
    save_file(tensors | unused, folder / "model.safetensors")
    for settings in ({}, {"quantization": "int8"}):
        assert outcome(folder, **settings) == outcome(pooling_models["bert"], **settings)


def test_the_length_limit_is_the_checkpoints_unless_the_flag_raises_it(edited):
    def limit(kind, files, **settings):
        with LLM(edited(kind, files), **settings) as llm:
            return llm._model.max_model_len

    assert limit("bert", {"sentence_bert_config.json": {"max_seq_length": 77}}) == 77
    assert limit("bert", {"sentence_bert_config.json": None}) == LIMIT
    assert limit("bert", {}, max_model_len=LIMIT + 22) == LIMIT + 22
    with pytest.raises(ConfigError, match=f"limit of {LIMIT + 20}"):
        limit("mpnet", {}, max_model_len=LIMIT + 21)


def test_each_way_to_declare_qwens_reranker_gives_the_same_scores(pooling_models, edited):
    folder = pooling_models["qwen3 reranker"]
    scores, _ = flagged = outcome(folder, convert="classify")
    overrides = {
        "architectures": ["Qwen3ForSequenceClassification"],
        "classifier_from_token": ["no", "yes"],
        "is_original_qwen3_reranker": True,
    }
    assert outcome(folder, runner="pooling", hf_overrides=overrides) == flagged
    with LLM(folder) as llm:
        yes, no = map(llm._model.tokenizer.token_id, ("yes", "no"))
    files = {
        "modules.json": modules("Transformer", "LogitScore"),
        "1/config.json": {"true_token_id": yes, "false_token_id": no},
        "tokenizer_config.json": {"chat_template": QWEN3_PAIR_TEMPLATE},
    }
    declared = edited("qwen3 reranker", files)
    assert outcome(declared)[0] == scores
    with LLM(declared, runner="generate") as llm:
        assert llm.generate("a", SamplingParams(max_tokens=1))[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("keys", "settings"), [({"qwen3.pooling_type": 3}, {}), ({}, {"convert": "classify"})]
)
def test_a_gguf_pools_as_its_folder_does(tmp_path, keys, settings):
    config = plain_config("qwen3")
    given = (config, tiny_tensors(config), write_qwen_tokenizer)
    folder, file = (
        write_checkpoint(tmp_path / "a", *given),
        write_gguf(tmp_path / "a.gguf", *given, keys),
    )
    with LLM(folder, **settings or {"convert": "embed"}) as first, LLM(file, **settings) as second:
        assert same_bits(results(first, TEXTS[:2]), results(second, TEXTS[:2]))


@pytest.mark.parametrize(
    ("kind", "files", "settings", "message"),
    [
        ("bert", {"modules.json": None}, {}, "no modules.json.*--pooler-config"),
        ("bert", {"modules.json": modules("Transformer", "Pooling", "LSTM")}, {}, "LSTM"),
        (
            "bert",
            {"modules.json": [{"path": "", "type": "custom_st.Transformer"}]},
            {},
            "custom_st",
        ),
        ("bert", {"modules.json": [{"path": "../x", "type": "a"}]}, {}, "modules.json.*path"),
        ("bert", {POOLING: None}, {}, "Cannot read.*1_Pooling"),
        ("bert", {POOLING: {"pooling_mode": "weightedmean"}}, {}, "weightedmean"),
        ("bert", {POOLING: {"pooling_mode": ["cls", "mean"]}}, {}, "cls and mean"),
        (
            "bert",
            {POOLING: {"include_prompt": False}, MODEL: {"prompts": {"a": "b"}}},
            {},
            "include_prompt",
        ),
        ("bert", {MODEL: {"default_prompt_name": "x"}}, {}, "prompts lacks 'x'"),
        ("bert", {"sentence_bert_config.json": {"query_length": 8}}, {}, "query_length"),
        ("bert", {"config.json": {"position_embedding_type": "alibi"}}, {}, "alibi"),
        ("bert", {"config.json": {"hidden_act": "relu"}}, {}, "hidden_act"),
        (
            "bert",
            {"config.json": {"architectures": ["BertForTokenClassification"]}},
            {},
            "ForToken",
        ),
        ("bert", {}, {"runner": "generate"}, "cannot generate"),
        ("bert", {}, {"convert": "classify"}, "no classifier"),
        ("bert", {}, {"runner": "generate", "task": "embed"}, "different tasks"),
        ("bert", {}, {"pooler_config": {"pooling_type": "ALL"}}, "--pooler-config.*ALL"),
        ("bert", {}, {"pooler_config": {"dimensions": 73}}, "outputs have 72"),
        ("bert", {}, {"enable_lora": True}, "--enable-lora needs"),
        ("bert", {}, {"device": "cuda"}, "cuda lacks embedding"),
        ("bert reranker", {"config.json": {"id2label": {"0": "a", "1": "b"}}}, {}, "2 labels"),
        (
            "bert reranker",
            {"config.json": {"sbert_ce_default_activation_function": "a.Tanh"}},
            {},
            "Tanh",
        ),
        ("qwen3", {POOLING: {"pooling_mode": "mean"}}, {}, "last token.*mean"),
        (
            "qwen3 reranker",
            {"config.json": {"classifier_from_token": ["no", "maybe"]}},
            {},
            "maybe",
        ),
    ],
)
def test_what_samebit_lacks_is_refused_by_name(edited, kind, files, settings, message):
    with pytest.raises((ModelError, ConfigError), match=message):
        LLM(edited(kind, files), **KINDS[kind][1] | settings)
