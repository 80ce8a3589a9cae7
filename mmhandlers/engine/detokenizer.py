"""The text of a growing answer, at a cost for each token that does not grow with it."""

from collections.abc import Callable

HALF_A_CHARACTER = "\N{REPLACEMENT CHARACTER}"
CHARACTER_TOKENS = 4  # at most, since a token holds at least one byte
LONGEST_WAIT = 32  # tokens with no whole character at their end, such as bytes that are not text


class Detokenizer:
    """Decodes the new tokens behind the last few, since a token's spaces can depend on what precedes it."""

    def __init__(self, text_of: Callable[[list[int]], str]) -> None:
        self._text_of = text_of
        self._context: list[int] = []
        self._new: list[int] = []
        self._told = 0  # characters of those two lists' text

    def add(self, token: int) -> str:
        """Give the text that this token completes."""
        self._new.append(token)
        text = self._text_of(self._context + self._new)
        is_overdue = len(self._new) > LONGEST_WAIT
        whole = text.removesuffix(HALF_A_CHARACTER) if is_overdue else text.rstrip(HALF_A_CHARACTER)
        piece = whole[self._told :]
        self._told += len(piece)
        if piece and whole == text:
            self._context, self._new = self._new, []
            self._told = len(self._text_of(self._context))
        elif not piece and not self._text_of([token, token]):  # padding; a lone space may have no text either
            self._new.pop()
        elif is_overdue:
            del self._new[:-CHARACTER_TOKENS]
            self._told = len(self._text_of(self._context + self._new)) - (len(text) - len(whole))
        return piece
