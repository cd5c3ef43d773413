"""What the owner chose, and the limits that are the same for everyone."""

from dataclasses import dataclass, field
from urllib.parse import urlsplit

from gateway.errors import StartupError
from protocol.frames import Attention
from protocol.home import DEFAULT_PORT
from protocol.models import ModelRef

API_KEY_VARIABLE = "ROOTSTOCK_API_KEY"

MAX_BODY_BYTES = 32 * 1024**2
MAX_NESTING = 128
MAX_CONTAINERS = 200_000  # arrays and objects in one body
MAX_VALUES = 2_000_000
BODY_PAUSE_SECONDS = 10
BODY_SECONDS = 60

MAX_CHOICES = 128  # of one request
MAX_QUEUE = 1024  # choices running or waiting, for each model
MAX_STOPS = 32
MAX_STOP_LENGTH = 256


@dataclass(frozen=True)
class Settings:
    models: tuple[ModelRef, ...] = ()
    host: str = "127.0.0.1"
    port: int = DEFAULT_PORT
    kv_memory: int | None = None
    max_context: int | None = None
    attention: Attention | None = None
    api_key: str | None = field(default=None, repr=False)
    allow_keyless: bool = False
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()
    offline: bool = False

    def __post_init__(self) -> None:
        names = [model.name for model in self.models]
        for name in names:
            if names.count(name) > 1:
                raise StartupError(f"two models are called {name!r}; rename one with NAME=MODEL")
        if self.api_key is not None and (not self.api_key or self.api_key != self.api_key.strip()):
            raise StartupError(
                "the API key is empty or has spaces around it; no client can send it"
            )
        if self.kv_memory == 0:
            raise StartupError("--kv-memory is 0; give a size such as 8GB, or leave it out")


def parse_origin(text: str) -> str:
    """An origin as browsers send it: lower case, with no path and no default port."""
    if text == "*":
        return text
    parts = urlsplit(text.lower())
    if not parts.scheme or not parts.netloc or parts.path.strip("/") or "*" in text:
        raise ValueError(f"{text!r} is not an origin; write it like http://localhost:3000, or *")
    default_port = {"http": ":80", "https": ":443"}.get(parts.scheme, "")
    return f"{parts.scheme}://{parts.netloc.removesuffix(default_port)}"
