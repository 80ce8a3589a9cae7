"""LightOnOCR. Its repos give Mistral 3's model type, though their tensors have other names."""

from typing import Any

import transformers

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.models.mistral3 import Mistral3
from mmhandlers.processing.reading import Reader


class AutoLightOnOcr:
    """An auto class that goes by no model type."""

    @staticmethod
    def from_pretrained(source: str, **options: Any) -> Any:
        return transformers.LightOnOcrForConditionalGeneration.from_pretrained(source, **options)

    @staticmethod
    def from_config(config: Any, **_: Any) -> Any:
        return transformers.LightOnOcrForConditionalGeneration(config)


class LightOnOcr(Mistral3):
    name = "LightOnOCR"
    model_types = ("lighton_ocr",)
    architectures = ("LightOnOCRForConditionalGeneration", "LightOnOcrForConditionalGeneration")
    task = "ocr"
    auto_class = AutoLightOnOcr
    reader = Reader(text="", table="", formula="")  # it was trained on pages with no prompt

    def processor(self, checkpoint: Checkpoint) -> Any:
        return checkpoint.processor(transformers.LightOnOcrProcessor)
