"""How a model turns the similarity of an image and a label into a probability."""

from dataclasses import dataclass


@dataclass(frozen=True)
class LabelScale:
    factor: float = 20.0  # where a model has learnt none: the usual training temperature, 0.05
    bias: float = 0.0
    is_independent: bool = False  # a sigmoid for each label, in place of a softmax over all
