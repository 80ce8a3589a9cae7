"""A task's helper model: a small network that takes one picture or recording, and gives arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import InferenceError, StartupError
from mmhandlers.media.parts import Audio, Picture, naming
from mmhandlers.processing.builder import Prompt
from mmhandlers.processing.jobs import Predict, Prediction

WARM_UP_SIDE = 224


@dataclass(frozen=True, kw_only=True)
class HelperPrompt(Prompt):
    """One Predict job, ready for its network."""

    helper: str
    outputs: tuple[str, ...]


class Predictor:
    """Only `encode` may be called off the thread that owns the device."""

    def __init__(self, name: str, checkpoint: Checkpoint) -> None:
        self.name = name
        self.source = checkpoint.files.source
        auto_class, self.processor = helper_parts(checkpoint)
        self.network = checkpoint.network(auto_class)
        self.rate: int | None = getattr(self.processor, "sampling_rate", None)  # None for one that sees

    def warm_up_job(self) -> Predict:
        if self.rate:
            return Predict(self.name, Audio(np.zeros(self.rate, np.float32), self.rate, "audio"), ())
        return Predict(self.name, Picture.of(Image.new("RGB", (WARM_UP_SIDE, WARM_UP_SIDE), "white")), ())

    def encode(self, job: Predict) -> HelperPrompt:
        medium = job.medium
        if isinstance(medium, Picture) and not self.rate:
            with naming(medium.field):
                image = medium.render(None)
            # Named, or a picture that is 1 or 3 pixels high would pass for channels first.
            pixels = np.array(image).transpose(2, 0, 1)
            inputs = self.processor(pixels, input_data_format="channels_first", return_tensors="pt")
        elif isinstance(medium, Audio) and medium.rate == self.rate:
            inputs = self.processor(medium.samples, sampling_rate=self.rate, return_tensors="pt")
        else:
            taken = f"Audio at {self.rate} Hz" if self.rate else "a Picture"
            raise InferenceError(f"The task gave its helper '{self.name}' another medium than {taken}.")
        tensors = {name: value for name, value in inputs.items() if isinstance(value, torch.Tensor)}
        return HelperPrompt(tensors, helper=self.name, outputs=tuple(job.outputs))

    def predict(self, prompts: Sequence[HelperPrompt]) -> list[Prediction | InferenceError]:
        """Run prompts of one shape, which ask for the same outputs, in one pass."""
        inputs = {name: torch.cat([each.inputs[name] for each in prompts]) for name in prompts[0].inputs}
        given = self.network(**{name: value.to(self.network.device) for name, value in inputs.items()})
        offered = [
            name
            for name, value in given.items()
            if isinstance(value, torch.Tensor) and value.shape[:1] == (len(prompts),)
        ]
        if unknown := [name for name in prompts[0].outputs if name not in offered]:
            raise InferenceError(
                f"The task asked '{self.name}' for {unknown[0]}, but that helper gives {', '.join(offered)}."
            )
        arrays = {name: given[name].cpu().numpy() for name in prompts[0].outputs}
        return [
            self._result({name: array[row].copy() for name, array in arrays.items()})
            for row in range(len(prompts))
        ]

    def _result(self, outputs: Mapping[str, np.ndarray]) -> Prediction | InferenceError:
        if any(np.isnan(array).any() for array in outputs.values()):  # an infinity may be a mask
            return InferenceError(f"The helper model '{self.name}' gave NaN. Check its weights.")
        return Prediction(outputs=outputs, labels=dict(self.network.config.id2label or {}), prompt_tokens=0)


def helper_parts(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Find the Auto class that builds a helper with its saved head, and load its processor."""
    config = checkpoint.config()
    saved = (config.architectures or [""])[0]
    for head in (name for name in dir(transformers) if name.startswith("AutoModel")):
        auto_class = getattr(transformers, head)
        classes = auto_class._model_mapping.get(type(config), ())
        named = [each.__name__ for each in (classes if isinstance(classes, tuple) else [classes])]
        if saved in named or getattr(config, "auto_map", {}).get(head, "").endswith(f".{saved}"):
            break
    else:
        raise StartupError(
            f"transformers has no Auto class for '{saved}', which 'architectures' names in the config of "
            f"{checkpoint.files.source}. Use a helper model that save_pretrained wrote."
        )
    hears = type(config) in transformers.FEATURE_EXTRACTOR_MAPPING
    reader = transformers.AutoFeatureExtractor if hears else transformers.AutoImageProcessor
    return auto_class, checkpoint.processor(reader)
