"""Made-up media, and the ways clients write them."""

import base64
import io
import json

import av
import numpy as np
import soundfile
from PIL import Image


def picture(seed=0, size=(160, 120)):
    blocks = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), dtype=np.uint8)
    return Image.fromarray(blocks).resize(size)


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(saved(data) if isinstance(data, Image.Image) else data).decode()


def uri(image):
    return f"data:image/png;base64,{b64(image)}"


def document(pages, format="TIFF", **options):
    first, *rest = (page.copy() for page in pages)  # saving leaves encoder settings on an image
    return saved(first, format, save_all=True, append_images=rest, **options)


def sound(seed=0, seconds=1.0, rate=16_000):
    """A new note every quarter of a second, in 16-bit steps so that a WAV holds it exactly."""
    count = int(seconds * rate)
    notes = np.random.default_rng(seed).uniform(200, 3000, int(seconds * 4) + 1)
    wave = np.sin(2 * np.pi * np.cumsum(notes[np.arange(count) * 4 // rate]) / rate)
    return (np.round(wave * 8000) / 32768).astype(np.float32)


def wav(samples, rate=16_000):
    file = io.BytesIO()
    soundfile.write(file, samples, rate, format="WAV")
    return file.getvalue()


def movie(frames, fps=10):
    """Lossless, so that a test knows every pixel."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264rgb", rate=fps, options={"crf": "0"})
        stream.width, stream.height = frames[0].size
        stream.pix_fmt = "rgb24"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return file.getvalue()


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def image_part(image, **keys):
    return {"type": "image", "image": uri(image), **keys}


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def one_request(build, seed=0):
    """A small greedy request for the task of a tiny build; the seed changes its media alone."""
    if build in ("qwen3_vl_embedding", "clip"):
        return {"image_base64": b64(picture(seed)), "text": "red shoes"}
    if build == "qwen2_audio":
        return {"audio_base64": b64(wav(sound(seed, 1 + seed % 3))), "temperature": 0}
    return {"image": b64(picture(seed, (160 + 40 * (seed % 3), 120))), "question": "What?", "temperature": 0}


def content_of(reply):
    """The text or vector in any task's reply."""
    reply = reply[0] if isinstance(reply, list) else reply
    if "output" in reply:
        return reply["output"][0]
    return next(reply[key] for key in ("embedding", "generated_text", "answer") if key in reply)
