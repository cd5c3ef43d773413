"""GPU kernels."""

from importlib.resources import files


def text(name: str) -> str:
    return files(__name__).joinpath(f"{name}.h").read_text()
