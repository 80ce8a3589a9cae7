"""The three ways to answer a case. Each runs in a process of its own, so that its memory is its own."""

import base64
import io
import logging.handlers
import os
import pickle
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import soundfile
from PIL import Image

from benchmarks.speed.workloads import INSTRUCTION, Case

ONE_TILE = 512


class Plain:
    """The processor, then generate() with its cache on or a forward pass, one item at a time."""

    def __init__(self, source: str, task: str, device: str) -> None:
        import torch
        import transformers as tf

        self.task = task
        self.processor = tf.AutoProcessor.from_pretrained(source)
        self.is_audio = hasattr(self.processor, "audio_token") and hasattr(
            self.processor, "feature_extractor"
        )
        loader = tf.Qwen2AudioForConditionalGeneration if self.is_audio else tf.AutoModelForImageTextToText
        dtype = getattr(torch, dtype_of(source, task, device))
        self.model = (tf.AutoModel if task == "embed" else loader).from_pretrained(
            source, dtype=dtype, device_map=device, use_kernels=False
        )
        self.sizing = {"size": {"longest_edge": ONE_TILE}} if "SmolVLM" in source else {}

    def warm_up(self) -> None:
        """The request that mmhandlers answers before its constructor returns."""
        file = io.BytesIO()
        if self.is_audio:
            soundfile.write(file, [0.0] * 16_000, 16_000, format="WAV")
        else:
            Image.new("RGB", (64, 64)).save(file, "PNG")
        self.answer(Case([{"text": "Hello", "audio" if self.is_audio else "image": file.getvalue()}], 2))

    def answer(self, case: Case) -> list:
        return [self._one(page, case.max_new_tokens) for item in case.items for page in pages_of(item)]

    def _one(self, item: dict, max_new_tokens: int):
        import torch

        media = {}
        if "image" in item:
            media = {"images": [self._image(item["image"])], "images_kwargs": self.sizing}
        elif "audio" in item:
            media = {
                "audio": [soundfile.read(io.BytesIO(item["audio"]), dtype="float32")[0]],
                "sampling_rate": 16_000,
            }
        text = prompt_of(self.processor, item, self.task)
        if text.startswith("<bos>"):  # as apply_chat_template tokenises it
            media["add_special_tokens"] = False
        inputs = self.processor(text=[text], return_tensors="pt", **media).to(
            self.model.device, self.model.dtype
        )
        with torch.inference_mode():
            if self.task == "embed":
                return torch.nn.functional.normalize(
                    self.model(**inputs).last_hidden_state[0, -1].float(), dim=0
                ).tolist()
            tokens = self.model.generate(
                **inputs, max_new_tokens=max_new_tokens, do_sample=False, use_cache=True
            )
        return self.processor.tokenizer.decode(
            tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )

    def _image(self, source) -> Image.Image:
        image = image_of(source)
        if self.task == "embed":
            image.thumbnail((768, 768))
        elif type(self.processor).__name__.startswith("Qwen"):
            from qwen_vl_utils import fetch_image

            return fetch_image({"image": image}, self.processor.image_processor.patch_size)
        return image


class Ours:
    def __init__(self, source: str, task: str, device: str) -> None:
        from mmhandlers import EndpointHandler

        self.task = task
        name = {
            "embed": "vl-embedding",
            "ocr": "ocr",
            "chat": "audio-chat" if "audio" in Path(source).name else "vl-chat",
        }[task]
        warnings = logging.handlers.BufferingHandler(capacity=1000)
        logging.getLogger("mmhandlers.engine").addHandler(warnings)
        self.handler = EndpointHandler(
            source,
            task=name,
            device=device,
            dtype=dtype_of(source, task, device),
            max_pixels=ONE_TILE**2 if "SmolVLM" in source else None,
            batch_mb=None if device == "cpu" else kv_bytes() // 10**6,
        )
        if said := [record.getMessage() for record in warnings.buffer if record.levelno >= logging.WARNING]:
            sys.exit(f"The fastest path stepped aside at start-up, so there is nothing to time. {said}")

    def answer(self, case: Case) -> list:
        if case.from_many_clients:
            with ThreadPoolExecutor(len(case.items)) as clients:
                alone = (Case([item], case.max_new_tokens) for item in case.items)
                return [output for (output,) in clients.map(self.answer, alone)]
        options = {"max_new_tokens": case.max_new_tokens, "temperature": 0} if case.max_new_tokens else {}
        if self.task == "ocr":
            options["stop_loops"] = (
                False  # a random model loops, and stopping it would be a saving of another kind
            )
        replies = self.handler(
            {"inputs": [{"messages": [self._turn(item)]} for item in case.items], "parameters": options}
        )
        if self.task == "ocr":
            return [page["text"] for reply in replies for page in reply["pages"]]
        return [
            reply["output"][0] if "output" in reply else reply.get("embedding") or reply["generated_text"]
            for reply in replies
        ]

    def _turn(self, item: dict) -> dict:
        media = [
            {"type": "file", "file": base64.b64encode(item[kind]).decode()} for kind in item.keys() - {"text"}
        ]
        return {"role": "user", "content": [*media, item["text"]]}


