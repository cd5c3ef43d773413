"""Random weights under which a wrong cache shows in the logits."""

import copy
import importlib
import json
import pkgutil
import re
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm.models
from mlx.utils import tree_flatten, tree_map_with_path

from benchmarks.sweep.configs import config_of

_HAS_MODEL = re.compile(r"^(class|from \S+ import) Model\b", re.MULTILINE)

# Parameters that set how fast a recurrent state fades, and values at which it lasts.
_SLOW_DECAY = {"A_log": -3.0, "dt_bias": -1.0, "recurrent_param": -5.0}


def architectures() -> list[str]:
    folder = Path(mlx_lm.models.__path__[0])
    names = (module.name for module in pkgutil.iter_modules([str(folder)]))
    return [name for name in names if _HAS_MODEL.search((folder / f"{name}.py").read_text())]


def random_model(config: dict[str, Any]) -> Any:
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(0)
    model = architecture.Model(architecture.ModelArgs.from_dict(copy.deepcopy(config)))
    model.update(tree_map_with_path(_enliven, model.parameters()))
    return model


def save(folder: Path, config: dict[str, Any], weights: dict[str, mx.array]) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), weights, {"format": "mlx"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write(folder: Path, name: str, **overrides: object) -> Path:
    config = config_of(name) | overrides
    return save(folder, config, dict(tree_flatten(random_model(config).parameters())))


def _enliven(path: str, value: mx.array) -> mx.array:
    """Models start with zeros and ones that switch sinks, gates and mixing off."""
    if not mx.issubdtype(value.dtype, mx.floating):
        return value
    noise = mx.random.normal(value.shape)
    name = path.rpartition(".")[2]
    if name in _SLOW_DECAY:
        return _SLOW_DECAY[name] + 0.3 * noise
    if "sink" in name:
        return 2 + noise
    if mx.all(value == value.flatten()[0]):
        return value + 0.2 * noise
    return 1.7 * value  # to unit gain, so that attention prefers some keys
