"""The options of ocr."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from mmhandlers.payload.options import FROM_JSON, GenerationOptions

TURNS = {str(degrees): degrees % 360 for degrees in range(-270, 361, 90)}


def _turn(value: Any) -> Any:
    if value == "auto":
        return value
    if (written := str(value).removesuffix(".0")) not in TURNS:
        raise ValueError('should be "auto", or a clockwise turn of 0, 90, 180 or 270')
    return TURNS[written]


class OcrOptions(GenerationOptions):
    mode: Literal["text", "table", "formula"] | None = None
    fields: Annotated[dict[str, Any], FROM_JSON, Field(min_length=1)] | None = Field(None, alias="schema")
    markdown: bool = True
    stop_loops: bool = True
    verify: bool = True
    layout: bool = True
    rotate: Annotated[Literal["auto"] | int, BeforeValidator(_turn)] = "auto"
    blocks: bool = False
    figures: bool = False
    headers: bool = True
    footers: bool = True
    join_tables: bool = False

    @property
    def json_schema(self) -> dict[str, Any] | None:
        return self.fields or (self.response_format.required if self.response_format else None)

    @property
    def left_out(self) -> set[str]:
        """The types of block that the text should not hold."""
        return {kind for kind, is_kept in (("header", self.headers), ("footer", self.footers)) if not is_kept}
