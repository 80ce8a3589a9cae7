import re

import pytest
import torch
from qwen_vl_utils import smart_resize
from torchvision.transforms import InterpolationMode
from torchvision.transforms.functional import pil_to_tensor, resize
from transformers import AutoProcessor

from mmhandlers import InputError
from tests.inputs import b64, movie, picture, user
from tests.spy import inputs_for, text_for

FRAMES = [picture(i, (96, 64)) for i in range(41)]


def body(**keys):
    part = {"type": "video_url", "video_url": {"url": f"data:video/mp4;base64,{b64(movie(FRAMES))}"}, **keys}
    return {"messages": [user(part, "What happens?")], "details": True, "max_new_tokens": 1}


def test_a_file_is_sampled_and_sized_by_qwens_rule(handler, tiny):
    chat = handler("qwen2_vl")
    chosen = torch.stack([pil_to_tensor(FRAMES[i]) for i in (0, 6, 11, 17, 23, 29, 34, 40)])
    shape = smart_resize(64, 96, 28, 128 * 28**2, 768 * 28**2)
    video = resize(chosen, list(shape), InterpolationMode.BICUBIC, antialias=True).float()
    expected = AutoProcessor.from_pretrained(tiny("qwen2_vl")).video_processor(
        [video], do_sample_frames=False, return_tensors="pt"
    )
    torch.testing.assert_close(
        inputs_for(chat, body())["pixel_values_videos"], expected["pixel_values_videos"]
    )


def test_true_times_reach_qwen3s_prompt(handler):
    assert re.findall(r"<([\d.]+) seconds>", text_for(handler("qwen3_vl"), body(nframes=6))) == [
        "0.4",
        "2.0",
        "3.6",
    ]


def test_the_true_rate_reaches_qwen2_5(handler):
    seconds = inputs_for(handler("qwen2_5_vl"), body(fps=1))["second_per_grid_ts"]
    assert seconds.tolist() == pytest.approx([4.1 / 2])


def test_sampling_away_is_a_warning(handler):
    reply = handler("qwen2_vl")(body(fps=5, max_frames=4))
    assert reply["given"]["videos"][0]["times"] == [0, 1.3, 2.7, 4]
    assert "4 frames" in reply["warnings"][0]


@pytest.mark.parametrize(("build", "patch"), [("qwen2_vl", 14), ("qwen3_vl", 16)])
def test_max_pixels_caps_each_frame(handler, build, patch):
    inputs = inputs_for(handler(build), body() | {"max_pixels": 3000})
    _, height, width = inputs["video_grid_thw"][0]
    assert height * width * patch**2 <= 3000


def test_a_clip_of_one_frame(handler):
    assert (
        handler("qwen2_vl")({"video": movie(FRAMES[:1]), "details": True})["given"]["videos"][0]["frames"]
        == 2
    )


@pytest.mark.parametrize("build", ["idefics3", "gemma4"])
def test_other_models_see_timed_frames(handler, build):
    assert re.findall(r"Frame at ([\d.]+) s", text_for(handler(build), body())) == [
        "0.0",
        "1.3",
        "2.7",
        "4.0",
    ]


def test_a_stretch_of_a_video(handler):
    assert handler("qwen2_vl")(body(video_start=1, video_end=2.5))["given"]["videos"][0]["times"] == [
        1,
        1.5,
        2,
        2.5,
    ]
    with pytest.raises(InputError, match=r"lasts 4\.10 s"):
        handler("qwen2_vl")(body(video_start=9))


def test_a_long_list_of_frames_is_thinned_as_qwens_embedder_thins_it(handler):
    def embed(frames):
        video = {"type": "video", "video": frames, "max_pixels": 4096}
        return handler("qwen3_vl_embedding")({"messages": [user(video)], "details": True})

    frames = [picture(seed, (64, 64)) for seed in range(70)]
    thinned, kept = embed(frames), embed([frames[index * 69 // 63] for index in range(64)])
    assert thinned["embedding"] == pytest.approx(kept["embedding"], abs=2e-5)
    assert "from 70 frames to 64" in thinned["warnings"][0]
    assert not kept.get("warnings")


@pytest.mark.parametrize(("build", "times"), [("qwen2_vl", [0, 4]), ("idefics3", [0, 2, 4])])
def test_a_thinned_list_keeps_its_times_in_a_chat(handler, build, times):
    video = {"type": "video", "video": FRAMES[:9], "max_frames": 3}
    reply = handler(build)({"messages": [user(video, "What?")], "details": True, "max_new_tokens": 1})
    assert reply["given"]["videos"][0]["times"] == times
    assert f"from 9 frames to {len(times)}" in reply["warnings"][0]
