"""Change an object for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def configured(config: Any, name: str, value: str) -> Iterator[None]:
    """Change an entry that transformers reads at each call."""
    usual = getattr(config, name)
    setattr(config, name, value)
    try:
        yield
    finally:
        setattr(config, name, usual)


@contextmanager
def replaced(owner: Any, **attributes: Any) -> Iterator[None]:
    """Give one instance other attributes or methods."""
    usual = {name: value for name, value in vars(owner).items() if name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(owner)[name]
        vars(owner).update(usual)
