"""Log in to the Hub, and put its failures into one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from mmhandlers.errors import MMHandlersError, StartupError

HINTS = {
    401: "Run `hf auth login` with a valid token.",
    402: "Add a payment method to the account.",
    403: "The token must be able to write repos and manage endpoints, and billing must be set up.",
}


def log_in() -> tuple[HfApi, str]:
    """The client, and the user's name."""
    if not (token := get_token()):
        raise StartupError("You are not logged in to Hugging Face. Run `hf auth login`, or set HF_TOKEN.")
    api = HfApi(token=token)
    return api, api.whoami()["name"]


@contextmanager
def talking_to_the_hub() -> Iterator[None]:
    try:
        yield
    except MMHandlersError:
        raise
    except HfHubHTTPError as error:
        status = error.response.status_code
        said = " ".join((error.server_message or str(error)).split()).rstrip(".")
        hint = HINTS.get(status, "Running the command again is safe.")
        raise StartupError(f"The Hub answered HTTP {status}: {said}. {hint}") from error
    except Exception as error:
        # The library's versions use different HTTP clients, whose errors share no base class.
        if not type(error).__module__.startswith(("httpx", "huggingface_hub")):
            raise
        raise StartupError(
            f"Could not talk to the Hub ({type(error).__name__}). Check the names and the network, then run "
            "the command again."
        ) from error
