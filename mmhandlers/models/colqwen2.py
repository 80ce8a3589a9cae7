"""ColQwen2: a vector for each token of a page or a query, compared by late interaction."""

from dataclasses import replace

import torch
import transformers
from PIL import Image

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.errors import InputError
from mmhandlers.media.loading import Intake
from mmhandlers.media.parts import Message, Picture, Text, parts_of
from mmhandlers.models.family import Family, ModelKind
from mmhandlers.network.model import Model
from mmhandlers.processing.builder import TEXT_SLICE, Inputs, Prompt, PromptBuilder
from mmhandlers.processing.control_tokens import ControlTokens
from mmhandlers.processing.jobs import Embed, Job
from mmhandlers.processing.labels import LabelScale
from mmhandlers.processing.sizing import QwenSizer
from mmhandlers.processing.visuals import VisualFitter

INPUTS = ("input_ids", "attention_mask", "pixel_values", "image_grid_thw")


class ColQwen2(Family):
    name = "ColQwen2"
    model_types = ("colqwen2",)
    kinds = ("embedding",)
    task = "vl-embedding"
    auto_class = transformers.AutoModelForPreTraining
    float16 = "risky"
    has_chat_template = False

    def load(self, checkpoint: Checkpoint, kind: ModelKind) -> Model:
        return _Retriever(_Prompts(checkpoint), checkpoint.network(self.auto_class), self)


class _Prompts(PromptBuilder):
    """A prompt holds one picture, or text. The task splits whatever holds more."""

    intake = Intake(("image",))
    takes_instruction = reranks = False
    embeds_tokens = True
    label_scale = LabelScale(1.0)  # its score is a sum over the label's tokens

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.processor = checkpoint.processor()
        super().__init__(checkpoint, self.processor.tokenizer)
        self.control = ControlTokens(self.tokenizer)
        self.visuals = VisualFitter(QwenSizer(self.processor), checkpoint.settings)

    def warm_up_jobs(self) -> list[Job]:
        parts = (Picture.of(Image.new("RGB", (64, 64))), Text("Hello"))
        return [Embed((Message("user", (part,)),)) for part in parts]

    def working_bytes(self, job: Job) -> int:
        return self.visuals.working_bytes(parts_of(job.messages, Picture), [], 1)

    def encode(self, job: Job) -> Prompt:
        pictures = parts_of(job.messages, Picture)
        text = "\n".join(part.text for part in parts_of(job.messages, Text))
        if any(message.role == "system" for message in job.messages):
            raise InputError("This model takes no instruction or system turn; remove it.")
        if len(pictures) + bool(text) > 1:
            raise InputError("This model reads one image, or text, at a time. Give each a job of its own.")
        prompt = self._page(pictures[0], job) if pictures else self._query(text, job)
        inputs = {name: value for name, value in prompt.inputs.items() if name in INPUTS}
        return self.complete(replace(prompt, inputs=inputs), job)

    def _page(self, picture: Picture, job: Job) -> Prompt:
        room = self.context - self.measure_text(self.processor.visual_prompt_prefix, job)
        visuals = self.visuals.fit([picture], [], room)
        options = self.visuals.sizer.processor_options(visuals.sizings)
        inputs = dict(self.processor(images=visuals.images, **options))
        inputs["pixel_values"] = inputs["pixel_values"][0]  # so that pages of any size can share a batch
        patch = self.processor.image_processor.patch_size
        sizes = [[width * patch, height * patch] for _, height, width in inputs["image_grid_thw"].tolist()]
        pages = [picture.page] if picture.page else []
        return Prompt(inputs, given={"images": sizes, "pages": pages}, warnings=visuals.warnings)

    def _query(self, text: str, job: Job) -> Prompt:
        def inputs_for(kept: str) -> Inputs:
            return dict(self.processor(text=[self.control.hide(kept)]))

        if not (isinstance(job, Embed) and job.truncate):
            self.measure_text(text, job)
            return Prompt(inputs_for(text))
        kept = text[: max(TEXT_SLICE, 16 * self.context)]  # no usual token is longer
        while (taken := (inputs := inputs_for(kept))["input_ids"].shape[1]) > self.context and kept:
            kept = kept[: len(kept) * self.context // taken]
        return Prompt(inputs, warnings=("The text was cut to fit the model's context.",) * (kept != text))


class _Retriever(Model):
    pad_side = "right"  # so that a token's position does not depend on the rest of the batch

    def embed(self, inputs: Inputs) -> torch.Tensor:
        """Compute [batch, tokens, width]."""
        placed = self.place(inputs)
        if "pixel_values" in inputs:
            pages = placed["pixel_values"].split(inputs["image_grid_thw"].prod(dim=1).tolist())
            placed["pixel_values"] = torch.nn.utils.rnn.pad_sequence(list(pages), batch_first=True)
        return self.network(**placed, use_cache=False).embeddings
