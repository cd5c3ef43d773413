"""What a model's cache will cost, judged from its config.json before any worker has loaded it."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class CacheCost:
    full: int  # bytes a token, in the layers that attend to everything
    sliding: int = 0  # bytes a token, in the layers that attend to a window
    window: int = 0
    state: int = 0  # bytes a sequence, in the recurrent layers


def cache_cost(config: dict[str, Any], item_size: int) -> CacheCost:
    config = config | (config.get("text_config") or {})
    heads = config.get("num_attention_heads", 32)
    width = config.get("head_dim") or config.get("hidden_size", 4096) // heads
    layer = 2 * (config.get("num_key_value_heads") or heads) * width * item_size
    return CacheCost(layer * config.get("num_hidden_layers", 32))
