"""Tiny checkpoints with a vision encoder, and pictures to show them."""

import base64
import io
import json

import ml_dtypes
import numpy as np
from PIL import Image
from tokenizers import Tokenizer

from samebit import SamplingParams
from samebit.models.vision.towers import TOWERS
from tests.support.checkpoints import BASE, numbers, tiny_values, write_checkpoint
from tests.support.families import LATER_FAMILIES
from tests.support.tokenizers import write_byte_level
from tests.support.unloaded import ShapeList, tensor_shapes

MARKERS = (
    *("<image>", "<fake_token_around_image>", "<global-img>"),
    *("<|vision_start|>", "<|image_pad|>", "<|vision_end|>"),
    *("<start_of_image>", "<image_soft_token>", "<end_of_image>"),
    *("<|image|>", "<|image>", "<image|>"),
)
MARKER_IDS = {marker: 269 + index for index, marker in enumerate(MARKERS)}
_TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{{ 'MARK' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.5, 0.3, 0.4]}
_SIZES = {"hidden_size": 40, "intermediate_size": 51, "patch_size": 4}
_LAYERS = _SIZES | {"num_hidden_layers": 2, "num_attention_heads": 2}

# A wrapper's mark for an image, its config less the text model, and its image processor's config.
_IDEFICS = (
    "<image>",
    {
        "scale_factor": 2,
        "image_token_id": MARKER_IDS["<image>"],
        "vision_config": _LAYERS | {"image_size": 24},
    },
    _COLOURS | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 24}},
)
_QWEN = (
    "<|vision_start|><|image_pad|><|vision_end|>",
    {
        "image_token_id": MARKER_IDS["<|image_pad|>"],
        "vision_start_token_id": MARKER_IDS["<|vision_start|>"],
        "vision_config": _SIZES
        | {"depth": 3, "num_heads": 2, "out_hidden_size": 72, "num_position_embeddings": 36}
        | {"deepstack_visual_indexes": [0, 1]},
    },
    _COLOURS | {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3000}},
)
_GEMMA3 = (
    "<start_of_image>",
    {
        "mm_tokens_per_image": 36,
        "image_token_index": MARKER_IDS["<image_soft_token>"],
        "vision_config": _LAYERS | {"image_size": 48, "patch_size": 2, "vision_use_head": False},
    },
    _COLOURS | {"size": {"height": 48, "width": 48}},
)
_GEMMA4_VISION = _LAYERS | {"num_key_value_heads": 2, "head_dim": 24, "pooling_kernel_size": 2}
_GEMMA4_VISION |= {"position_embedding_size": 2240}


def _gemma4(**changes):
    outer = {"image_token_id": MARKER_IDS["<|image|>"], "vision_config": _GEMMA4_VISION | changes}
    return "<|image|>", outer, {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}


def _grid_rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_interleaved": True}
    return {"rope_parameters": rope | {"mrope_section": [*sections]}}


_TWO_WAY = {"use_bidirectional_attention": "vision", "hidden_size_per_layer_input": 0}
# Each wrapper, its text model's type and settings, and one of the above.
VISION_MODELS = {
    "idefics3": ("idefics3", "llama", {}, _IDEFICS),
    "smolvlm": ("smolvlm", "llama", {}, _IDEFICS),
    "qwen3_vl": (
        "qwen3_vl",
        "qwen3_vl_text",
        _grid_rope(4, 3, 3) | {"num_hidden_layers": 3},
        _QWEN,
    ),
    "qwen3_5": ("qwen3_5", "qwen3_5_text", _grid_rope(2, 2, 1), _QWEN),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen3_5_moe_text", _grid_rope(2, 2, 1), _QWEN),
    "gemma3": ("gemma3", "gemma3_text", {}, _GEMMA3),
    "gemma4": ("gemma4", "gemma4_text", {}, _gemma4(use_clipped_linears=True)),
    "gemma4, two-way": ("gemma4", "gemma4_text", _TWO_WAY, _gemma4(standardize=True)),
}
DESIGNS = ("idefics3", "qwen3_vl", "qwen3_5", "gemma3", "gemma4", "gemma4, two-way")
PARAMS = SamplingParams(seed=1, logprobs=2, max_tokens=12, ignore_eos=True)


