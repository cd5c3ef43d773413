"""The multi-token prediction head of Qwen3.5 and later.

It joins the target's hidden state at one position with the next token, and predicts the token after
that. Its key for that pair is kept at the token's position. A page then depends on no token beyond
its end, so it can be shared under the target's hash. The first position holds nothing.
"""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple, cast

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.cache import ArraysCache, KVCache
from mlx_lm.models.qwen3_5 import DecoderLayer, TextModelArgs
from msgspec import structs

from protocol.files.drafters import DrafterFiles, in_head
from protocol.files.folder import BUNDLED_HEADS
from worker.files import Misfit
from worker.model import device
from worker.model.attention.views import LayerCache, Packed, Ragged
from worker.model.batch import Batch, Row
from worker.model.drafters.head import HeadDrafter
from worker.model.drafters.weights import Weights, fill, require_equal
from worker.model.hooks import attention
from worker.model.hooks.patch import Patches
from worker.model.kv.layout import KVLayer, Layout
from worker.model.kv.states import States
from worker.model.load import Model
from worker.model.paged import Arrays, PagedRunner
from worker.model.runner import input_tokens

_TARGETS = ("qwen3_5", "qwen3_5_moe", "qwen3_next")
_LEAST_WHOLE_NORM = 0.25  # See `_with_whole_norms`.
_ONE_EXPERT = re.compile(r"(.+)\.experts\.(\d+)\.(.+)")
# Writing a plain step's keys takes the host 1 ms, which is a twentieth of a quick step, and is
# wasted while nothing is guessed. So this many such steps are written in one pass.
_MOST_DEFERRED = 16


class _Deferred(NamedTuple):
    """A step of one token a row, whose keys are not yet in the head's cache."""

    rows: list[Row]
    tokens: mx.array
    before: mx.array  # the target's hidden state at the token before each


class Head(Module):
    def __init__(self, args: TextModelArgs) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        width, eps = args.hidden_size, args.rms_norm_eps
        self.pre_fc_norm_embedding = RMSNorm(width, eps)
        self.pre_fc_norm_hidden = RMSNorm(width, eps)
        self.fc = Linear(2 * width, width, bias=False)
        self.layers = [DecoderLayer(replace(args, full_attention_interval=1), 0)]
        self.norm = RMSNorm(width, eps)

    def join(self, embeddings: mx.array, hidden: mx.array) -> mx.array:
        """The layer's input, in which each token is a sequence of its own."""
        halves = [self.pre_fc_norm_embedding(embeddings), self.pre_fc_norm_hidden(hidden)]
        return self.fc(mx.concatenate(halves, axis=-1))[:, None]


def load(files: DrafterFiles, model: Model) -> Head:
    if model.module.model_type not in _TARGETS:
        raise Misfit(f"it is a head for Qwen3.5, and the model is {model.module.model_type}")
    config = files.config.get("text_config") or files.config
    args, target = TextModelArgs.from_dict(config), _language(model).args
    require_equal("hidden size", args.hidden_size, target.hidden_size)
    # The 2B and the 35B are equally wide. Experts are not compared, as a pruned model has fewer.
    require_equal("number of attention heads", args.num_attention_heads, target.num_attention_heads)
    require_equal("vocabulary", args.vocab_size, target.vocab_size)
    weights = _stacked(_with_whole_norms(_read(files, model)))
    fill(head := Head(args), weights, model.structure.dtype)
    return head


