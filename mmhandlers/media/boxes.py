"""Rectangles on a page, with y growing downwards."""

from collections.abc import Iterable
from typing import NamedTuple


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, boxes: Iterable["Box"]) -> "Box":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    @property
    def width(self) -> float:
        return max(0, self.right - self.left)

    @property
    def height(self) -> float:
        return max(0, self.bottom - self.top)

    @property
    def area(self) -> float:
        return self.width * self.height

    def clipped(self, to: "Box") -> "Box":
        """The part that lies in another box. Where none does, it has no area."""
        return Box(
            max(self.left, to.left),
            max(self.top, to.top),
            min(self.right, to.right),
            min(self.bottom, to.bottom),
        )

    def share_in(self, other: "Box") -> float:
        return self.clipped(other).area / self.area if self.area else 0

    def grown(self, across: float, down: float) -> "Box":
        return Box(self.left - across, self.top - down, self.right + across, self.bottom + down)

    def scaled(self, across: float, down: float) -> "Box":
        return Box(self.left * across, self.top * down, self.right * across, self.bottom * down)

    def moved(self, across: float, down: float) -> "Box":
        return Box(self.left + across, self.top + down, self.right + across, self.bottom + down)

    def turned(self, degrees: int) -> "Box":
        """Follow a page that is turned clockwise. The box must be in fractions of it."""
        box = self
        for _ in range(degrees % 360 // 90):
            box = Box(1 - box.bottom, box.left, 1 - box.top, box.right)
        return box


WHOLE = Box(0, 0, 1, 1)


def clusters(boxes: list[Box], across: float, down: float) -> list[list[int]]:
    """Group the indices of boxes whose gaps are under `across` and `down`, from the top of the page."""
    groups: list[tuple[Box, list[int]]] = []
    for index in sorted(range(len(boxes)), key=lambda each: boxes[each].top):
        box, members = boxes[index], [index]
        while near := [group for group in groups if box.grown(across, down).clipped(group[0]).area]:
            groups = [group for group in groups if group not in near]
            box = Box.around([box, *(group[0] for group in near)])
            members = [member for group in near for member in group[1]] + members
        groups.append((box, members))
    return [sorted(members) for _, members in sorted(groups, key=lambda group: group[0].top)]
