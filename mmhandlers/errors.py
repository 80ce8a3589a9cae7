"""The errors that mmhandlers raises. The host sends their text to the caller, so it is always our own."""


class MMHandlersError(Exception):
    """Base of every error below."""


class StartupError(MMHandlersError, RuntimeError):
    """The settings, the installed packages or the model's files are wrong: the operator must act."""


class InferenceError(MMHandlersError, RuntimeError):
    """A valid request could not be answered, for example for lack of memory."""


class InputError(MMHandlersError, ValueError):
    """The request is wrong: the caller must act."""


class MediaError(InputError):
    """An image, document, recording or video could not be fetched or decoded."""


class LimitError(InputError):
    """The request is past a limit on size or time."""


class DeadlineError(LimitError):
    """The request ran out of time."""
