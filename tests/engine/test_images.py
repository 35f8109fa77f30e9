"""Prompts with images: their bits, and what the caches keep of them."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

from samebit import LLM, InvalidRequestError, SamplingParams
from samebit.engine.images import ImageFeatures
from samebit.runner import encoder
from tests.support.answers import answer, digest, internals
from tests.support.drafters import eager_drafting, ready, tiny_models_count
from tests.support.pinned import WITH_IMAGES
from tests.support.vision import (
    DESIGNS,
    MARKER_IDS,
    PARAMS,
    chat_of,
    data_url,
    encoded,
    image_chats,
    picture,
    with_one_pixel_changed,
    write_vision_checkpoint,
)

CHATS = image_chats()


def counts(llm):
    return internals(llm).scheduler.counts


def answers(llm, chats=CHATS, params=PARAMS):
    return [*map(answer, llm.chat(chats, params))]


@pytest.fixture(scope="module", params=DESIGNS)
def design(request):
    return request.param


@pytest.fixture(scope="module")
def model(vision_models, design):
    return vision_models[design]


@pytest.fixture(scope="module")
def expected(model):
    settings = {"speculation": False, "enable_prefix_caching": False, "threads": 1}
    with LLM(model, max_num_batched_tokens=2048, **settings) as llm:
        return [answers(llm, [chat])[0] for chat in CHATS]


@pytest.fixture
def idefics(vision_models):
    with LLM(vision_models["idefics3"]) as llm:
        yield llm


def test_every_kernel_set_gives_the_pinned_bits(model, design, expected, kernel_set, monkeypatch):
    monkeypatch.setenv("SAMEBIT_ISA", kernel_set)
    with LLM(model, threads=3) as llm:
        assert answers(llm) == expected
    assert digest(expected) == WITH_IMAGES[design]


def test_a_warm_cache_skips_the_encoder_and_a_second_question_the_prefill(model, expected):
    with LLM(model) as llm:
        assert answers(llm) == expected
        tiles = counts(llm).encoded_tiles
        assert answers(llm) == expected
        assert counts(llm).encoded_tiles == tiles > 0
        first, second = (
            llm.chat(chat_of([picture("new"), text * 600]), PARAMS)[0] for text in "?!"
        )
        assert first.num_cached_tokens <= 16
        assert (
            0
            <= first.prompt_token_ids.index(*llm.get_tokenizer().encode("?"))
            - second.num_cached_tokens
            < 16 + 4
        )


@pytest.mark.parametrize("step", [1, 7, 33])
def test_chunks_of_any_size_give_the_same_bits(model, expected, step):
    with (
        mock.patch.object(encoder, "_PIECE_PRODUCTS", 2**14),
        LLM(model, max_num_batched_tokens=step, max_num_seqs=1, mm_processor_cache_gb=0) as llm,
    ):
        assert answers(llm) == expected


@pytest.mark.parametrize("swap_space", [0, 0.01])
def test_preemption_changes_nothing(model, swap_space):
    params = dataclasses.replace(PARAMS, max_tokens=150, n=2)
    with LLM(model) as llm:
        outputs = llm.chat(CHATS, params)
    length = max(len(output.prompt_token_ids) for output in outputs) + 150
    tight = {"num_gpu_blocks_override": length // 16 + 2, "max_model_len": length}
    with LLM(model, swap_space=swap_space, mm_processor_cache_gb=0, **tight) as llm:
        assert answers(llm, params=params) == [*map(answer, outputs)]
        assert counts(llm).preemptions


def test_drafts_change_nothing(model, expected):
    with eager_drafting(), tiny_models_count(), LLM(model) as llm:
        ready(llm)
        assert answers(llm) == answers(llm) == expected
        assert 0 < counts(llm).accepted_tokens < counts(llm).draft_tokens


def test_a_draft_model_need_not_read_images(vision_models, tmp_path):
    folder = vision_models["idefics3"]
    with LLM(folder) as llm:
        expected = answers(llm)
    config = {"model": str(folder), "num_speculative_tokens": 3}
    with eager_drafting(), LLM(folder, speculative_config=config) as llm:
        assert answers(llm) == expected
        assert counts(llm).draft_tokens


def test_blocks_with_images_come_back_from_disk(model, expected, tmp_path):
    with LLM(model, kv_cache_dir=tmp_path) as llm:
        answers(llm)
    with LLM(model, kv_cache_dir=tmp_path) as llm:
        assert answers(llm, CHATS[:1]) == expected[:1]
        assert counts(llm).disk_read_blocks


def test_one_changed_pixel_misses_the_cache_from_that_picture_on(vision_models, design):
    first, second = picture("first"), picture("second", 400, 300)
    before, after = (
        chat_of([first, "-" * 40, own, "-" * 40])
        for own in (second, with_one_pixel_changed(second))
    )
    with LLM(vision_models[design]) as llm:
        given = llm._background.input_processor
        (whole,), (changed,), (again,) = (llm.chat(own, PARAMS) for own in (before, after, after))
    ids = whole.prompt_token_ids
    start = ids.index(given.model.images.token_id, ids.index(given.model.tokenizer.encode("-")[0]))
    assert changed.prompt_token_ids == ids
    assert again.num_cached_tokens > start >= changed.num_cached_tokens
    if design in ("idefics3", "qwen3_vl"):  # the others need a snapshot or a window there too
        assert changed.num_cached_tokens == start // 16 * 16


def test_the_same_bytes_in_another_shape_or_palette_are_another_picture(idefics):
    plain = picture("a", 48, 24).quantize(16)
    reshaped, recoloured = plain.resize((24, 48)), plain.copy()
    reshaped.frombytes(plain.tobytes())
    recoloured.putpalette(plain.getpalette()[::-1])
    found = answers(idefics, [chat_of([own]) for own in (plain, reshaped, recoloured)])
    assert len({*map(ascii, found)}) == 3


def test_a_picture_is_encoded_once_wherever_it_stands_but_not_across_salts(idefics):
    def tiles_for(text, **more):
        before = counts(idefics).encoded_tiles
        idefics.generate(
            {"prompt": text, "multi_modal_data": {"image": picture("a")}} | more, PARAMS
        )
        return counts(idefics).encoded_tiles - before

    assert [tiles_for("<image>"), tiles_for("Look: <image>")] == [5, 0]
    assert tiles_for("<image>", cache_salt="another") == 5
    assert tiles_for("<image>", mm_processor_kwargs={"size": {"longest_edge": 72}}) > 5
    idefics.reset_prefix_cache()
    assert tiles_for("<image>") == 5


@pytest.mark.parametrize("order", [1, -1])
def test_streams_start_and_go_on_while_a_picture_is_encoded(vision_models, order):
    running = []

    def advance(self, encoding, real=ImageFeatures.advance):
        running.append(sum(len(own.output_ids) for own in engine.scheduler.running.values()))
        return real(self, encoding)

    with LLM(vision_models["qwen3_vl"], max_num_batched_tokens=32, speculation=False) as llm:
        engine = internals(llm)
        with mock.patch.object(ImageFeatures, "advance", advance):
            params = dataclasses.replace(PARAMS, max_tokens=60)
            llm.chat([chat_of("a"), chat_of([picture("a")])][::order], params)
    assert len(running) > 3
    assert np.diff(running).tolist() == [1] * (len(running) - 1)


def test_every_way_to_give_an_image_is_the_same_prompt(idefics):
    image, (rendered,) = picture("a"), idefics.chat(chat_of([picture("a"), "Hi"]), PARAMS)
    text = "<|im_start|>user\n<image>Hi<|im_end|>\n<|im_start|>assistant\n"
    ids = idefics.get_tokenizer().encode(text)
    prompts = [
        {"prompt": text, "multi_modal_data": {"image": own}, "multi_modal_uuids": {"image": ["x"]}}
        for own in (image, [image], np.array(image), encoded(image))
    ]
    prompts.append({"prompt_token_ids": ids, "multi_modal_data": {"image": image}})
    parts = [
        {"type": "image_pil", "image_pil": image, "uuid": "x"},
        {"type": "image", "image": image},
        {"type": "image", "url": data_url(image)},
        {"type": "image_url", "image_url": {"url": data_url(image), "format": "image/png"}},
    ]
    chats = [[{"role": "user", "content": [own, "Hi"]}] for own in parts]
    outputs = idefics.generate(prompts, PARAMS) + idefics.chat(chats, PARAMS)
    assert [*map(answer, outputs)] == [answer(rendered)] * 9


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen3_vl", "<|vision_start|>" + "<|image_pad|>" * 40 + "<|vision_end|>"),
        ("gemma3", "\n\n<start_of_image>" + "<image_soft_token>" * 36 + "<end_of_image>\n\n"),
        ("gemma4", "<|image>" + "<|image|>" * 63 + "<image|>"),
    ],
)
def test_an_image_has_its_familys_marks_around_it(vision_models, name, text):
    with LLM(vision_models[name]) as llm:
        (output,) = llm.chat(chat_of([picture("a")]), PARAMS)
        whole = f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"
        assert output.prompt_token_ids == llm.get_tokenizer().encode(whole)


def test_a_users_own_mark_stays_text(idefics):
    (output,) = idefics.chat(chat_of(["<image>", picture("a"), "<image> <global-img>"]), PARAMS)
    assert output.prompt_token_ids.count(MARKER_IDS["<image>"]) == 5 * 9
    assert output.prompt_token_ids.count(MARKER_IDS["<global-img>"]) == 1


def test_equal_unseeded_texts_about_other_pictures_get_other_seeds(vision_models):
    with LLM(vision_models["idefics3"], seed=1) as llm:
        given = llm._background.input_processor
        prompts = [{"prompt": "<image>", "multi_modal_data": {"image": picture(n)}} for n in "aab"]
        seeds = [given.process("id", prompt, SamplingParams()).seed for prompt in prompts]
    assert seeds[0] == seeds[1] != seeds[2]


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ({"prompt": "a"}, "1 images, and 0 of their mark <image>"),
        ({"prompt": "<image><image>"}, "1 images, and 2 of their mark"),
        ({"multi_modal_data": {"video": [1]}}, 'only "image"'),
        ({"multi_modal_data": {"image": 3}}, "must be a PIL image"),
        ({"multi_modal_data": {"image": "cat.png"}}, "not a data:, http:"),
        ({"multi_modal_data": {"image": np.zeros((3, 9, 9), np.uint8)}}, "height, width and"),
        ({"multi_modal_data": {"image": picture("a").convert("I")}}, "no fixed range"),
        ({"mm_processor_kwargs": {"fps": 2}}, "size or do_image_splitting"),
        ({"mm_processor_kwargs": {"size": {"longest_edge": 4000}}}, "tokens"),
        ({"prompt": "<image>" * 101, "multi_modal_data": {"image": [b""] * 101}}, "allows 100"),
    ],
)
def test_a_bad_prompt_is_refused(idefics, prompt, message):
    with pytest.raises(InvalidRequestError, match=message):
        idefics.generate(
            {"prompt": "<image>", "multi_modal_data": {"image": picture("a")}} | prompt
        )


def test_truncation_never_cuts_an_image(idefics):
    chat = chat_of(["-" * 50, picture("a")])
    (whole,) = idefics.chat(chat, PARAMS)
    length = len(whole.prompt_token_ids)
    (cut,) = idefics.chat(chat, dataclasses.replace(PARAMS, truncate_prompt_tokens=length - 30))
    assert cut.prompt_token_ids == whole.prompt_token_ids[30:]
    with pytest.raises(InvalidRequestError, match="would cut off an image"):
        idefics.chat(chat, dataclasses.replace(PARAMS, truncate_prompt_tokens=30))


def test_a_lack_of_memory_fails_only_that_request(idefics):
    with (
        mock.patch.object(encoder.ImageEncoder, "_compiled", side_effect=MemoryError),
        pytest.raises(Exception, match="Too little memory is left for this image"),
    ):
        idefics.chat(CHATS[0], PARAMS)
    assert answers(idefics)


def test_neighbouring_texts_are_joined_as_without_an_image(idefics):
    (output,) = idefics.chat(chat_of(["a", "b", picture("a"), picture("b"), "c", "d"]), PARAMS)
    assert "a\nb<image><image>c\nd" in output.prompt


def test_the_processors_template_is_preferred(tmp_path):
    path = write_vision_checkpoint(tmp_path, "idefics3") / "chat_template.jinja"
    path.with_suffix(".json").write_text(json.dumps({"chat_template": path.read_text()}))
    path.unlink()
    with LLM(tmp_path) as llm:
        assert MARKER_IDS["<image>"] in llm.chat(CHATS[0], PARAMS)[0].prompt_token_ids
