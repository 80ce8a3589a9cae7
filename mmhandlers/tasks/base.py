"""What every task is."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from mmhandlers.errors import InputError, MMHandlersError
from mmhandlers.media.parts import Message, Messages, Text
from mmhandlers.models.family import ModelKind
from mmhandlers.payload.options import GenerationOptions, Options
from mmhandlers.payload.request import Dialect, Item, Request
from mmhandlers.processing.jobs import Job, Sampling
from mmhandlers.settings import Settings

Outcome = dict[str, Any] | MMHandlersError


class Task(ABC):
    """Turns an item into jobs, and their results into a reply. It never calls the model.

    `prepare` and `finish` may run on several threads at once, so they keep no state.
    """

    name: ClassVar[str] = "custom"
    model_kind: ClassVar[ModelKind] = "vision"
    default_model: ClassVar[str | None] = None
    options: ClassVar[type[Options]] = GenerationOptions
    prefers_float16: ClassVar[bool] = False  # on a GPU, over bfloat16
    keeps_partial_results: ClassVar[bool] = False  # `finish` gets a failed job's error in its result's place
    dialect: ClassVar[Dialect] = Dialect()

    def __init__(self, model: Any, settings: Settings) -> None:
        self.model = model  # its prompt builder
        self.settings = settings

    @abstractmethod
    def prepare(self, item: Item) -> Iterable[Job]:
        """The jobs that answer one item. Raise InputError for an item that cannot be answered."""

    @abstractmethod
    def finish(self, item: Item, results: Sequence[Any]) -> Mapping[str, Any]:
        """The item's reply, from its jobs' results in order. `details` and `warnings` are added to it."""

    def reply(self, request: Request, outcomes: Sequence[Outcome]) -> Any:
        """The whole reply: a list for a batch, with errors in place; else one object, or its error raised."""
        if request.is_batch:
            return [in_band(outcome) for outcome in outcomes]
        return raised(outcomes[0])


def in_band(outcome: Outcome) -> dict[str, Any]:
    return {"error": str(outcome)} if isinstance(outcome, MMHandlersError) else outcome


def raised(outcome: Outcome) -> dict[str, Any]:
    if isinstance(outcome, MMHandlersError):
        raise outcome
    return outcome


def listed_if_bare(request: Request, reply: Any) -> Any:
    """InferenceClient sends a lone image as `inputs`, and wants a list of one back."""
    item = request.items[0]
    return (
        [reply] if not request.is_batch and isinstance(item, Item) and item.form.startswith("bare") else reply
    )


def sampling_from(
    options: GenerationOptions,
    max_new_tokens: int,
    temperature: float | None = None,
    repetition_penalty: float | None = None,
    schema: Mapping[str, Any] | None = None,
) -> Sampling:
    """The caller's options over a task's defaults. Where both are silent, the model's own config decides."""
    schema = schema or (options.response_format.required if options.response_format else None)
    if schema and options.stop:
        raise InputError(
            "it could cut the JSON that the schema asks for. Send one or the other.", field="stop"
        )
    if options.do_sample is False:
        temperature = 0
    elif options.temperature is not None:
        temperature = options.temperature
    elif options.do_sample and not temperature:
        temperature = 1.0
    return Sampling(
        max_new_tokens=options.max_new_tokens or max_new_tokens,
        temperature=temperature,
        top_p=options.top_p,
        top_k=options.top_k,
        repetition_penalty=options.repetition_penalty or repetition_penalty,
        seed=options.seed,
        stop=options.stop,
        schema=schema,
    )


def with_system(messages: Messages, system: str | None) -> Messages:
    if not system:
        return messages
    if messages[0].role == "system":
        raise InputError(
            "The messages already open with a system turn; remove it, or the option that adds one."
        )
    return (Message("system", (Text(system),)), *messages)
