"""SmolVLM2: Idefics3's architecture, trained on video too."""

from typing import Any

import transformers

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.models.idefics3 import Idefics3
from mmhandlers.processing.frames import Stills

OPENING = "You are provided the following series of {count} frames from a {duration} [H:MM:SS] video.\n"


class SmolVlm2(Idefics3):
    name = "SmolVLM2"
    model_types = ("smolvlm",)
    float16 = "untried"
    stills = Stills(
        max_frames=64,
        opening=OPENING,
        caption="\nFrame from {minutes:02}:{seconds:02}:",
        closing="\n\n",
        is_one_tile=True,
    )

    def processor(self, checkpoint: Checkpoint) -> Any:
        # Its own treats images the same, but needs num2words, which is under the LGPL.
        return checkpoint.processor(transformers.Idefics3Processor)
