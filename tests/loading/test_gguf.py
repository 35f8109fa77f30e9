"""A GGUF file gives the same answers as its source checkpoint, and a bad one is refused."""

import os
import struct

import gguf
import numpy as np
import psutil
import pytest

from samebit import LLM, ConfigError, ModelError, SamplingParams
from samebit.loading import checkpoint
from samebit.loading.gguf.names import choose
from samebit.loading.model_config import parse_config
from samebit.loading.sources import find_model, settings_of
from samebit.loading.weights import WeightLoader
from tests.support.answers import PROSE, SMOL, alone, answer, few_requests
from tests.support.checkpoints import (
    FAMILIES,
    YARN_ROPE,
    numbers,
    tiny_config,
    tiny_tensors,
    write_checkpoint,
)
from tests.support.ggufs import WIDE, mixed_tensors, plain_config, write_gguf
from tests.support.http import HELLO
from tests.support.real import smol, write_like_smol
from tests.support.tokenizers import CHATML, write_sentencepiece

SEEDED = SamplingParams(seed=1, max_tokens=8, logprobs=2, prompt_logprobs=1)
PINNED = "samebit-f32-v1-bfdd1e86001377d1"  # users store fingerprints, so this never changes


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def fingerprint(model, **settings):
    with LLM(model, **settings) as llm:
        return llm.system_fingerprint


def chat(model, params=SEEDED, **settings):
    with LLM(model, **settings) as llm:
        (output,) = llm.chat(HELLO, params)
        return output.prompt_token_ids, answer(output)


@pytest.mark.parametrize(
    "config",
    [
        *map(plain_config, FAMILIES),
        plain_config(rope_scaling={"rope_type": "linear", "factor": 2.1}, rms_norm_eps=1e-5),
        plain_config(rope_scaling=YARN_ROPE, rope_theta=500000, tie_word_embeddings=False),
    ],
)
def test_a_file_of_16_bits_gives_the_bits_of_its_folder(tmp_path, path, config):
    folder = write_checkpoint(tmp_path / "folder", config)
    assert alone(write_gguf(path, config), few_requests()) == alone(folder, few_requests())
    assert chat(path) == chat(folder)


def test_llamas_biases_and_heads_that_span_slabs_are_put_back_in_order(tmp_path, path, monkeypatch):
    monkeypatch.setattr(checkpoint, "SLAB_BYTES", 1)  # so 64 rows, and a head has 20
    config = plain_config(attention_bias=True, mlp_bias=True)
    tensors = tiny_tensors(config)
    for name in [name for name in tensors if "_proj" in name]:
        tensors[name.replace("weight", "bias")] = numbers(name, len(tensors[name]))
    folder = write_checkpoint(tmp_path / "folder", config, tensors)
    assert chat(write_gguf(path, config, tensors)) == chat(folder)


def test_quantized_rows_are_put_back_in_order(path):
    config = plain_config(**WIDE)
    tensors = mixed_tensors(config)
    found = find_model(str(write_gguf(path, config, tensors))).read_tensors(parse_config(config))
    assert found.keys() == tensors.keys()
    for name, stored in tensors.items():
        if isinstance(stored, tuple):
            data = b"".join(slab.tobytes() for _, slab in found[name].slabs())
            assert (data, found[name].dtype) == (stored[0].tobytes(), stored[1])


def test_llama_3s_divisors_give_its_frequencies(tiny, path):
    scaled = settings_of(find_model(str(tiny)), {}).config.rotary.turns
    plain = settings_of(find_model(str(tiny)), {"rope_scaling": None}).config.rotary.turns
    divisors = {"rope_freqs.weight": np.divide(plain, scaled)}
    write_gguf(path, tensors=tiny_tensors(tiny_config()) | divisors)
    found = settings_of(find_model(str(path)), {}).config.rotary.turns
    assert scaled != plain and found == pytest.approx(scaled, rel=1e-7)
    assert chat(path) != chat(path, hf_overrides={"rope_scaling": None})