def vision_config(name, **text_changes):
    wrapper, family, changes, (_, outer, _) = VISION_MODELS[name]
    text = BASE | LATER_FAMILIES.get(family, {}) | {"max_position_embeddings": 2048} | changes
    text |= {"model_type": family} | text_changes
    tied = {"tie_word_embeddings": text.get("tie_word_embeddings", False)}
    return json.loads(json.dumps({"model_type": wrapper, "text_config": text} | outer | tied))


def write_processor(folder, name):
    """Writes the tokenizer, the chat template and the image processor's config."""
    mark, _, processor = VISION_MODELS[name][3]
    write_byte_level(folder)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([*MARKERS])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text(_TEMPLATE.replace("MARK", mark))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder


def vision_tensors(name):
    config, weights = vision_config(name), ShapeList()
    tower = TOWERS[config["model_type"]]
    fields = tower.config_class.fields_in(config, VISION_MODELS[name][3][2])
    tower(tower.config_class(**fields), weights, BASE["hidden_size"])
    shapes = tensor_shapes(config["text_config"]) | {
        own.replace("vision.", "vision_tower.").replace("projector.", "connector."): shape
        for own, shape in weights.shapes.items()
    }
    limits = {"_min": -2.0, "_max": 1.5}
    return {
        own: (
            tiny_values(own, shape) / 8 + limits[own[-4:]]
            if own[-4:] in limits
            else tiny_values(own, shape)
        ).astype(ml_dtypes.bfloat16)
        for own, shape in shapes.items()
    }


def write_vision_checkpoint(folder, name, tensors=None):
    tensors = vision_tensors(name) if tensors is None else tensors
    return write_checkpoint(
        folder, vision_config(name), tensors, lambda _: write_processor(folder, name)
    )


def picture(label, width=61, height=43):
    """Coloured blocks with some noise, so that resizing leaves something to see."""
    blocks = (
        numbers(f"{label} blocks", height // 8 + 1, width // 8 + 1, 3).repeat(8, 0).repeat(8, 1)
    )
    pixels = 128 + 100 * blocks[:height, :width] + 27 * numbers(label, height, width, 3)
    return Image.fromarray(pixels.astype(np.uint8))


def with_one_pixel_changed(image):
    pixels = np.array(image)
    pixels[-1, -1, 2] ^= 1
    return Image.fromarray(pixels)


def resized_across_first(image, size, resample, reducing_gap=None, resize=Image.Image.resize):
    """Pillow always had this order. Its newer versions start down if that shrinks far more."""
    return resize(resize(image, (size[0], image.height), resample), size, resample)


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else encoded(image)
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def part_of(given):
    if isinstance(given, str):
        return {"type": "text", "text": given}
    return {"type": "image_url", "image_url": {"url": data_url(given)}}


def chat_of(*turns):
    """The turns alternate. One with images is a list of them and of texts."""
    contents = (own if isinstance(own, str) else [*map(part_of, own)] for own in turns)
    return [{"role": ("user", "assistant")[i % 2], "content": c} for i, c in enumerate(contents)]


def image_chats():
    """They share pictures and prefixes, and have pictures first, last and side by side."""
    wide, tall, small = picture("wide"), picture("tall", 30, 75), picture("small", 5, 3)
    opening = ["Here is the first picture of the two, at the harbour: ", wide, " What is in it?"]
    return [
        chat_of(opening),
        chat_of(opening, "A boat, a boat and a boat.", ["And in these?", tall, small]),
        chat_of([tall, wide, "Which is wider? Which is wider? Which is"]),
        chat_of("There is no picture here."),
    ]