class QwenHead(HeadDrafter):
    def __init__(self, head: Head, model: Model, target: PagedRunner) -> None:
        self._head = head
        language = _language(model)
        self._embed = language.model.embed_tokens
        self._project = language.lm_head if "lm_head" in language else self._embed.as_linear
        keys, last = KVCache(), ArraysCache(1)
        last[0] = self._embed(mx.array([0]))
        head.layers[0](head.join(last[0], last[0]), None, keys)  # Only the shapes are needed.
        layout = Layout([keys, last], model.kv_bits)
        super().__init__(model, target, layout, States(layout.states))
        self._layer = replace(cast(KVLayer, self.layout.layers[0]), skips=1)
        self._deferred: list[_Deferred] = []  # consecutive steps of the same replies

    def prepare(self, batch: Batch) -> None:
        super().prepare(batch)
        if self._deferred and not _continues(batch.rows, self._deferred[-1].rows):
            self.flush()

    def follow(self, batch: Batch, sampled: mx.array | None) -> None:
        rows, hidden, target, pool = batch.rows, self._target.hidden, self._target, self.pool
        assert hidden is not None
        inputs = input_tokens(rows, sampled), self._before(rows, hidden)
        kept = self._keep_hidden(rows, hidden, [row.count for row in rows])
        if _is_plain(rows):
            self._deferred.append(_Deferred(rows, *inputs))
            if len(self._deferred) == _MOST_DEFERRED:
                self.flush()
        elif all(row.decodes and row.count == rows[0].count for row in rows):
            pool.arrays = target.run_head(self._write, rows, pool.arrays, *inputs)
        else:
            view = Packed(target.pages(pool.arrays), rows, None)
            with target.patched(view) as patches:
                self._write(view, patches, *inputs)
        # Of deferred steps only the first has anything to launch, as it may follow a flush.
        self._built = [] if len(self._deferred) > 1 else pool.arrays + kept

    def flush(self) -> None:
        if not self._deferred:
            return
        steps, *columns = zip(*self._deferred, strict=True)
        count, self._deferred = len(steps), []
        rows = [  # The last step's page tables cover all the tokens.
            structs.replace(row, start=row.end - count, tokens=[0] * count, logits=count)
            for row in steps[-1]
        ]
        inputs = (mx.stack(list(column), axis=1).flatten(0, 1) for column in columns)
        pool = self.pool
        pool.arrays = self._target.run_head(self._write, rows, pool.arrays, *inputs, rare=True)

    def draft(self, rows: list[Row], ahead: int) -> mx.array:
        self.flush()
        inputs = input_tokens(rows, None), self._hidden if ahead else self._last_hidden(rows)
        logits, self._hidden, self.pool.arrays = self._target.run_head(
            self._predict, rows, self.pool.arrays, *inputs
        )
        device.wait()  # Work that still reads the pool would make this pass's write copy it.
        mx.async_eval(logits, self._hidden)
        return cast(mx.array, logits)

    def _write(self, view: Ragged, patches: Patches, tokens: mx.array, before: mx.array) -> Arrays:
        """Only keys and values are wanted, so the head's attention and MLP never run here."""
        attention.wrap(patches, self._model.structure.namespaces, _unattended)
        layer, x = self._head.layers[0], self._head.join(self._embed(tokens), before)
        x = layer.input_layernorm(x.reshape(*view.positions.shape, -1))
        layer.self_attn(x, None, LayerCache(view, self._layer))
        return view.pages.arrays

    def _predict(
        self, view: Ragged, _: Patches, tokens: mx.array, before: mx.array
    ) -> tuple[mx.array, mx.array, Arrays]:
        x = self._head.join(self._embed(tokens), before)
        x = self._head.layers[0](x, None, LayerCache(view, self._layer))
        hidden = self._head.norm(x).squeeze(1)
        return self._project(hidden), hidden, view.pages.arrays

    def _before(self, rows: list[Row], hidden: mx.array) -> mx.array:
        """For each of the rows' tokens, the target's hidden state at the token before it."""
        resumed = {
            at: row
            for at, row in enumerate(rows)
            if row.start and (not at or rows[at - 1].slot != row.slot)
        }
        if len(resumed) == len(hidden):
            return self._last_hidden(rows)
        source = np.arange(len(hidden)) - 1
        if resumed:
            firsts = np.array([0, *accumulate(row.count for row in rows)])[list(resumed)]
            source[firsts] = len(hidden) + np.arange(len(resumed))
            hidden = mx.concatenate([hidden, self._last_hidden(list(resumed.values()))])
        return hidden[mx.array(source)]


def _is_plain(rows: list[Row]) -> bool:
    return all(row.decodes and row.count == 1 for row in rows)


def _continues(rows: list[Row], last: list[Row]) -> bool:
    """Whether this is one more plain step of the same replies."""
    return _is_plain(rows) and [(r.slot, r.start) for r in rows] == [(r.slot, r.end) for r in last]


def _unattended(_: object, queries: mx.array, *args: object, **named: object) -> mx.array:
    return queries


def _language(model: Model) -> Any:
    return getattr(model.module, "language_model", model.module)


def _read(files: DrafterFiles, model: Model) -> Weights:
    weights = {}
    for file in files.files:
        own = files.folder != model.folder or file.name in BUNDLED_HEADS
        for name, array in cast(Weights, mx.load(str(file))).items():
            if own or in_head(name):
                weights[name.rpartition("mtp.")[2]] = array
    return weights


def _with_whole_norms(weights: Weights) -> Weights:
    """Qwen stores each norm's weight minus one. Some conversions silently add the one back.

    The embedding's norm shows which: minus one, its mean is about -0.5 if trained, and 0 if new.
    """
    damping = weights.get("pre_fc_norm_embedding.weight")
    if damping is None or damping.astype(mx.float32).mean() > _LEAST_WHOLE_NORM:
        return weights
    return {n: a.astype(mx.float32) + 1 if "norm" in n else a for n, a in weights.items()}


def _stacked(weights: Weights) -> Weights:
    """Experts come fused, or one to a tensor, or already stacked as mlx-lm wants them."""
    stacked, separate = {}, defaultdict[str, dict[int, mx.array]](dict)
    for name, array in weights.items():
        block, _, part = name.partition(".experts.")
        if one := _ONE_EXPERT.fullmatch(name):
            separate[f"{block}.switch_mlp.{one[3]}"][int(one[2])] = array
        elif part == "gate_up_proj":
            for half, own in zip(("gate", "up"), mx.split(array, 2, axis=-2), strict=True):
                stacked[f"{block}.switch_mlp.{half}_proj.weight"] = mx.contiguous(own)
        else:
            stacked[f"{block}.switch_mlp.{part}.weight" if part else name] = array
    for name, experts in separate.items():
        stacked[name] = mx.stack([experts[index] for index in sorted(experts)])
    return stacked