class Vllm:
    """Its offline engine, with its own prefix and image caches on. Text and images only."""

    def __init__(self, source: str, task: str, device: str) -> None:
        import torch
        import transformers as tf
        from vllm import LLM

        self.task = task
        self.processor = tf.AutoProcessor.from_pretrained(source)
        if device == "cpu":
            options = dict(
                enforce_eager=True,
                distributed_executor_backend="uni",
                kv_cache_memory_bytes=10**9,
                max_model_len=2048,
            )
        else:
            free, total = torch.cuda.mem_get_info()  # it refuses to start unless its share is free
            options = dict(
                gpu_memory_utilization=0.9 * free / total,
                kv_cache_memory_bytes=kv_bytes(),
                max_model_len=8192,
            )
        options["dtype"] = dtype_of(source, task, device)
        if task == "embed":
            options |= dict(runner="pooling", convert="embed")
        if "SmolVLM" in source:
            options["mm_processor_kwargs"] = {"size": {"longest_edge": ONE_TILE}}
        self.engine = LLM(source, skip_mm_profiling=True, limit_mm_per_prompt={"image": 1}, **options)

    def answer(self, case: Case) -> list:
        from vllm import SamplingParams

        prompts = [
            {"prompt": prompt_of(self.processor, page, self.task)}
            | ({"multi_modal_data": {"image": image_of(page["image"])}} if "image" in page else {})
            for item in case.items
            for page in pages_of(item)
        ]
        if self.task == "embed":
            return [output.outputs.embedding for output in self.engine.embed(prompts, use_tqdm=False)]
        sampling = SamplingParams(temperature=0, max_tokens=case.max_new_tokens)
        return [output.outputs[0].text for output in self.engine.generate(prompts, sampling, use_tqdm=False)]


def dtype_of(source: str, task: str, device: str) -> str:
    """What mmhandlers chooses by default. Every contender gets the same."""
    import torch

    if device == "cpu":
        return "float32"
    prefers_float16 = task == "ocr" or "audio" in Path(source).name
    return "float16" if prefers_float16 or torch.cuda.get_device_capability() < (8, 0) else "bfloat16"


def kv_bytes() -> int:
    """The contenders share the card, so each engine gets an eighth of it for its KV cache."""
    import torch

    return torch.cuda.mem_get_info()[1] // 8


def wait_for_full_speed(handler) -> None:
    """On a CPU it answers at once, and packs its weights between requests."""
    while handler._service.engine.packer.pending:
        time.sleep(0.01)


def prompt_of(processor, item: dict, task: str) -> str:
    media = [{"type": kind, kind: ""} for kind in item.keys() - {"text"}]
    system = [{"role": "system", "content": INSTRUCTION}] if task == "embed" else []
    turn = {"role": "user", "content": [*media, {"type": "text", "text": item["text"]}]}
    return processor.apply_chat_template([*system, turn], tokenize=False, add_generation_prompt=True)


def image_of(source) -> Image.Image:
    return source if isinstance(source, Image.Image) else Image.open(io.BytesIO(source)).convert("RGB")


def pages_of(item: dict):
    if "pdf" not in item:
        yield item
        return
    import pypdfium2

    for page in pypdfium2.PdfDocument(item["pdf"]):
        yield {"image": page.render(scale=200 / 72).to_pil().convert("RGB"), "text": item["text"]}


def peak_bytes(device: str) -> int:
    if device == "cpu":
        # Not ru_maxrss, which starts at the parent's peak.
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    return sys.modules["torch"].cuda.max_memory_allocated()


def serve(name: str, source: str, task: str, device: str) -> None:
    """Answer pickled cases from standard input."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # libraries print
    contender = {"plain": Plain, "ours": Ours, "vllm": Vllm}[name](source, task, device)
    loaded = time.time()
    if name == "plain":
        contender.warm_up()
    ready = time.time()
    if name == "ours":
        wait_for_full_speed(contender.handler)
    replies.write(pickle.dumps({"loaded": loaded, "ready": ready, "packed": time.time()}))
    while command := pickle.load(sys.stdin.buffer):
        case, limits = command
        if case.earlier and name != "plain":  # which keeps nothing between calls
            contender.answer(case.earlier)
        if limits:
            from benchmarks.speed.floor import floor_seconds

            replies.write(pickle.dumps(floor_seconds(contender, case, limits)))
            continue
        began = time.perf_counter()
        outputs = contender.answer(case)
        replies.write(
            pickle.dumps(
                {"seconds": time.perf_counter() - began, "outputs": outputs, "peak": peak_bytes(device)}
            )
        )


if __name__ == "__main__":
    serve(*sys.argv[1:])
