"""Add to a task's reply what every reply has: warnings, and details if they were asked for."""

from collections.abc import Mapping
from typing import Any

from mmhandlers.payload.request import Item
from mmhandlers.processing.jobs import Generation, Result


def with_details(
    own: Mapping[str, Any],
    item: Item,
    results: list[Result],
    timings: Mapping[str, float],
    adds_warnings: bool,
) -> dict[str, Any]:
    """`results` are those of all the item's rounds. The task's own keys win."""
    reply = dict(own)
    warnings = [
        *item.warnings,
        *reply.pop("warnings", ()),
        *(text for each in results for text in each.warnings if adds_warnings),
    ]
    if item.options.details:
        details = _describe(results) | {"timings": {name: round(value, 4) for name, value in timings.items()}}
        reply |= {name: value for name, value in details.items() if name not in reply}
    return reply | ({"warnings": list(dict.fromkeys(warnings))} if warnings else {})


def _describe(results: list[Result]) -> dict[str, Any]:
    generations = [result for result in results if isinstance(result, Generation)]
    given: dict[str, list[Any]] = {}
    for result in results:
        for name, values in result.given.items():
            if values:
                given.setdefault(name, []).extend(values)
    usage = {
        "prompt_tokens": sum(result.prompt_tokens for result in results),
        "completion_tokens": sum(result.completion_tokens for result in generations),
    }
    reason = next((each.finish_reason for each in generations if each.finish_reason != "stop"), "stop")
    return {**({"finish_reason": reason} if generations else {}), "usage": usage, "given": given}
