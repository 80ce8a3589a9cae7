"""Typed request options, and our own words for what is wrong with them."""

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from mmhandlers.errors import InputError


def _not_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _number_as_text(value: Any) -> Any:
    """The host turns `?pages=3` into a number."""
    return str(value) if type(value) is int else value


def _one_or_many(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _page_list(value: Any) -> Any:
    return ",".join(map(str, value)) if isinstance(value, list) else _number_as_text(value)


NUMERIC = BeforeValidator(_not_boolean)
Count = Annotated[int, Field(gt=0, lt=2**53), NUMERIC]
Positive = Annotated[float, Field(gt=0, le=1e6), NUMERIC]
NonNegative = Annotated[float, Field(ge=0, le=1e6), NUMERIC]
# The length constraint makes pydantic read the string, which refuses a lone surrogate.
Words = Annotated[str, Field(min_length=0), BeforeValidator(_number_as_text)]
Stop = Annotated[str, Field(min_length=1, max_length=256)]


class Fields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class MediaOptions(Fields):
    """Options that may stand on one part of a message, or on the whole item."""

    max_pixels: Count | None = None
    fps: Positive | None = None
    nframes: Count | None = None
    pages: Annotated[str, Field(max_length=4096), BeforeValidator(_page_list)] | None = None
    password: Words | None = Field(None, repr=False)
    sample_rate: Count | None = None


class PartOptions(MediaOptions):
    """The keys that qwen-vl-utils reads on a part."""

    min_pixels: Count | None = None
    resized_height: Count | None = None
    resized_width: Count | None = None
    min_frames: Count | None = None
    max_frames: Count | None = None
    total_pixels: Count | None = None
    sample_fps: Positive | None = None


class Options(MediaOptions):
    """The options of every task. A task's own are fields of a subclass."""

    details: bool = False


class GenerationOptions(Options):
    """The options of every task that generates text."""

    max_new_tokens: Count | None = None
    do_sample: bool | None = None
    temperature: NonNegative | None = None
    top_p: Annotated[float, Field(gt=0, le=1), NUMERIC] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31), NUMERIC] | None = None  # 0 and -1 turn it off
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100), NUMERIC] | None = None
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63), NUMERIC] | None = None
    stop: Annotated[tuple[Stop, ...], Field(max_length=16), BeforeValidator(_one_or_many)] = ()


F = TypeVar("F", bound=Fields)


def validate(fields: type[F], values: Mapping[str, Any], where: str = "") -> F:
    """Build `fields` from the values that are present; an error names the field, never its value."""
    known = {name: values[name] for name in fields.model_fields if values.get(name) is not None}
    try:
        return fields(**known)
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
        name = where + str(problem["loc"][0]) if problem["loc"] else "options"
        raise InputError(f"Invalid {name}: {cause[:1].lower()}{cause[1:]}.") from None
