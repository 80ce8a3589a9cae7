"""vl-embedding's vectors for each page, its labels, and its default for long text."""

import pytest
import transformers as tf

from mmhandlers import EndpointHandler, InputError, LimitError
from tests.inputs import b64, document, movie, picture, sound, wav
from tests.spy import prompts_for

QWEN = "qwen3_vl_embedding"
LABELS = ["a cat", "a dog", "two boots"]
FAX = document([picture(1), picture(2), picture(3)])


def near(value):
    return pytest.approx(value, abs=2e-5)


def scores(labels):
    return {each["label"]: each["score"] for each in labels}


@pytest.mark.parametrize("build", [QWEN, "clip"])
def test_each_page_gets_the_vector_that_it_has_alone(handler, build):
    embed = handler(build)
    reply = embed({"image": FAX, "text": "fax", "pages": "3,1", "per_page": True})
    alone = [embed({"image": picture(page), "text": "fax"})["embedding"] for page in (3, 1)]
    assert reply["pages"] == [
        {"page": 3, "embedding": near(alone[0])},
        {"page": 1, "embedding": near(alone[1])},
    ]
    assert reply["dimension"] == len(alone[0])


def test_pages_of_several_files_say_which_and_text_is_one_page(handler):
    embed = handler("clip")
    pages = embed({"image": [picture(), FAX], "per_page": True})["pages"]
    assert [(page["image"], page["page"]) for page in pages] == [(0, 1), (1, 1), (1, 2), (1, 3)]
    assert embed({"inputs": "a", "per_page": True})["pages"] == [
        {"page": 1, "embedding": embed({"inputs": "a"})}
    ]


@pytest.mark.parametrize("template", [{}, {"hypothesis_template": "I see {}"}])
@pytest.mark.parametrize("build", ["clip", "siglip"])
def test_labels_score_as_in_the_pipeline(handler, tiny, build, template):
    options = {"candidate_labels": LABELS, **template}
    theirs = tf.pipeline("zero-shot-image-classification", tiny(build), device="cpu")(picture(), **options)
    for _ in range(2):  # the second time, the labels come from the cache
        ours = handler(build)({"inputs": b64(picture()), "parameters": options})
        assert ours == [{"label": each["label"], "score": near(each["score"])} for each in theirs]


def test_labels_in_every_form_and_for_each_page(handler):
    embed = handler("clip")
    expected = scores(embed({"image": picture(2), "candidate_labels": LABELS}))
    for written in ("a cat, a dog,two boots,", '["a cat", "a dog", "two boots"]'):
        (reply,) = embed([{"image": picture(2), "candidate_labels": written}])
        assert scores(reply["labels"]) == near(expected)
    body = {"image": FAX, "candidate_labels": LABELS, "per_page": True}
    assert scores(embed(body)["pages"][1]["labels"]) == near(expected)
    assert len(prompts_for(embed, body)) == 3  # the labels are not embedded again


def test_a_model_with_no_scale_of_its_own_orders_labels_by_cosine(handler):
    embed, sentences = handler(QWEN), [f"This is a photo of {label}." for label in LABELS]
    labels = embed({"image": picture(), "candidate_labels": LABELS})
    ranked = embed({"query": {"image": picture()}, "documents": sentences})["results"]
    assert [each["label"] for each in labels] == [LABELS[each["index"]] for each in ranked]
    assert sum(scores(labels).values()) == near(1)


@pytest.mark.parametrize(
    ("body", "error"),
    [
        ({"text": "a", "candidate_labels": []}, "Invalid candidate_labels: the list is empty"),
        ({"text": "a", "candidate_labels": "[cat, dog]"}, "Invalid candidate_labels: should be a JSON list"),
        (
            {"text": "a", "candidate_labels": "b", "hypothesis_template": "{0.x}"},
            "Invalid hypothesis_template",
        ),
        ({"query": "a", "documents": ["b"], "per_page": True}, "for one item"),
        ({"image": picture(), "video": movie([picture()] * 2), "per_page": True}, "Invalid per_page"),
    ],
)
def test_what_cannot_be_paged_or_labelled_is_refused(handler, body, error):
    with pytest.raises(InputError, match=error):
        handler("clip")(body)


def test_a_deployment_can_cut_long_text_and_a_request_can_refuse_that(handler):
    long = {"text": "x" * 100}
    assert handler("clip", truncate=True)(long) == handler("clip")(long | {"truncate": True})
    with pytest.raises(LimitError, match="MMHANDLERS_TRUNCATE"):
        handler("clip", truncate=True)(long | {"truncate": False})
    with pytest.raises(LimitError, match="MMHANDLERS_TRUNCATE"):
        handler(QWEN)({"text": "x" * 40_000})


@pytest.mark.parametrize(("settings", "hints"), [({}, 1), ({"embedding_recipe": "existing"}, 0)])
def test_documents_under_the_retail_instruction_get_one_hint(tiny, caplog, settings, hints):
    with EndpointHandler(tiny(QWEN), fast_path=False, **settings) as embed:
        embed([{"image": picture()}, {"image": FAX, "instruction": "Pages"}])
        assert "retail" not in caplog.text
        embed({"image": FAX}), embed({"image": FAX})
    assert caplog.text.count("retail products") == hints


@pytest.mark.parametrize(
    ("build", "refused"),
    [
        ("clip", {"audio"}),
        ("glm_ocr", {"audio", "video", "text"}),
        ("qwen2_audio", {"image", "video", "text"}),
    ],
)
def test_details_flag_the_kinds_that_a_task_cannot_take(handler, build, refused):
    items = {"image": b"broken", "audio": wav(sound())[:9], "video": movie([picture()] * 2), "text": "a"}
    replies = handler(build)([{kind: value, "details": True} for kind, value in items.items()])
    assert {kind for kind, reply in zip(items, replies, strict=True) if reply.get("unsupported")} == refused


def test_every_task_tells_its_model_from_another(handler):
    def fingerprint(build, **settings):
        body = [{"image": picture(), "text": "What?", "max_new_tokens": 1, "details": True}]
        return handler(build, **settings)(body)[0]["model_fingerprint"]

    found = [fingerprint(build) for build in ("qwen2_vl", "qwen3_vl", "projector", "clip", "glm_ocr")]
    assert len({*found, fingerprint("glm_ocr", task="vl-chat")}) == 6
    assert fingerprint("clip", truncate=True) == found[3]
