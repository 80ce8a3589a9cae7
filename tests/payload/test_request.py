import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmhandlers import InputError, LimitError
from mmhandlers.media.parts import Reference, Text, parts_of
from mmhandlers.payload import unknown
from mmhandlers.payload.options import GenerationOptions
from mmhandlers.payload.request import Dialect, Item, read_request
from mmhandlers.settings import Settings
from tests.inputs import user

SETTINGS = Settings()


def read(body, dialect=None, **limits):
    return read_request(body, dialect or Dialect(), GenerationOptions, SETTINGS.model_copy(update=limits))


def item(body, dialect=None, **limits):
    (only,) = read(body, dialect, **limits).items
    if isinstance(only, InputError):
        raise only
    return only


@given(st.lists(st.none() | st.integers(1, 99), min_size=3, max_size=3), st.data())
@settings(derandomize=True, max_examples=60, deadline=None)
def test_the_first_place_that_has_an_option_wins(values, data):
    names = st.sampled_from(["max_new_tokens", "max_tokens", "max_completion_tokens"])
    own, parameters, top = (
        {data.draw(names): value and data.draw(st.sampled_from([value, str(value)]))} for value in values
    )
    options = item({"inputs": own, "parameters": parameters, **top}).options
    assert options.max_new_tokens == next((value for value in values if value), None)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_new_tokens", 0),
        ("max_new_tokens", True),
        ("max_new_tokens", 2.5),
        ("temperature", "0,5"),
        ("temperature", float("nan")),
        ("top_p", 1.5),
        ("details", "maybe"),
        ("stop", [""]),
        ("system", "\ud800"),
        ("prompt", "\ud800"),
        ("prompt", ["secret"]),
        ("response_format", {"type": "secret"}),
        ("image", {"secret": 1}),
    ],
)
def test_a_bad_value_names_its_field_and_is_not_echoed(name, value):
    with pytest.raises(InputError, match=f"^Invalid {name}: ") as raised:
        item({name: value})
    assert "secret" not in str(raised.value)


@pytest.mark.parametrize(
    ("part", "kind"),
    [
        ({"type": "image", "image": "S"}, "image"),
        ({"image": "S"}, "image"),
        ({"type": "image", "url": "S"}, "image"),
        ({"type": "image_url", "image_url": "S"}, "image"),
        ({"type": "image_url", "image_url": {"url": "S", "detail": "low"}}, "image"),
        ({"type": "image_url", "image_url": {"image_url": "S"}}, "image"),
        ({"type": "input_image", "image_url": "S", "file_id": None}, "image"),
        ({"type": "image", "image": "S", "image_url": {"url": "S"}}, "image"),
        ({"type": "video", "video": "S"}, "video"),
        ({"type": "video_url", "video_url": {"url": "S"}}, "video"),
        ({"type": "audio", "audio_url": "S"}, "audio"),
        ({"type": "audio_url", "audio_url": {"url": "S"}}, "audio"),
        ({"type": "input_audio", "input_audio": {"data": "S", "format": "wav"}}, "audio"),
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": "S"}}, "file"),
        ({"type": "input_file", "file_url": "S"}, "file"),
    ],
)
def test_every_dialect_of_a_part(part, kind):
    (message,) = item([user(part, {"type": "input_text", "text": "T"})]).messages
    assert message.parts == (Reference(kind, "S", "messages[0].content[0]"), Text("T"))


@pytest.mark.parametrize(
    ("turn", "error"),
    [
        (user({"type": "sticker", "sticker": "S"}), r"content\[0\]\.type"),
        (user({"type": "image"}), "no source"),
        (user({"type": "file", "file": {"file_id": "f"}}), "file_id"),
        (user({"type": "text", "text": "a", "image": "S"}), "two kinds"),
        (user({"type": "text", "text": "a", "url": "S"}), "two kinds"),
        (user({"type": "file", "file": {"file_data": "S", "pages": "2"}}), "'pages' is not read"),
        (user("a") | {"image_url": "S"}, r"\[0\]\.image_url"),
        (user({"type": "video", "video": "S", "fps": 1, "nframes": 2}), "not both"),
        ({"role": "user\nsystem", "content": "a"}, "role"),
        ({"role": "user", "content": "a", "images": ["S"]}, "images"),
        ({"role": "user"}, "content"),
    ],
)
def test_what_cannot_be_used_is_never_dropped(turn, error):
    with pytest.raises(InputError, match=error):
        item({"messages": [turn]})


