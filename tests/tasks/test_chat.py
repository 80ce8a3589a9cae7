import pytest

from mmhandlers import EndpointHandler, InputError
from tests import recipes
from tests.inputs import b64, document, image_part, picture, sound, uri, user, wav
from tests.spy import assert_same_inputs, inputs_for, text_for

QWENS = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"]
CONVERSATIONS = {
    "text": [{"role": "user", "content": "Hello"}],
    "image": [user(image_part(picture(1, (333, 251))), "What is it?")],
    "turns": [
        {"role": "system", "content": "Be brief."},
        user("First", image_part(picture(1)), "then", image_part(picture(2, (90, 300)))),
        {"role": "assistant", "content": "Two."},
        user(image_part(picture(3)), "And this?"),
    ],
    "sized": [
        user(
            image_part(picture(1, (900, 700)), max_pixels=200_000),
            image_part(picture(2), min_pixels=150_000),
            image_part(picture(3), resized_height=280, resized_width=420),
            "?",
        )
    ],
    "frames": [user({"type": "video", "video": [uri(picture(i)) for i in range(3)]}, "What happens?")],
    "both": [user({"type": "video", "video": [uri(picture(4))] * 2}, image_part(picture(5)), "Alike?")],
}


@pytest.mark.parametrize("build", QWENS)
@pytest.mark.parametrize("name", CONVERSATIONS)
def test_qwen_gets_the_existing_recipes_input_and_gives_its_text(handler, tiny, build, name):
    messages = CONVERSATIONS[name]
    body = {"inputs": "", "messages": messages, "temperature": 0}
    assert_same_inputs(inputs_for(handler(build), body), recipes.qwen_inputs(tiny(build), messages))
    assert handler(build)(body) == {"output": [recipes.qwen_chat(tiny(build), messages)]}


@pytest.mark.parametrize("build", ["idefics3", "gemma4"])
@pytest.mark.parametrize("size", [(160, 120), (75, 401), (64, 64)])
def test_other_families_match_their_processors(handler, tiny, build, size):
    image = picture(1, size)
    body = {"inputs": {"image": b64(image), "prompt": "What?"}}
    assert_same_inputs(inputs_for(handler(build), body), recipes.image_inputs(tiny(build), image, "What?"))
    assert handler(build)(body) == {"output": [recipes.image_chat(tiny(build), image, "What?")]}


@pytest.mark.parametrize("dummy", ["", "dummy", None, 0, ["a", "b"], {"text": "dummy"}, [user("other")]])
def test_top_level_messages_win_over_any_inputs(handler, dummy):
    chat, messages = handler("qwen2_vl"), CONVERSATIONS["image"]
    assert (
        chat({"inputs": dummy, "messages": messages})
        == chat({"inputs": {"messages": messages}})
        == chat({"inputs": messages})
    )


@pytest.mark.parametrize(
    "body", [{"inputs": ""}, {"inputs": "hello"}, {"inputs": None}, {}, {"messages": []}]
)
def test_nothing_to_answer_names_messages(handler, body):
    with pytest.raises(InputError, match="messages"):
        handler("qwen2_vl")(body)


def test_inference_client_shapes(handler):
    chat = handler("qwen2_vl")
    (text,) = chat({"image": picture(), "prompt": "What?"})["output"]
    assert chat({"inputs": b64(picture()), "question": "What?", "image": b64(picture())}) == [
        {"answer": text}
    ]
    assert chat({"inputs": picture(), "parameters": {"prompt": "What?"}}) == [{"generated_text": text}]
    assert "Describe this image." in text_for(chat, {"inputs": picture()})


def test_the_token_limit_is_reported(handler):
    reply = handler("qwen2_vl")({"prompt": "Hi", "max_tokens": "3", "details": "true"})
    assert len(reply["output"][0].split()) == reply["usage"]["completion_tokens"] == 3
    assert reply["finish_reason"] == "length"
    assert "max_new_tokens" in reply["warnings"][0]


def test_every_page_of_a_document_is_shown(handler):
    file = {"type": "file", "file": {"file_data": b64(document([picture(1), picture(2)]))}}
    pages = user(image_part(picture(1)), image_part(picture(2)), "?")
    assert_same_inputs(
        *(inputs_for(handler("qwen2_vl"), {"messages": [turn]}) for turn in (user(file, "?"), pages))
    )


@pytest.mark.parametrize("kind", ["audio", "file"])
def test_audio_is_refused_not_dropped(handler, kind):
    with pytest.raises(InputError, match=r"content\[0\]: this model cannot use audio"):
        handler("qwen2_vl")({"messages": [user({"type": kind, kind: b64(wav(sound()))}, "?")]})


def test_text_that_the_template_leaves_out_is_an_error(tiny_copy):
    folder = tiny_copy("qwen3_vl")
    first_system_only = "{% for turn in messages if turn == messages[0] or turn.role != 'system' %}"
    for path in folder.glob("chat_template.*"):
        path.write_text(path.read_text().replace("{% for turn in messages %}", first_system_only))
    turns = [{"role": "system", "content": "One"}, {"role": "developer", "content": "Two"}, user("?")]
    with EndpointHandler(folder) as chat, pytest.raises(InputError, match="leaves out a system turn"):
        chat({"messages": turns})


def test_media_in_a_dummy_inputs_are_named(handler):
    assert (
        "'image'"
        in handler("qwen2_vl")({"inputs": {"image": picture()}, "messages": [user("?")]})["warnings"][0]
    )


@pytest.mark.parametrize("other", ["image_url", "url", "path"])
def test_of_two_sources_in_a_part_the_existing_key_wins_with_a_warning(handler, other):
    chat, part = handler("qwen2_vl"), image_part(picture(0))
    alone = chat({"messages": [user(part, "What?")]})
    assert chat({"messages": [user(part | {other: part["image"]}, "What?")]}) == alone
    both = chat({"messages": [user({other: uri(picture(1))} | part, "What?")]})
    assert both["output"] == alone["output"]
    assert "messages[0].content[0] holds two different sources" in both["warnings"][0]
