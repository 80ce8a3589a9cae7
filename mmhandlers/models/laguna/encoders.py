"""The two tile encoders. `prepare` needs no network; `features` gives [tiles, rows, width]."""

import numpy as np
import torch
import transformers
from PIL import Image

from mmhandlers.checkpoint.loading import Checkpoint
from mmhandlers.models.laguna.tiles import Tile
from mmhandlers.processing.builder import Inputs


class PixelStatistics:
    """`pil`: each tile's channel means and deviations."""

    def __init__(self, side: int) -> None:
        self.side = side
        self.tile_pixels = side**2

    def prepare(self, crops: list[Image.Image], tiles: list[Tile]) -> Inputs:
        small = np.stack(
            [np.asarray(crop.resize((self.side, self.side), Image.Resampling.BICUBIC)) for crop in crops]
        )
        pixels = torch.from_numpy(small).float().div(255).flatten(1, 2)
        positions = torch.tensor([tile.raw_position for tile in tiles])
        return {"statistics": torch.cat([pixels.mean(dim=1), pixels.std(dim=1), positions], dim=1)}

    def features(self, inputs: Inputs) -> torch.Tensor:
        return inputs["statistics"][:, None]


class VisionTower:
    """`hf`: a transformers image encoder."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.image_processor = checkpoint.processor(transformers.AutoImageProcessor)
        network = checkpoint.network(transformers.AutoModel)
        self.is_bare_tower = hasattr(network, "vision_model")
        self.network = network.vision_model if self.is_bare_tower else network  # frees the text tower
        self.tile_pixels = self.prepare([Image.new("RGB", (64, 64))], [])["pixel_values"].numel() // 3

    def prepare(self, crops: list[Image.Image], tiles: list[Tile]) -> Inputs:
        return dict(self.image_processor(images=crops, return_tensors="pt"))

    def features(self, inputs: Inputs) -> torch.Tensor:
        weight = next(self.network.parameters())
        inputs = {name: value.to(weight.device) for name, value in inputs.items()}
        inputs["pixel_values"] = inputs["pixel_values"].to(weight.dtype)
        if self.is_bare_tower:
            rows = self.network(pixel_values=inputs["pixel_values"]).last_hidden_state
        elif hasattr(self.network, "get_image_features"):
            rows = self.network.get_image_features(**inputs).pooler_output
        else:
            output = self.network(**inputs)
            rows = next(
                output[name]
                for name in ("last_hidden_state", "pooler_output", "image_embeds")
                if name in output
            )
        return rows.float().reshape(len(rows), -1, rows.shape[-1])