@pytest.mark.slow
def test_smol_gives_the_ids_and_bits_of_its_folder(path):
    config, tensors = smol()
    copy_tokenizer = lambda folder: write_like_smol(folder, config, {})  # noqa: E731
    write_gguf(path, config, tensors, copy_tokenizer, {"tokenizer.ggml.pre": "smollm"})
    text, found = PROSE + "a   12\n\n 7 ½ 潮🌊<|im_end|> I'll\t<repo_name>", []
    for model in (path, SMOL):
        with LLM(model) as llm:
            (output,) = llm.chat(HELLO, SEEDED)
            found.append((llm.generate(text, SEEDED)[0].prompt_token_ids, answer(output)))
    assert found[0] == found[1]


def test_the_fingerprint_depends_on_content_alone(tmp_path, path):
    inert = {"general.name": "other", "general.file_type": 7, "llama.expert_count": 0}
    backwards = dict(reversed(tiny_tensors(plain_config()).items()))
    same = [
        write_gguf(path),
        write_gguf(tmp_path / "named/other.gguf", tensors=backwards, keys=inert),
        write_gguf(tmp_path / "split/a.gguf", split_max_tensors=7),
        tmp_path / "split/a-00002-of-00003.gguf",
        write_gguf(tmp_path / "bare/a.gguf", split_max_tensors=9, small_first_shard=True),
        write_gguf(tmp_path / "blob.gguf").rename(tmp_path / "sha256-0"),
        write_gguf(tmp_path / "tags/a-Q4_0.gguf").parent,
        f"{tmp_path}/tags:q4_0",
    ]
    assert {*map(fingerprint, same), fingerprint(path, quantization="gguf")} == {PINNED}


def test_all_that_changes_an_answer_changes_the_fingerprint(tmp_path):
    changes = [
        {},
        {"llama.rope.freq_base": 500.0},
        {"tokenizer.ggml.pre": "smollm"},
        {"tokenizer.ggml.merges": ["h e"]},
        {"tokenizer.ggml.add_bos_token": True},
        {"tokenizer.ggml.eot_token_id": 9},
        {"tokenizer.ggml.suppress_tokens": [9]},
        {"tokenizer.chat_template": f"{CHATML}!"},
        {"tokenizer.chat_template.tool_use": CHATML},
        {"general.sampling.temp": 0.6},
    ]
    files = [write_gguf(tmp_path / f"{i}.gguf", keys=keys) for i, keys in enumerate(changes)]
    assert len({*map(fingerprint, files)}) == len(changes)


def test_sampling_defaults_and_stop_tokens_come_from_the_file(path):
    sampling = {"temp": 0.6, "top_p": 0.95, "top_k": 20, "penalty_repeat": 1.1, "mirostat": 0}
    keys = {f"general.sampling.{key}": value for key, value in sampling.items()}
    settings = settings_of(find_model(str(write_gguf(path, plain_config("qwen2"), keys=keys))), {})
    expected = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "repetition_penalty": 1.1}
    assert (settings.sampling_defaults, settings.eos_token_ids) == (expected, {0, 2})


