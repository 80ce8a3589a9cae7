"""What one request may spend on media."""

import threading
import time
from collections import defaultdict
from collections.abc import Callable, Container
from typing import Any, Literal, TypeVar

from mmhandlers.errors import LimitError
from mmhandlers.settings import PREFIX, Settings

Resource = Literal["bytes", "pixels", "pages", "seconds", "frames"]
LOOK_SECONDS = 0.05  # a deadline can be moved while a thread waits

T = TypeVar("T")

# The setting that caps each resource, and the caller's way out.
LIMITS: dict[Resource, tuple[str, str]] = {
    "bytes": ("max_request_bytes", "Send fewer or smaller files"),
    "pixels": ("max_request_pixels", "Send fewer or smaller images"),
    "pages": ("max_pages", "Select fewer with 'pages'"),
    "seconds": ("max_seconds", "Send shorter recordings, choose a stretch with 'start' and 'end'"),
    "frames": ("max_frames", "Ask for fewer frames"),
}


class Budget:
    """The running totals of one request, shared by the threads that load its media.

    A reader calls `spend` before it fills memory, since files that are read side by side would all pass
    a `check`. It calls `refund` for a file that fails half way, which then takes nothing from the others.
    """

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.deadline = time.monotonic() + settings.request_timeout
        self._spent: defaultdict[Resource, float] = defaultdict(float)
        self._lock = threading.Lock()
        self.waited = self._waited_until = 0.0  # seconds that went on other requests' work

    def check_time(self) -> None:
        if time.monotonic() >= self.deadline:
            raise self.refusal(
                "request_timeout", "the request took more than {} seconds", "Send less at once"
            )

    def wait_for(
        self, changed: threading.Condition, ready: Callable[[], T | None], holders: Container["Budget"]
    ) -> T:
        """Wait on a held condition until `ready` gives something, or the time is up.

        `holders` are the requests that have what is waited for.
        """
        while not (value := ready()):
            self.check_time()
            began, is_for_others = time.monotonic(), self not in holders
            changed.wait(LOOK_SECONDS)
            if is_for_others:
                self.note_waiting(time.monotonic() - began)
        return value

    def snapshot(self) -> dict[str, Any]:
        """What a worker process needs to check the limits itself."""
        with self._lock:
            return {"settings": self.settings, "deadline": self.deadline, "_spent": self._spent.copy()}

    def check_file(self, size: int) -> None:
        """Refuse a file of `size` bytes that is too large alone, or for what is left."""
        if size > self.settings.max_file_bytes:
            raise self.refusal("max_file_bytes", "the file has more than {} bytes", "Send a smaller one")
        self.check("bytes", size)

    def spend_file(self, size: int) -> None:
        self.check_file(size)
        self.spend("bytes", size)

    def check_picture(self, width: int, height: int) -> None:
        """Refuse one image, page or frame that is too large."""
        if width * height > self.settings.max_image_pixels:
            cause = f"the picture has {width} x {height} pixels, more than {{}}"
            raise self.refusal("max_image_pixels", cause, "Send a smaller one")

    def check(self, resource: Resource, amount: float) -> None:
        """Refuse an amount that does not fit in what is left."""
        setting, advice = LIMITS[resource]
        if self._spent[resource] + amount > getattr(self.settings, setting):
            raise self.refusal(setting, f"the request's media come to more than {{}} {resource}", advice)

    def spend(self, resource: Resource, amount: float) -> None:
        """Take all of `amount`, or refuse and take nothing."""
        with self._lock:
            self.check(resource, amount)
            self._spent[resource] += amount

    def refund(self, resource: Resource, amount: float) -> None:
        with self._lock:
            self._spent[resource] -= amount

    def note_waiting(self, seconds: float) -> None:
        """Count the last `seconds` as spent waiting for others: once, however many threads waited."""
        with self._lock:
            now = time.monotonic()
            self.waited += min(seconds, now - self._waited_until)
            self._waited_until = now

    def refusal(self, setting: str, cause: str, advice: str) -> LimitError:
        """The error for passing `setting`, whose value fills the {} in `cause`."""
        limit = f"{getattr(self.settings, setting):,}".removesuffix(".0")
        return LimitError(f"{cause.format(limit)}. {advice}, or raise {PREFIX}{setting.upper()}.")
