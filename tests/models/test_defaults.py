"""What a family chooses when a request does not: prompts, video wording, image sizes and dtype."""

import pytest
import torch
import transformers as tf
from transformers.video_utils import VideoMetadata

from mmhandlers import EndpointHandler
from mmhandlers.errors import InferenceError
from mmhandlers.models.family import Family
from mmhandlers.models.llava import Llava
from mmhandlers.processing.positions import place_media, tiles
from mmhandlers.processing.reading import otsl_to_markdown
from tests import recipes
from tests.inputs import b64, edit_json, image_part, movie, picture, user
from tests.models.test_families import FAILED_CHECK, assert_plain_texts, plain_texts, spelling
from tests.spy import inputs_for, text_for

BRIEF = {"max_new_tokens": 1, "details": True}


def video_question(frames, **keys):
    video = {"type": "video", "video": b64(movie(frames, fps=1)), **keys}
    return {"messages": [user(video, "What happens?")], **BRIEF}


@pytest.mark.parametrize(
    ("build", "mode", "ending"),
    [
        ("paddleocr_vl", None, "<|IMAGE_END|>OCR:\nAssistant: "),
        ("paddleocr_vl", "table", "<|IMAGE_END|>Table Recognition:\nAssistant: "),
        ("paddleocr_vl", "formula", "<|IMAGE_END|>Formula Recognition:\nAssistant: "),
        ("lighton_ocr", None, "<|image_pad|><|im_end|>\n<|im_start|>assistant\n"),
        ("lighton_ocr", "table", "<|image_pad|><|im_end|>\n<|im_start|>assistant\n"),
    ],
)
def test_an_ocr_model_is_asked_as_it_was_trained(handler, build, mode, ending):
    assert text_for(handler(build), {"image": picture(), "mode": mode, **BRIEF}).endswith(ending)


def test_lighton_ocr_is_also_known_by_its_own_type(handler, tiny_copy):
    folder = tiny_copy("lighton_ocr")
    edit_json(
        folder / "config.json", lambda config: config.update(model_type="lighton_ocr", architectures=None)
    )
    with EndpointHandler(folder) as ocr:
        assert ocr({"image": picture()}) == handler("lighton_ocr")({"image": picture()})


@pytest.mark.parametrize(
    ("otsl", "markdown"),
    [
        ("<fcel>Item<fcel>Price<nl><fcel>A|B<ecel><nl>", "| Item | Price |\n| - | - |\n| A\\|B |  |"),
        (
            "<fcel>a<lcel><fcel>b<nl><ucel><xcel><fcel>c\nd<nl>",
            "| a | a | b |\n| - | - | - |\n| a | a | c<br>d |",
        ),
        ("Costs<fcel>a<nl>stray<fcel>cut sho", "Costs\n\n| a |  |\n| - | - |\n| stray | cut sho |"),
        ("<lcel><ucel><nl>", "|  |  |\n| - | - |"),
        (" a < b | c <nl>", " a < b | c <nl>"),
    ],
)
def test_otsl_becomes_markdown(otsl, markdown):
    assert otsl_to_markdown(otsl) == (markdown, True)


def test_paddleocrs_tables_are_converted_unless_that_is_declined(tiny_copy):
    folder = tiny_copy("paddleocr_vl")
    cells = {"type": "Replace", "pattern": {"String": " "}, "content": "<fcel>"}  # between its words
    edit_json(
        folder / "tokenizer.json",
        lambda saved: saved.update(decoder={"type": "Sequence", "decoders": [saved["decoder"], cells]}),
    )
    with EndpointHandler(folder) as ocr:
        (raw,), (table,) = (
            ocr({"image": picture(), "mode": "table", "markdown": on}) for on in (False, True)
        )
    first, *words = raw["generated_text"].split("<fcel>")
    assert table["generated_text"].startswith(f"{first}\n\n| {' | '.join(words)} |\n| - | - |")


def test_paddleocrs_budget_yields_to_any_cap_and_spares_an_embedder(handler):
    def tokens(handler, body):
        return int(inputs_for(handler, body)["image_grid_thw"].prod()) // 4

    ocr, page = handler("paddleocr_vl"), picture(0, (1120, 980))
    assert 1200 < tokens(ocr, {"image": page, **BRIEF}) <= 1280
    assert tokens(ocr, {"image": page, "max_pixels": 2_000_000, **BRIEF}) == 1400
    sized = image_part(picture(), resized_width=1120, resized_height=980)
    assert tokens(ocr, {"messages": [user(sized)], **BRIEF}) == 1400
    assert (
        tokens(handler("paddleocr_vl", task="vl-embedding"), {"image": page, "max_image_side": 2000}) == 1400
    )


