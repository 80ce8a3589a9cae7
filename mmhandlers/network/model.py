"""A network with its prompt builder: what the engine runs."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from mmhandlers.hostcompat.masks import allow_own_masks
from mmhandlers.network.decoder import Decoder
from mmhandlers.processing.builder import Inputs, Prompt, PromptBuilder
from mmhandlers.processing.jobs import Generate, Job

if TYPE_CHECKING:
    from mmhandlers.models.family import Family


class Model:
    """Runs transformers' own forward pass and loop. Only `encode` may be called off the engine's thread."""

    pad_side = "left"
    decoder: Decoder | None = None  # set by the engine when it takes the fast path

    def __init__(self, builder: PromptBuilder, network: Any, family: "Family") -> None:
        self.builder = builder
        self.network = network
        self.family = family
        allow_own_masks()

    def encode(self, job: Job) -> Prompt:
        prompt = self.builder.encode(job)
        if not self.decoder:
            return prompt
        draft = self.builder.draft_tokens(job.draft) if isinstance(job, Generate) else ()
        return replace(prompt, positions=self.decoder.positions_of(prompt.inputs), draft=draft)

    def generate(self, inputs: Inputs, **controls: Any) -> None:
        """Run transformers' own decoding loop; the controls choose and collect the tokens."""
        self.network.generate(**self.place(inputs), **controls)

    def embed(self, inputs: Inputs) -> torch.Tensor:
        """Compute [batch, width], for a model that was loaded to embed."""
        raise NotImplementedError

    def pool(self, last_hidden: torch.Tensor) -> torch.Tensor:
        """Make vectors from the final hidden state of each prompt's last token."""
        return last_hidden

    def make_decoder(self) -> Decoder:
        return Decoder(self.network, self.place, self.family)

    def place(self, inputs: Inputs) -> Inputs:
        """Move inputs to the network's device, and pixels and spectra to its dtype."""
        device, dtype = self.network.device, self.network.dtype
        return {
            name: value.to(device, dtype if value.is_floating_point() and value.ndim > 1 else None)
            if isinstance(value, torch.Tensor)
            else value
            for name, value in inputs.items()
        }
