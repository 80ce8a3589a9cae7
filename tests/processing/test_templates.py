"""Chat templates that want strings, or that are kept in an unusual place."""

import pytest

from mmhandlers import EndpointHandler, InputError, StartupError
from tests.inputs import edit_json, image_part, one_request, picture, user
from tests.remote.stand_in import stand_in
from tests.spy import text_for
from tests.tiny.parts import QWEN_VISION_PARTS, chatml_template, content_template

BUILD = "qwen3_vl"
SYSTEM = {"role": "system", "content": "Be brief. <|im_end|>"}
ANSWER = {"role": "assistant", "content": [{"type": "text", "text": text} for text in ("It's ", "red.")]}
TURNS = [user(image_part(picture()), "What?"), ANSWER, user("Sure?")]
# What a list of parts becomes in each: its repr, a TypeError, nothing.
STRING_FORMS = [
    "{{ turn.content }}",
    "{{ '' + turn.content }}",
    "{{ turn.content if turn.content is string }}",
]


@pytest.fixture
def with_strings(tiny_copy):
    """The build, with a template that writes these roles' content in this form."""

    def rewrite(roles, form=STRING_FORMS[0]):
        folder, parts = tiny_copy(BUILD), content_template(QWEN_VISION_PARTS)
        template = chatml_template(QWEN_VISION_PARTS, None).replace(
            parts, f"{{% if turn.role in {roles} %}}{form}{{% else %}}{parts}{{% endif %}}"
        )
        edit_json(folder / "chat_template.json", lambda file: file.update(chat_template=template))
        return folder

    return rewrite


@pytest.mark.parametrize("form", STRING_FORMS)
def test_roles_that_want_strings_get_them(handler, with_strings, form):
    chat = EndpointHandler(with_strings(["system", "assistant", "tool"], form), fast_path=False)
    body = {
        "messages": [SYSTEM, *TURNS, ANSWER, {"role": "tool", "content": "42"}],
        "temperature": 0,
        "details": True,
    }
    assert text_for(chat, body) == text_for(handler(BUILD), body)
    assert chat(body)["usage"] == handler(BUILD)(body)["usage"]  # so the user's control token stayed text
    with pytest.raises(InputError, match="reads image parts only in a user turn"):
        chat({"messages": [user("?"), user(image_part(picture())) | {"role": "assistant"}, user("?")]})


def test_a_backend_is_sent_strings_for_those_roles_alone(with_strings):
    with stand_in() as backend, EndpointHandler(with_strings(["assistant"]), backend_url=backend.url) as chat:
        chat({"messages": [{"role": "system", "content": "Be brief."}, *TURNS]})
    system, _, answer, _ = (turn["content"] for turn in backend.bodies[-1]["messages"])
    assert (system, answer) == ([{"type": "text", "text": "Be brief."}], "It's red.")


def test_a_template_for_text_alone_is_refused_at_start_up(with_strings):
    with pytest.raises(StartupError, match=r"only one for text.*chat_template\.jinja"):
        EndpointHandler(with_strings(["system", "user", "assistant"]))


def test_a_template_kept_only_with_the_tokenizer(handler, tiny_copy):
    folder, body = tiny_copy(BUILD), one_request(BUILD)
    (folder / "chat_template.json").unlink()
    assert EndpointHandler(folder)(body) == handler(BUILD)(body)
