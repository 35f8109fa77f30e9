"""Models that read images, against transformers and its Pillow processors."""

import io

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFont
from safetensors.numpy import load_file, save_file

from samebit import LLM, ModelError, SamplingParams
from tests.support.llama_cpp import convert
from tests.support.random_models import randomized
from tests.support.servers import server_thread
from tests.support.vision import (
    DESIGNS,
    VISION_MODELS,
    chat_of,
    encoded,
    picture,
    resized_across_first,
    vision_config,
    write_processor,
)

pytestmark = pytest.mark.reference

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGES = [picture("wide"), picture("tall", 30, 75), picture("small", 5, 3)]
CHAT = chat_of(
    ["Compare", *IMAGES[:2], "them, the one and the other."], "No.", [IMAGES[2], "And it?"]
)
PROCESSORS = {
    "idefics3": "Idefics3",
    "smolvlm": "SmolVLM",
    **dict.fromkeys(("qwen3_vl", "qwen3_5", "qwen3_5_moe"), "Qwen2VL"),
    "gemma3": "Gemma3",
    "gemma4": "Gemma4",
}


@pytest.fixture
def across_first(monkeypatch):
    """Random weights are thrown by the rounding of a few pixels, which a trained model is not."""
    monkeypatch.setattr(Image.Image, "resize", resized_across_first)


def processor_of(name):
    import transformers

    wrapper, _, _, (_, _, settings) = VISION_MODELS[name]
    return getattr(transformers, f"{PROCESSORS[wrapper]}ImageProcessorPil")(**settings)


def saved(name, folder, **text_changes):
    from transformers import AutoConfig, AutoModelForImageTextToText

    config = vision_config(name, **text_changes)
    family = config["text_config"]["model_type"]
    model = randomized(AutoModelForImageTextToText, AutoConfig.for_model(**config), family)
    model.save_pretrained(folder)
    processor_of(name).save_pretrained(write_processor(folder, name))
    return model


def scored(source, chat=CHAT, **settings):
    with LLM(source, **settings) as llm:
        (output,) = llm.chat(chat, SamplingParams(max_tokens=0, prompt_logprobs=0))
    ids = output.prompt_token_ids
    pairs = zip(ids[1:], output.prompt_logprobs[1:], strict=True)
    return ids, np.array([entry[i].logprob for i, entry in pairs])


def reference(name, model, ids, images=IMAGES):
    import torch

    given = processor_of(name)(
        [images] if "3" in name[-1] or name == "smolvlm" else images, return_tensors="pt"
    )
    inputs = {key: value for key, value in given.items() if not key.startswith("num_")}
    tokens = torch.tensor([ids])
    if name not in ("idefics3", "smolvlm"):
        key = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
        inputs[key] = (tokens == model.config.image_token_id).long()
    with torch.no_grad():
        logits = model(tokens, **inputs).logits[0, :-1]
    return logits.log_softmax(-1)[range(len(ids) - 1), ids[1:]].numpy()


@pytest.mark.parametrize("name", VISION_MODELS)
def test_each_family_matches_and_depends_on_its_pictures(name, tmp_path, across_first):
    model = saved(name, tmp_path)
    ids, ours = scored(tmp_path)
    # The median passes over the few places where a router has a near-tie.
    average = np.median if getattr(model.config.text_config, "num_experts", 0) else np.mean
    print(
        f"|logprob difference|: {(found := average(abs(ours - reference(name, model, ids)))):.5f}"
    )
    assert found < 0.002
    mirrored = [own.transpose(Image.Transpose.FLIP_LEFT_RIGHT) for own in IMAGES]
    assert average(abs(ours - reference(name, model, ids, mirrored))) > 0.02


