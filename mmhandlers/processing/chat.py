"""Write a conversation out with a processor's chat template."""

from typing import Any

from jinja2 import TemplateError

from mmhandlers.errors import InputError, StartupError
from mmhandlers.media.parts import Audio, Message, Messages, Part, Picture, Text, Video, parts_of
from mmhandlers.processing.control_tokens import ControlTokens

KINDS: dict[Any, str] = {Picture: "image", Video: "video", Audio: "audio"}


class ChatWriter:
    def __init__(self, processor: Any, source: str) -> None:
        if not getattr(processor, "chat_template", None):
            raise StartupError(f"{source} has no chat template. Add the model's chat_template.jinja to it.")
        self.processor = processor
        tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in KINDS.values()}
        self.placeholders = {kind: str(token) for kind, token in tokens.items() if token}
        self.control = ControlTokens(processor.tokenizer, self.placeholders.values())

    def write(self, messages: Messages) -> str:
        turns: list[dict[str, Any]] = [
            {"role": message.role, "content": self._content(message)} for message in messages
        ]
        try:
            text = self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
        except TemplateError as error:
            raise InputError(
                "the model's chat template refuses them. Most templates want an optional "
                "system turn, then user and assistant turns in alternation.",
                field="messages",
            ) from error
        for turn in turns:
            # A template may rewrite earlier answers, for example to leave out their reasoning.
            if turn["role"] != "assistant" and any(
                part.get("text", "").strip() not in text for part in turn["content"]
            ):
                raise InputError(
                    f"the model's chat template leaves out a {turn['role']} turn. "
                    "Move its text into the first system turn, or into a user turn.",
                    field="messages",
                )
        for part_type, kind in KINDS.items():
            if kind in self.placeholders and text.count(self.placeholders[kind]) < len(
                parts_of(messages, part_type)
            ):
                raise InputError(f"this model reads {kind} parts only in a user turn.", field="messages")
        return text

    def adds_special_tokens(self, text: str) -> bool:
        """As transformers decides: not when the template has written the opening token itself."""
        opening = self.processor.tokenizer.bos_token
        return not (opening and text.startswith(opening))

    def _content(self, message: Message) -> list[dict[str, str]]:
        parts = message.parts or (Text(""),)
        return [self._part(part, after) for part, after in zip(parts, (*parts[1:], None), strict=True)]

    def _part(self, part: Part, after: Part | None) -> dict[str, str]:
        if isinstance(part, Text):
            return {"type": "text", "text": self.control.hide(part.text, isinstance(after, Text))}
        kind = KINDS[type(part)]
        # Some templates look for the key, not the type. No source goes in: nothing may open it.
        return {"type": kind, kind: "", **({"audio_url": ""} if kind == "audio" else {})}
