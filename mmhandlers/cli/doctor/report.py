"""What the checks found."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from mmhandlers.cli.doctor.memory import Gpu
from mmhandlers.errors import MMHandlersError


@dataclass
class Report:
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    faults: list[str] = field(default_factory=list)  # the endpoint would not start, or not answer
    gpu: Gpu | None = None  # the smallest that fits
    request: dict[str, Any] = field(default_factory=dict)  # one that this model should answer

    @contextmanager
    def catching(self) -> Iterator[None]:
        """Record an error as a fault, so that it ends one check and not the others."""
        try:
            yield
        except MMHandlersError as error:
            self.faults.append(str(error))

    def __str__(self) -> str:
        groups = {"note": self.notes, "warning": self.warnings, "FAULT": self.faults}
        lines = [f"{label}: {' '.join(text.split())}" for label, texts in groups.items() for text in texts]
        count = len(self.faults)
        verdict = f"{count} fault{'s' * (count > 1)} to fix before deploying." if count else "No fault found."
        return "\n".join([*lines, verdict])
