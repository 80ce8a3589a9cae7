"""Write a conversation out with a processor's chat template."""

from typing import Any

from jinja2 import TemplateError

from mmhandlers.errors import InputError, StartupError
from mmhandlers.media.parts import Audio, Message, Messages, Part, Picture, Text, Video, parts_of
from mmhandlers.processing.control_tokens import ControlTokens

KINDS: dict[Any, str] = {Picture: "image", Video: "video", Audio: "audio"}
PROBE = "two\nlines"  # a list that is printed has its newline escaped
# A role, and the shortest conversation in which a template takes it.
PROBED_TURNS = {
    "user": ["user"],
    "system": ["system", "user"],
    "assistant": ["user", "assistant", "user"],
    "tool": ["user", "assistant", "tool"],
}


class ChatWriter:
    def __init__(self, processor: Any, source: str) -> None:
        holders = (processor, getattr(processor, "tokenizer", None))  # the second reads tokenizer_config.json
        template = next(filter(None, (getattr(each, "chat_template", None) for each in holders)), None)
        if not template:
            raise StartupError(f"{source} has no chat template. Add the model's chat_template.jinja to it.")
        self.processor = processor
        self.use_template(template)
        if "user" in self.string_roles:
            raise StartupError(
                f"{source} has no chat template for media, only one for text. Add the model's "
                "chat_template.jinja to it."
            )
        tokens = {kind: getattr(processor, f"{kind}_token", None) for kind in KINDS.values()}
        self.placeholders = {kind: str(token) for kind, token in tokens.items() if token}
        self.control = ControlTokens(processor.tokenizer, self.placeholders.values())

    def use_template(self, template: Any) -> None:
        """Write with this template, and find the roles whose content it takes only as a string."""
        self.processor.chat_template = template
        self.string_roles: set[str] = set()
        for role in PROBED_TURNS:  # in order: a probe writes its other turns as the earlier ones found
            takes_parts = self._writes_probe(role, [{"type": "text", "text": PROBE}])
            if not takes_parts and self._writes_probe(role, PROBE):
                self.string_roles.add(role)

    def write(self, messages: Messages) -> str:
        contents = [self._content(message) for message in messages]
        turns = [self.turn(each.role, content) for each, content in zip(messages, contents, strict=True)]
        try:
            text = self._render(turns)
        except TemplateError as error:
            raise InputError(
                "the model's chat template refuses them. Most templates want an optional "
                "system turn, then user and assistant turns in alternation.",
                field="messages",
            ) from error
        for message, content in zip(messages, contents, strict=True):
            # A template may rewrite earlier answers, for example to leave out their reasoning.
            if message.role != "assistant" and any(
                part.get("text", "").strip() not in text for part in content
            ):
                raise InputError(
                    f"the model's chat template leaves out a {message.role} turn. "
                    "Move its text into the first system turn, or into a user turn.",
                    field="messages",
                )
        for part_type, kind in KINDS.items():
            if kind in self.placeholders and text.count(self.placeholders[kind]) < len(
                parts_of(messages, part_type)
            ):
                raise _misplaced(kind)
        return text

    def turn(self, role: str, content: list[dict[str, Any]]) -> dict[str, Any]:
        """One turn, with its parts in the form that the template takes for this role."""
        if role not in self.string_roles:
            return {"role": role, "content": content}
        if kinds := [part["type"] for part in content if part["type"] != "text"]:
            raise _misplaced(kinds[0])
        return {"role": role, "content": "".join(part["text"] for part in content)}

    def adds_special_tokens(self, text: str) -> bool:
        """Whether the tokenizer should add its own: not when the template has written the opening token."""
        opening = self.processor.tokenizer.bos_token
        return not (opening and text.startswith(opening))

    def _render(self, turns: list[dict[str, Any]]) -> str:
        return self.processor.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)

    def _writes_probe(self, role: str, content: Any) -> bool:
        turns = [self.turn(each, [{"type": "text", "text": "Hello"}]) for each in PROBED_TURNS[role]]
        turns[PROBED_TURNS[role].index(role)]["content"] = content
        try:
            return PROBE in self._render(turns)
        except Exception:  # a template is a program, and adding a list to a string is a TypeError
            return False

    def _content(self, message: Message) -> list[dict[str, str]]:
        parts = message.parts or (Text(""),)
        return [self._part(part, after) for part, after in zip(parts, (*parts[1:], None), strict=True)]

    def _part(self, part: Part, after: Part | None) -> dict[str, str]:
        if isinstance(part, Text):
            return {"type": "text", "text": self.control.hide(part.text, isinstance(after, Text))}
        kind = KINDS[type(part)]
        # Some templates look for the key, not the type. No source goes in: nothing may open it.
        return {"type": kind, kind: "", **({"audio_url": ""} if kind == "audio" else {})}


def _misplaced(kind: str) -> InputError:
    return InputError(f"this model reads {kind} parts only in a user turn.", field="messages")