@pytest.mark.parametrize("build", ["mistral3", "lighton_ocr"])
def test_pixtrals_images_keep_to_a_cap_and_have_tokens_whatever_their_shape(handler, build):
    for size in [(1, 1), (20, 20), (3000, 10), (2, 4000), (332, 27), (301, 299)]:
        for cap in (None, 1, 5000, 90_000):
            body = {"image": picture(0, size), "max_pixels": cap, **BRIEF}
            assert "error" not in str(handler(build)(body))
            ((height, width),) = inputs_for(handler(build), body)["image_sizes"].tolist()
            assert min(height, width) >= 28
            assert height * width <= max(cap or 1540**2, 2 * 28**2)


@pytest.mark.parametrize("build", ["mistral3", "lighton_ocr", "glm4v", "smolvlm"])
def test_images_are_scaled_down_to_fit_the_context(tiny_copy, build):
    folder = tiny_copy(build)
    edit_json(
        folder / "config.json", lambda config: config["text_config"].update(max_position_embeddings=220)
    )
    with EndpointHandler(folder, task="vl-chat") as chat:
        reply = chat(
            {"image": [picture(0, (700, 500)), picture(1, (60, 900)), picture(2, (500, 500))], **BRIEF}
        )
    assert "scaled down" in reply["warnings"][0]
    assert 80 < reply["usage"]["prompt_tokens"] < 220


def test_smolvlm2_is_shown_a_video_as_its_own_processor_shows_it(handler, tiny):
    frames = [picture(seed, (64, 48)) for seed in range(63)]
    with spelling({63: "sixty-three"}.get):
        processor = tf.AutoProcessor.from_pretrained(tiny("smolvlm"))
        facts = VideoMetadata(total_num_frames=63, fps=1, duration=63, frames_indices=list(range(63)))
        prompt = "<|im_start|>User: <video>What happens?<end_of_utterance>\nAssistant:"
        theirs = processor(text=[prompt], videos=[[frames]], video_metadata=[facts], return_tensors="pt")
    ours = inputs_for(handler("smolvlm"), video_question(frames, max_pixels=4_000_000))
    assert ours["input_ids"].tolist() == theirs["input_ids"].tolist()
    assert ours["pixel_values"].shape == theirs["pixel_values"].shape
    assert (ours["pixel_values"] - theirs["pixel_values"]).abs().mean() < 0.01


def test_smolvlm2_sees_at_most_64_frames(handler):
    reply = handler("smolvlm")(video_question([picture(0, (32, 32))] * 70))
    assert reply["given"]["videos"][0]["frames"] == 64
    assert "64 frames" in reply["warnings"][0]


def test_internvls_frames_are_numbered_single_tiles_except_for_an_embedder(handler):
    body = video_question([picture(seed, (900, 300)) for seed in range(2)], max_pixels=4_000_000)
    frame = f"<img>{'<IMG_CONTEXT>' * 16}</img>\n"
    assert f"user\nFrame1: {frame}Frame2: {frame}What happens?" in text_for(handler("internvl"), body)
    embedder = handler("internvl", task="vl-embedding")
    assert "\nFrame at 1.0 s:<img>" in text_for(embedder, {"messages": body["messages"]})


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("build", "gpu", "dtype"),
    [
        ("glm_ocr", "L4", torch.float16),
        ("paddleocr_vl", "L4", torch.bfloat16),
        ("lighton_ocr", "L4", torch.bfloat16),
        ("lighton_ocr", "T4", torch.float16),
    ],
    indirect=["gpu"],
)
def test_ocr_prefers_float16_only_where_that_is_safe(on_gpu, gpu, caplog, build, dtype):
    if gpu is None:
        pytest.skip("it needs a card of each kind")
    ocr = on_gpu(build, dtype="auto")
    assert f"dtype={str(dtype).removeprefix('torch.')}" in caplog.text
    assert FAILED_CHECK not in caplog.text
    assert ocr({"image": picture()})[0]["generated_text"]


def test_media_that_cannot_be_placed_raise(tiny):
    config = tf.AutoConfig.from_pretrained(tiny("llava"))
    inputs = dict(recipes.image_inputs(tiny("llava"), picture(), "What?"))
    assert [len(medium.places) for medium in place_media(inputs, tiles(inputs, 16), config)] == [16]
    with pytest.raises(InferenceError, match="cannot place this model's pixel_values"):
        place_media(inputs, [], config)
    with pytest.raises(InferenceError, match="cannot place this model's image_sizes"):
        place_media(inputs | {"image_sizes": torch.tensor([[64, 64]])}, tiles(inputs, 16), config)
    with pytest.raises(InferenceError, match="16 placeholders for media of 15 tokens"):
        place_media(inputs, tiles(inputs, 15), config)


def test_a_family_that_would_drop_its_pixels_is_kept_off_the_fast_path(tiny, monkeypatch, caplog):
    monkeypatch.setattr(Llava, "split_media", Family.split_media)
    with EndpointHandler(tiny("llava")) as chat:
        assert "cannot place this model's pixel_values" in caplog.text
        assert_plain_texts(chat, plain_texts(tiny("llava"), "llava"), 0)