def test_flags_replace_what_the_file_holds_and_what_is_refused(tmp_path, path):
    folder = write_checkpoint(
        tmp_path / "folder", plain_config("mistral"), tokenizer=write_sentencepiece
    )
    keys = {
        "tokenizer.ggml.pre": "new",
        "general.sampling.mirostat": 2,
        "llama.trained_by": "us",
        "llama.attention.sliding_window": None,
        "llama.rope.scaling.type": "longrope",
    }
    unset = {"llama.trained_by": None, "rope_scaling": None}
    settings = {
        "generation_config": "vllm",
        "hf_overrides": unset | {"model_type": "mistral", "sliding_window": 37},
    }
    write_gguf(path, plain_config("mistral"), keys=keys)
    assert chat(path, tokenizer=folder, **settings) == chat(folder)
    other = write_gguf(tmp_path / "pieces.gguf", tokenizer=write_sentencepiece)
    assert chat(path, tokenizer=other, chat_template=CHATML, **settings) == chat(
        folder, chat_template=CHATML
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"general.architecture": "mamba"},
            "'mamba'. samebit implements .*llama, phi3, qwen2, qwen3",
        ),
        ({"general.type": "adapter"}, "general.type is 'adapter'"),
        ({"general.quantization_version": 1}, "quantization_version is 1"),
        ({"llama.block_count": None}, "lacks llama.block_count"),
        ({"llama.block_count": 1}, "no use for: 'model.layers.1"),
        ({"llama.block_count": 2**30}, "lacks the tensor model.layers.2"),
        ({"llama.attention.head_count": [6, 6]}, r"head_count is \[6, 6\]"),
        ({"llama.expert_count": 8}, "lacks llama.expert_used_count"),
        ({"llama.expert_group_count": 8}, "'llama.expert_group_count'.*--hf-overrides"),
        ({"llama.rope.dimension_count": 10}, "'llama.rope.dimension_count'"),
        ({"llama.attention.causal": False}, "'llama.attention.causal'"),
        ({"llama.rope.scaling.type": "longrope"}, "'longrope'"),
        (
            {"llama.rope.scaling.type": "yarn", "llama.rope.scaling.yarn_attn_factor": 0.9},
            "yarn_attn_factor is 0.9.*--hf-overrides",
        ),
        (
            {
                "llama.attention.sliding_window": 9,
                "llama.attention.sliding_window_pattern": [False],
            },
            "'llama.attention.sliding_window'",
        ),
        ({"general.sampling.mirostat": 2}, "mirostat.*--generation-config vllm"),
        (
            {"general.sampling.penalty_repeat": 1.1, "general.sampling.penalty_last_n": 64},
            "penalty_last_n",
        ),
        ({"general.sampling.top_p": 7.0}, "top_p"),
        ({"tokenizer.ggml.model": "bert"}, "'bert'.*--tokenizer"),
        ({"tokenizer.ggml.pre": "new"}, "'new'.*--tokenizer"),
        ({"tokenizer.ggml.pre": None}, "pre is None.*--tokenizer"),
        ({"tokenizer.ggml.merges": ["q z"]}, "merge 'q z'"),
        ({"tokenizer.ggml.token_type": [1]}, "token_type"),
        ({"tokenizer.ggml.normalizer.lowercase": True}, "lowercase.*--tokenizer"),
        ({"split.count": 3}, "model-00001-of-00003.gguf"),
    ],
)
def test_metadata_that_is_not_implemented_is_refused_by_name(path, keys, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(path, keys=keys))


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("blk.0.new.weight", np.ones(3), "no use for: 'blk.0.new.weight'"),
        ("output.bias", np.ones(3), "no use for: 'lm_head.bias'"),
        ("rope_freqs.weight", np.ones(3), "one divisor for each pair"),
        ("rope_freqs.weight", np.zeros(10), "divisors"),
        ("output.weight", (np.ones((1, 66), np.uint8), "IQ2_XXS"), "type IQ2_XXS.*Q4_K_M"),
    ],
)
def test_a_tensor_that_is_not_implemented_is_refused_by_name(path, name, tensor, message):
    with pytest.raises(ModelError, match=message):
        LLM(write_gguf(path, tensors=tiny_tensors(plain_config()) | {name: tensor}))


def test_a_file_that_is_cut_anywhere_is_refused(path):
    reader = gguf.GGUFReader(write_gguf(path))
    start, end = reader.data_offset, reader.tensors[-1].data_offset + reader.tensors[-1].n_bytes
    del reader
    for size in [end - 1, start, *range(start - 1, 40, -97), *range(40, -1, -1)]:
        os.truncate(path, size)
        with pytest.raises(ModelError, match="truncated" if size > 3 else "not a GGUF"):
            find_model(str(path)).read_tensors(20)


def text(value):
    return struct.pack("<Q", len(value)) + value


def header(tensors, keys, *rest, version=3):
    return b"".join([b"GGUF", struct.pack("<IQQ", version, tensors, keys), *rest])


