"""Say that a request's time is up, and whether it went on the request's own work or on others'."""

from mmhandlers.errors import BusyError, DeadlineError, LimitError
from mmhandlers.media.budget import Budget


def time_is_up(budget: Budget) -> DeadlineError | None:
    try:
        budget.check_time()
    except LimitError as error:
        allowed = budget.settings.request_timeout
        if budget.waited > allowed / 2:
            return BusyError(
                f"The server is busy: this request spent most of its {allowed:g} seconds waiting for others. "
                "Try again later."
            )
        return DeadlineError(f"Out of time: {error}")
    return None


def check_time(budget: Budget) -> None:
    if error := time_is_up(budget):
        raise error
