"""The text of a growing answer, at a cost for each token that does not grow with it."""

from collections.abc import Callable


class Detokenizer:
    """Decodes the new tokens behind the last few, since a token's spaces can depend on what precedes it."""

    def __init__(self, text_of: Callable[[list[int]], str]) -> None:
        self._text_of = text_of
        self._text = ""  # of the first `_read` tokens
        self._context = self._read = 0

    def text(self, tokens: list[int]) -> str:
        """All the text so far. `tokens` may only have grown since the last call."""
        before = self._text_of(tokens[self._context : self._read])
        new = self._text_of(tokens[self._context :])[len(before) :]
        if not new or new.endswith("\N{REPLACEMENT CHARACTER}"):  # the rest of a character is yet to come
            return self._text + new
        self._text += new
        self._context, self._read = self._read, len(tokens)
        return self._text
