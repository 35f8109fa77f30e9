"""Finding a checkpoint's vision encoder, and going without one."""

import json
from argparse import ArgumentParser

import numpy as np
import pytest

from samebit import LLM, ConfigError, EngineArgs, InvalidRequestError
from samebit.engine.startup.vision import max_images
from tests.support.answers import answer
from tests.support.drafters import tiny_models_count
from tests.support.vision import PARAMS, chat_of, picture, vision_tensors, write_vision_checkpoint

CHAT = chat_of([picture("a"), "What is it?"])


def fingerprint(folder, **settings):
    with LLM(folder, **settings) as llm:
        return llm.system_fingerprint


def test_the_fingerprint_covers_the_encoder_and_the_processor(vision_models, tmp_path):
    tensors, folder = vision_tensors("idefics3"), vision_models["idefics3"]
    tensors["vision_tower.post_layernorm.bias"][0] += np.float32(1)
    changed = write_vision_checkpoint(tmp_path / "weights", "idefics3", tensors)
    path = write_vision_checkpoint(tmp_path / "colours", "idefics3") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"image_mean": [0, 0, 0]}))
    found = [fingerprint(own) for own in (folder, changed, path.parent)]
    found.append(fingerprint(folder, mm_processor_kwargs={"do_image_splitting": False}))
    assert len({*found}) == 4
    assert fingerprint(folder, limit_mm_per_prompt={"image": 2}) == found[0]


@pytest.mark.parametrize(
    "settings", [{"language_model_only": True}, {"limit_mm_per_prompt": {"image": 0}}]
)
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3"])
def test_text_has_the_same_bits_without_the_encoder(vision_models, name, settings):
    text = chat_of("Hello there")
    with LLM(vision_models[name]) as whole, LLM(vision_models[name], **settings) as llm:
        assert answer(*llm.chat(text, PARAMS)) == answer(*whole.chat(text, PARAMS))
        with pytest.raises(
            InvalidRequestError, match=r"content\[0\] is an image. Images are turned off"
        ):
            llm.chat(CHAT)


def test_a_model_without_an_encoder_refuses_images(llm):
    with pytest.raises(InvalidRequestError, match="reads only text"):
        llm.chat(CHAT)


@pytest.mark.parametrize("fault", ["post_layernorm", "preprocessor_config"])
def test_a_broken_encoder_is_named_and_text_is_still_served(tmp_path, caplog, fault):
    tensors = {name: x for name, x in vision_tensors("idefics3").items() if fault not in name}
    folder = write_vision_checkpoint(tmp_path, "idefics3", tensors)
    (folder / f"{fault}.json").unlink(missing_ok=True)
    with LLM(folder) as llm:
        assert fault in caplog.text and llm.chat(chat_of("a"), PARAMS)
        with pytest.raises(InvalidRequestError, match=fault):
            llm.chat(CHAT)


@pytest.mark.parametrize("quantization", [None, "int8", "int16"])
def test_a_mapped_encoder_gives_the_same_bits(vision_models, quantization, tmp_path, monkeypatch):
    monkeypatch.setenv("SAMEBIT_CACHE_DIR", str(tmp_path))
    found = []
    for mode in ("off", "auto", "auto"):
        settings = {"quantization": quantization, "speculation": False}
        with (
            tiny_models_count(),
            LLM(vision_models["gemma4"], weight_cache=mode, **settings) as llm,
        ):
            found.append((answer(*llm.chat(CHAT, PARAMS)), llm.system_fingerprint))
    assert found == found[:1] * 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mmproj": "mmproj.gguf"}, "is for a GGUF model"),
        ({"limit_mm_per_prompt": {"image": "all"}}, "a count of images"),
        ({"mm_processor_kwargs": {"max_pixels": 5}}, "size or do_image_splitting"),
    ],
)
def test_bad_settings_are_refused(vision_models, settings, message):
    with pytest.raises(ConfigError, match=message):
        LLM(vision_models["idefics3"], **settings)


@pytest.mark.parametrize("line", ["image=4", '{"image": 4, "video": 0}', '{"image": {"count": 4}}'])
def test_each_spelling_of_the_limit(line):
    parsed = EngineArgs.add_cli_args(ArgumentParser()).parse_args(["--limit-mm-per-prompt", line])
    assert max_images(EngineArgs.from_cli_args(parsed)) == 4
