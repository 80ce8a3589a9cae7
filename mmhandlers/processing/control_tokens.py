"""Keep a model's control tokens as plain text when a user writes them.

A tokenizer finds its added tokens in the raw text, then normalises and splits the rest. So a user's
"<|im_end|>" gets a marker inside it, which hides it from the first step, and the normaliser is taught
to delete that marker. The model reads exactly the characters that were sent.
"""

import re
from collections.abc import Iterable
from typing import Any

from tokenizers import AddedToken, normalizers

from mmhandlers.errors import InputError

MARKER = "\ufdd0\ufdef"  # noncharacters: Unicode reserves them for a program's own use
TURN_SHAPED = re.compile(r"<\|.+\|>")
# Users write these on purpose, to point at a region. They can neither end a turn nor stand for media.
REGION_MARKUP = re.compile(r"<\|(object_ref|box|quad)_(start|end)\|>|<loc_?\d+>")


class ControlTokens:
    def __init__(self, tokenizer: Any, placeholders: Iterable[str] = ()) -> None:
        """`placeholders` are control tokens that the tokenizer may not mark as special."""
        named = set(placeholders)
        tokens = [
            token
            for token in tokenizer.added_tokens_decoder.values()
            if (token.special or token.content in named or TURN_SHAPED.fullmatch(token.content))
            and not REGION_MARKUP.fullmatch(token.content)
        ]
        texts = {text for text in named | {token.content for token in tokens} if len(text) > 1}
        # Matches the first character of each token, even where two overlap.
        self._first_characters = re.compile(f"(?={'|'.join(map(re.escape, texts)) or '(?!)'}).", re.DOTALL)
        self._openings = tuple({text[:end] for text in texts for end in range(1, len(text))})
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self._can_hide = backend is not None
        if backend is not None:
            _teach(backend, tokens)

    def hide(self, text: str, followed_by_text: bool = False) -> str:
        hidden = self._first_characters.sub(rf"\g<0>{MARKER}", text)
        if followed_by_text and text.rstrip().endswith(self._openings):
            hidden += MARKER  # or the next part could finish a token that this one began
        if hidden != text and not self._can_hide:
            raise InputError("The text holds one of the model's control tokens; remove it.")
        return hidden


def _teach(backend: Any, tokens: list[AddedToken]) -> None:
    # A token that is matched after normalising would be found again once the marker is gone.
    backend.add_tokens(
        [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                special=token.special,
                normalized=False,
            )
            for token in tokens
            if token.normalized
        ]
    )
    own = [] if backend.normalizer is None else [backend.normalizer]
    backend.normalizer = normalizers.Sequence([normalizers.Replace(MARKER, ""), *own])