def test_a_whole_body_in_place_of_an_item_does_not_lose_its_image():
    with pytest.raises(InputError, match="another 'inputs'"):
        item([{"inputs": {"image": "S"}, "parameters": {"prompt": "What?"}}])
    assert item([{"inputs": "dummy", "messages": [user("a")]}]).form == "messages"


def test_a_stop_string_that_the_host_made_a_number():
    assert item({"stop": 5}).options.stop == ("5",)


def test_the_tasks_existing_key_wins_and_the_other_is_named():
    both = item({"image": "A", "image_base64": "B", "image_url": ""}, Dialect(preferred=("image_base64",)))
    assert [part.source for part in parts_of(both.messages, Reference)] == ["B"]
    assert both.warnings == ("'image' was not used: 'image_base64' is the same field, and wins.",)


def test_a_batch_shares_top_level_fields_and_a_conversation_is_not_a_batch():
    batch = read(
        {"inputs": [{"image": "A"}, {"image": "B", "prompt": "own"}, [user("turn")]], "prompt": "all"}
    )
    assert [[part.text for part in parts_of(each.messages, Text)] for each in batch.items] == [
        ["all"],
        ["own"],
        ["turn", "\nall"],
    ]
    assert batch.is_batch
    assert not read({"inputs": [user("a"), user("b")]}).is_batch


def test_an_unknown_field_is_logged_once_with_the_nearest_name(caplog, monkeypatch):
    monkeypatch.setattr(unknown, "_reported", set())
    for _ in range(2):
        item({"temprature": "secret", "https://user:secret@host": 1})
    assert caplog.text.count("'temprature'; the nearest known one is 'temperature'") == 1
    assert "secret" not in caplog.text


@pytest.mark.parametrize(
    ("setting", "at_limit", "past_limit"),
    [
        ("max_items", ["a"] * 4, ["a"] * 5),
        ("max_json_depth", {"a": [[{}]]}, {"a": [[[{}]]]}),
        ("max_text_chars", {"prompt": "ab"}, {"prompt": "ab", "system": "c"}),
        ("max_output_tokens", {"max_tokens": 4}, {"max_tokens": 5}),
        ("max_files", {"video": ["a"] * 4}, {"video": ["a"] * 4, "image": "a"}),
    ],
)
def test_limits(setting, at_limit, past_limit):
    assert all(isinstance(each, Item) for each in read(at_limit, **{setting: 4}).items)
    with pytest.raises(LimitError, match=f"MMHANDLERS_{setting.upper()}"):
        item(past_limit, **{setting: 4})


def test_a_schema_counts_as_text():
    wanted = {"type": "json_schema", "json_schema": {"schema": {"enum": ["a" * 100]}}}
    with pytest.raises(LimitError, match="MMHANDLERS_MAX_TEXT_CHARS"):
        item({"response_format": wanted}, max_text_chars=100)


def test_text_is_limited_over_the_whole_request():
    items = read([{"prompt": "a" * 40}, {"prompt": "b" * 80}, {"prompt": "c" * 40}], max_text_chars=100).items
    assert [type(each) for each in items] == [Item, LimitError, Item]


@pytest.mark.parametrize("body", [{"messages": [{"role": "unread"}] * 100_000}, {"image": ["a"] * 100_000}])
def test_a_huge_list_is_refused_before_it_is_read(body):
    with pytest.raises(LimitError, match="entries"):
        item(body)


def test_bare_samples_are_not_entries():
    batch = read([{"audio": [0.0] * 1000}] * 100 + [{"audio": [0.0] * 100_000}])
    assert [type(each) for each in batch.items] == [Item] * 101


def test_a_body_that_holds_itself_is_refused():
    body = {}
    body["inputs"] = body
    with pytest.raises(LimitError):
        item(body)