@pytest.mark.parametrize("name", ["idefics3", "qwen3_vl", "gemma3", "gemma4"])
def test_the_tiles_are_those_of_the_reference_processor(name, vision_models, across_first):
    from samebit.processing.images.processor import GivenImage

    sizes = [(1, 1), (199, 1), (2, 150), (24, 24), (47, 49), (48, 25), (100, 51), (333, 500)]
    with LLM(vision_models[name]) as llm:
        processor = llm._model.images
    for image in (picture("a", *size) for size in sizes):
        (ours,) = processor.process([GivenImage("image", image)], None, 2**20)
        plain = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last"}
        given = processor_of(name)([image], **plain)
        values = np.asarray(given["pixel_values"]).reshape(-1)
        pixels = np.concatenate([span.tile.pixels.reshape(-1) for span in ours.spans])
        # Each lays the values out in its own order. Qwen has them twice, and Gemma 4 pads with 0.
        theirs = np.bincount(values.astype(int), minlength=256) // (2 if name == "qwen3_vl" else 1)
        assert theirs[1:].tolist() == np.bincount(pixels, minlength=256)[1:].tolist(), image.size


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    root, tokens = tmp_path_factory.mktemp("mmproj"), {"vocab_size": 281}
    stated = {  # a GGUF cannot state the tiny configs' values of these
        "gemma3": {
            "sliding_window_pattern": 6,
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 20,
        },
        "idefics3": {"architectures": ["LlamaForCausalLM"]},
        "gemma4": {"vocab_size_per_layer_input": 281},
    }
    for name in DESIGNS:
        saved(name, root / name, **tokens, **stated.get(name, {}))
    for path in root.glob("gemma*/*config.json"):  # it also takes Gemma 4's pooling to be 3
        text = path.read_text().replace('"pooling_kernel_size": 2', '"pooling_kernel_size": 3')
        path.write_text(text.replace('"size": {', '"image_seq_length": 36, "size": {'))
    tensors = load_file(path := root / "gemma3" / "model.safetensors")  # to the published names
    save_file(
        {
            name.replace("vision_tower.", "vision_tower.vision_model."): x
            for name, x in tensors.items()
        },
        path,
    )
    convert([root / name for name in DESIGNS], "ALL_F32", with_mmproj=True)
    return root


@pytest.mark.xdist_group("mmproj")
@pytest.mark.parametrize("name", DESIGNS)
def test_a_gguf_with_its_mmproj_matches_its_checkpoint(converted, name):
    folder, options = converted / name, {"gemma4": {"max_soft_tokens": 70}}.get(name[:6])
    if name.startswith("qwen"):
        options = {"min_pixels": 256, "max_pixels": 3000}
    settings = {"mmproj": folder / "mmproj.gguf", "mm_processor_kwargs": options}
    (ids, theirs), (own_ids, ours) = scored(folder), scored(folder / "model.gguf", **settings)
    assert own_ids == ids and abs(ours - theirs).mean() < 0.002


@pytest.mark.xdist_group("mmproj")
def test_another_models_mmproj_is_refused(converted):
    with pytest.raises(ModelError, match="vision encoder of another model"):
        LLM(converted / "gemma3" / "model.gguf", mmproj=converted / "idefics3" / "mmproj.gguf")


def drawn():
    draw = ImageDraw.Draw(image := Image.new("RGB", (640, 300), "white"))
    draw.ellipse((220, 20, 420, 220), fill="red")
    draw.text((110, 235), "The ferry leaves at nine", fill="black", font=ImageFont.load_default(40))
    return image


def test_the_real_smolvlm_describes_reads_and_matches_transformers():
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    photo, size = encoded(drawn(), "JPEG", quality=90), {"size": {"longest_edge": 1024}}
    with server_thread(SMOLVLM, mm_processor_kwargs=size) as server:
        described, read = (
            server.openai.chat.completions.create(
                model="tiny",
                messages=chat_of([photo, question]),
                temperature=0,
                max_tokens=48,
                logprobs=True,
                extra_body={"return_token_ids": True},
            )
            for question in ("Describe this image in detail.", "What does the text say?")
        )
    assert {"red", "circle"} <= {*described.choices[0].message.content.replace(".", " ").split()}
    assert "ferry leaves at nine" in read.choices[0].message.content.lower()
    assert read.usage.prompt_tokens_details.cached_tokens > 180

    processor = AutoProcessor.from_pretrained(SMOLVLM, backend="pil", **size)
    content = [{"type": "image"}, {"type": "text", "text": "Describe this image in detail."}]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs = processor(text=text, images=[Image.open(io.BytesIO(photo))], return_tensors="pt")
    assert inputs["input_ids"][0].tolist() == described.prompt_token_ids
    ids = described.choices[0].token_ids
    model = AutoModelForImageTextToText.from_pretrained(SMOLVLM, dtype=torch.float32)
    with torch.no_grad():
        tokens = torch.tensor([described.prompt_token_ids + ids[:-1]])
        logits = model(tokens, pixel_values=inputs["pixel_values"]).logits[0, -len(ids) :]
    theirs = logits.log_softmax(-1)[range(len(ids)), ids].numpy()
    ours = [token.logprob for token in described.choices[0].logprobs.content]
    print(f"mean |logprob difference|: {(found := abs(ours - theirs).mean()):.5f}")
    assert found < 0.005