def entry(name, width=8, kind=0, offset=0):
    return text(name) + struct.pack("<IQIQ", 1, width, kind, offset)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs", "not a GGUF"),
        (header(0, 0, version=1), "of version 1"),
        (header(0, 0, version=3 << 24), "big-endian"),
        (header(2**63, 0), "tensors, over 65536"),
        (header(0, 2**63), "keys, over 65536"),
        (header(0, 1, struct.pack("<Q", 2**62)), "bytes, over 67108864"),
        (header(0, 1, text(b"a"), struct.pack("<IIQ", 9, 8, 2**40)), "items, over 2097152"),
        (header(0, 1, text(b"a"), struct.pack("<IIQ", 9, 9, 1)), "a value of type 9"),
        (header(0, 1, text(b"\xff")), "not UTF-8"),
        (header(0, 2), "'' twice"),
        (header(0, 1, text(b"general.alignment"), struct.pack("<II", 4, 0)), "no power of two"),
        (header(1, 0, text(b"a"), struct.pack("<I", 2**31)), "dimensions"),
        (header(1, 0, entry(b"a", kind=999)), "type number 999"),
        (header(1, 0, entry(b"a", kind=2)), r"shape \[8\]"),
        (header(1, 0, entry(b"a", width=0)), r"shape \[0\]"),
        (header(1, 0, entry(b"a", width=2**63)), "truncated"),
        (header(1, 0, entry(b"a", offset=4)), "not aligned"),
        (header(2, 0, entry(b"a"), entry(b"b")), "overlaps"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_corrupt_header_is_refused(path, data, message):
    path.write_bytes(data + bytes(200))
    with pytest.raises(ModelError, match=message):
        LLM(path)


def test_a_part_that_is_missing_or_of_another_split_is_refused(tmp_path, path):
    first = write_gguf(path, split_max_tensors=7)
    write_gguf(tmp_path / "other/model.gguf", split_max_tensors=8)
    (last := tmp_path / "model-00003-of-00003.gguf").unlink()
    with pytest.raises(ModelError, match=f"no file .*{last.name}"):
        LLM(first)
    (tmp_path / "other" / last.name).rename(last)
    with pytest.raises(ModelError, match="18 tensors, and should have 20"):
        LLM(first)


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing", "no file"), ("a\0", "neither a path"), ("a" * 300, "Cannot read|no file")],
    ids=["missing", "nul", "long"],
)
def test_a_name_of_no_file_is_refused(tmp_path, name, message):
    with pytest.raises(ModelError, match=message):
        LLM(tmp_path / f"{name}.gguf")


def test_settings_that_do_not_fit_the_kind_of_model_are_refused(tiny, path):
    with pytest.raises(ConfigError, match="needs a GGUF"):
        LLM(tiny, quantization="gguf")
    with pytest.raises(ConfigError, match="is a file"):
        LLM(write_gguf(path), revision="main")


def test_each_file_is_open_once_and_one_that_changes_is_refused(tmp_path, path, monkeypatch):
    first, read, seen = write_gguf(path, split_max_tensors=10), WeightLoader.read, []
    parts = sorted(map(str, tmp_path.iterdir()))

    def open_parts():
        return sorted(file.path for file in psutil.Process().open_files() if file.path in parts)

    def touching(loader, threads):
        seen.extend(open_parts())
        os.utime(parts[1])
        return read(loader, threads)

    monkeypatch.setattr(WeightLoader, "read", touching)
    with pytest.raises(ModelError, match=r"00002\.gguf changed while"):
        LLM(first)
    assert (seen, open_parts()) == (parts, [])


FILES = [
    *("m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.imatrix.gguf", "README.md"),
    *("m-Q4_0.gguf", "m-Q4_0_4_4.gguf", "m.q4_k_m.gguf", "m-UD-Q4_K_M.gguf", "m-UD-Q4_K_XL.gguf"),
    *("Q8_0/m-Q8_0-00002-of-00002.gguf", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    *("m-Q6_K-00001-of-00002.gguf", "m-Q6_K.gguf", "a-Q2_K.gguf", "b-Q2_K.gguf"),
]


@pytest.mark.parametrize(
    ("tag", "expected"),
    [
        (None, ["m.q4_k_m.gguf"]),
        ("f16", ["m-F16.gguf"]),
        ("Q4_0", ["m-Q4_0.gguf"]),
        ("Q4_K_XL", ["m-UD-Q4_K_XL.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q8_0", ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]),
        ("Q6_K", ["m-Q6_K.gguf"]),
        ("b-Q2_K.gguf", ["b-Q2_K.gguf"]),
    ],
)
def test_a_tag_chooses_one_model(tag, expected):
    assert choose("org/m", FILES, tag) == expected


@pytest.mark.parametrize(
    ("tag", "message"), [("Q4_K", "no GGUF file tagged.*m-F16"), ("Q2_K", "several.*a-Q2_K.*b-Q2")]
)
def test_a_tag_that_fits_none_or_several_is_refused_with_the_choices(tag, message):
    with pytest.raises(ModelError, match=message):
        choose("org/m", FILES, tag)
