"""Gemma 4's assistants: a few small layers that attend to the target's own keys and values.

An assistant has no cache. For all of a round's guesses it stands at the target's last computed
token, and reads the target's last full layer and its last sliding one.
"""

from dataclasses import replace
from typing import Any, cast

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.embedding import Embedding
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.normalization import RMSNorm
from mlx_lm.models.gemma4_text import DecoderLayer, Gemma4TextModel, ModelArgs
from msgspec import structs

from protocol.files.drafters import DrafterFiles
from worker.files import Misfit
from worker.model.attention.portable import Scoring
from worker.model.attention.views import View
from worker.model.batch import Batch, Row
from worker.model.drafters.head import HeadDrafter
from worker.model.drafters.weights import Weights, fill, require_equal
from worker.model.hooks import attention
from worker.model.hooks.patch import Patches
from worker.model.kv.layout import Item, KVLayer, Layout
from worker.model.kv.states import States
from worker.model.load import Model
from worker.model.paged import PagedRunner
from worker.model.runner import input_tokens

_UNSCORED = -1e4  # the logit of a token outside the chosen clusters. A grammar may still force it.


class Clusters(Module):
    """The smaller assistants score only the tokens of the few clusters that fit best."""

    def __init__(self, args: ModelArgs, config: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.centroids = Linear(args.hidden_size, config.get("num_centroids", 2048), bias=False)
        self.token_ordering = mx.zeros(args.vocab_size, mx.int32)
        self._chosen = config.get("centroid_intermediate_top_k", 32)

    def __call__(self, hidden: mx.array, table: Embedding) -> mx.array:
        fits = self.centroids(hidden)
        best = mx.argpartition(-fits, self._chosen - 1, axis=-1)[:, : self._chosen]
        tokens = self.token_ordering.reshape(fits.shape[-1], -1)[best].flatten(1)
        scores = (table(tokens) @ hidden[:, :, None]).squeeze(-1)
        logits = mx.full((len(hidden), self.token_ordering.size), _UNSCORED, scores.dtype)
        return mx.put_along_axis(logits, tokens, scores, axis=-1)


class Assistant(Module):
    def __init__(self, args: ModelArgs, config: dict[str, Any], target_width: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.pre_projection = Linear(2 * target_width, args.hidden_size, bias=False)
        self.model: Any = Module()
        self.model.layers = [DecoderLayer(args, at) for at in range(args.num_hidden_layers)]
        self.model.norm = RMSNorm(args.hidden_size, args.rms_norm_eps)
        self.model.embed_tokens = Embedding(args.vocab_size, args.hidden_size)
        self.post_projection = Linear(args.hidden_size, target_width, bias=False)
        if config.get("use_ordered_embeddings"):
            self.masked_embedding = Clusters(args, config)
        if not config.get("tie_word_embeddings", True):
            self.lm_head = Linear(args.hidden_size, args.vocab_size, bias=False)

    def logits(self, hidden: mx.array) -> mx.array:
        if "masked_embedding" in self:
            return self.masked_embedding(hidden, self.model.embed_tokens)
        project = self.lm_head if "lm_head" in self else self.model.embed_tokens.as_linear
        return cast(mx.array, project(hidden))


def load(files: DrafterFiles, model: Model) -> Assistant:
    trunk, config = model.structure.trunk, files.config
    if not isinstance(trunk, Gemma4TextModel):
        raise Misfit(f"it is an assistant for Gemma 4, and the model is {model.module.model_type}")
    args, width = ModelArgs.from_dict(config["text_config"]), trunk.config.hidden_size
    args = replace(args, num_kv_shared_layers=args.num_hidden_layers)
    require_equal("backbone's hidden size", config.get("backbone_hidden_size"), width)
    require_equal("vocabulary", args.vocab_size, model.vocab_size)
    assistant = Assistant(args, config, width)
    theirs = {layer.layer_type: _kv_shape(layer) for layer in trunk.layers}
    for layer in assistant.model.layers:
        what = f"shape of {layer.layer_type} keys"
        require_equal(what, _kv_shape(layer), theirs.get(layer.layer_type))
    weights: Weights = {}
    for file in files.files:
        weights |= cast(Weights, mx.load(str(file)))
    if "lm_head" not in assistant:
        weights.pop("lm_head.weight", None)
    if (order := weights.get("masked_embedding.token_ordering")) is not None:
        weights["masked_embedding.token_ordering"] = order.astype(mx.int32)
    fill(assistant, weights, model.structure.dtype)
    return assistant


class GemmaAssistant(HeadDrafter):
    def __init__(self, assistant: Assistant, model: Model, target: PagedRunner) -> None:
        self._assistant = assistant
        # No prompt's hidden state is kept: computing it would run the layers that share their keys,
        # which a prefill otherwise skips. So snapshots and the disk hold nothing of an assistant.
        hidden = Item((model.structure.trunk.config.hidden_size,), model.structure.dtype)
        super().__init__(model, target, Layout([], None), States([hidden]))
        layers = (each for each in target.layout.layers if isinstance(each, KVLayer))
        self._shared = {bool(layer.window): layer for layer in layers if layer.quantizers}

    def follow(self, batch: Batch, sampled: mx.array | None) -> None:
        hidden = self._target.hidden
        assert hidden is not None
        if rows := [row for row in batch.rows if row.logits]:
            wanted = [at >= row.count - row.logits for row in batch.rows for at in range(row.count)]
            if not all(wanted):
                hidden = hidden[mx.array([at for at, want in enumerate(wanted) if want])]
            self._built = self._keep_hidden(rows, hidden, [row.logits for row in rows])

    def draft(self, rows: list[Row], ahead: int) -> mx.array:
        last = [structs.replace(row, start=row.start - ahead - 1) for row in rows]
        positions = mx.array([row.start + row.shift for row in last])
        inputs = input_tokens(rows, None), self._hidden if ahead else self._last_hidden(rows)
        logits, self._hidden = self._target.run_head(
            self._predict, last, self._target.pool.arrays, *inputs, positions
        )
        mx.async_eval(logits, self._hidden)
        return cast(mx.array, logits)

    def _predict(
        self, view: View, patches: Patches, tokens: mx.array, hidden: mx.array, positions: mx.array
    ) -> tuple[mx.array, mx.array]:
        def attend(_: object, queries: mx.array, layer: KVLayer, *__: object, **how: Any) -> Any:
            # The window is that of the next token, whose own key is not there yet.
            window = layer.window and layer.window - 1
            return view.attend(queries, Scoring(layer, how["scale"], window, None))

        attention.wrap(patches, self._model.structure.namespaces, attend)
        assistant, trunk = self._assistant, self._model.structure.trunk
        embeddings = trunk.embed_tokens(tokens) * trunk.embed_scale
        x = assistant.pre_projection(mx.concatenate([embeddings, hidden], axis=-1))[:, None]
        for layer in assistant.model.layers:
            shared = self._shared[layer.self_attn.is_sliding], None
            x, *_ = layer(x, shared_kv=shared, offset=positions)
        x = assistant.model.norm(x).squeeze(1)
        return assistant.logits(x), assistant.post_projection(x)


def _kv_shape(layer: Any) -> tuple[int, int]:
    return layer.self_attn.n_kv_heads, layer.self_attn.head_dim
