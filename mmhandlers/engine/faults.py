"""What a failed pass means: a fault of its sequences, or a device that will never work again."""

from typing import Any

from mmhandlers.checkpoint.placement import problem_with
from mmhandlers.errors import MMHandlersError, detached


class DeviceLost(BaseException):
    """The CUDA context is broken. It is no Exception, so that no recovery on the way up swallows it."""


def diagnose(failure: Exception, network: Any) -> MMHandlersError:
    """Our own error for the failure, holding none of the pass's tensors. Raises if the device is lost."""
    error = detached(failure)
    check_devices(network)
    return error


def check_devices(network: Any) -> None:
    for device in {weight.device for weight in network.parameters() if weight.is_cuda}:
        if (problem := problem_with(device)) and "out of memory" not in problem:
            raise DeviceLost(problem)
