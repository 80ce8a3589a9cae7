"""The plain transformers recipes that existing clients depend on. They use nothing of mmhandlers."""

import functools

import torch
import transformers as tf
from qwen_vl_utils import process_vision_info

RETAIL = (
    "Represent this retail product for multimodal fashion, beauty, and home catalog retrieval. "
    "Preserve product identity, category, materials, visible design details, structure, color nuance, "
    "and style-relevant attributes."
)


@functools.cache
def load(folder, auto_class):
    return tf.AutoProcessor.from_pretrained(folder), auto_class.from_pretrained(folder, dtype=torch.float32)


def generate(processor, model, inputs, **options):
    tokens = model.generate(**inputs, **{"max_new_tokens": 128, "do_sample": False, **options})
    return processor.tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


@torch.inference_mode()
def embedding(folder, text=None, image=None, instruction=RETAIL):
    processor, model = load(folder, tf.AutoModel)
    content = []
    if image:
        image = image.convert("RGB")
        image.thumbnail((768, 768))
        content.append({"type": "image"})
    if text:
        content.append({"type": "text", "text": text})
    turns = [{"role": "system", "content": instruction}, {"role": "user", "content": content}]
    prompt = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=[prompt], images=image and [image], return_tensors="pt")
    return torch.nn.functional.normalize(model(**inputs).last_hidden_state[0, -1], dim=0).tolist()


def qwen_inputs(folder, messages):
    processor, _ = load(folder, tf.AutoModelForImageTextToText)
    prompt = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    patch = processor.image_processor.patch_size
    images, videos = process_vision_info(messages, image_patch_size=patch, return_video_metadata=True)
    video = {}
    if videos:
        frames, metadata = map(list, zip(*videos, strict=True))
        video = {"videos": frames, "video_metadata": metadata, "do_sample_frames": False}
    return processor(text=[prompt], images=images, return_tensors="pt", **video)


def qwen_chat(folder, messages, **options):
    return generate(*load(folder, tf.AutoModelForImageTextToText), qwen_inputs(folder, messages), **options)


def image_inputs(folder, image, prompt, **processing):
    processor, _ = load(folder, tf.AutoModelForImageTextToText)
    turns = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": prompt}]}]
    text = processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
    return processor(text=[text], images=[image], return_tensors="pt", **processing)


def image_chat(folder, image, prompt):
    return generate(*load(folder, tf.AutoModelForImageTextToText), image_inputs(folder, image, prompt))


def audio_chat(folder, clips, prompt=None, messages=None):
    processor, model = load(folder, tf.Qwen2AudioForConditionalGeneration)
    text = f"<|audio_bos|><|AUDIO|><|audio_eos|>\n{prompt}\n"
    if messages:
        text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    inputs = processor(text=text, audio=clips, sampling_rate=16_000, return_tensors="pt")
    return generate(processor, model, inputs).strip()
