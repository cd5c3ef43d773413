"""GPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files


def text(name: str) -> str:
    return files(__name__).joinpath(f"{name}.h").read_text()


@contextmanager
def replaced(owner: object, name: str, ours: object) -> Iterator[None]:
    stock = getattr(owner, name)
    setattr(owner, name, ours)
    try:
        yield
    finally:
        setattr(owner, name, stock)
