"""Embedders and rerankers: two real ones, and tiny random ones laid out as transformers saves them.

`embedders.json` holds what sentence-transformers makes of these, so a change here outdates it.
"""

import json
import string
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, processors

MINILM = "sentence-transformers/all-MiniLM-L6-v2@1110a243fdf4706b3f48f1d95db1a4f5529b4d41"
MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2@233902d25c440f23af6f7d6e94d2946bac0bee0a"

_PIECES = ["<s>", "<pad>", "</s>", "<unk>", *string.printable]
_WIDTH, _INNER = 32, 64
_SHAPE = {
    "hidden_size": _WIDTH,
    "intermediate_size": _INNER,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": len(_PIECES),
    "max_position_embeddings": 602,
    "pad_token_id": 1,
}
_ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1, "layer_norm_eps": 1e-5}
_QWEN = {
    "model_type": "qwen3",
    "architectures": ["Qwen3ForCausalLM"],
    "num_key_value_heads": 2,
    "head_dim": 8,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}


def reference():
    return json.loads(Path(__file__).with_suffix(".json").read_text())


def write_roberta(folder):
    """Every pooling mode at once, then a Dense module. It lowers its text, and normalises."""
    _write(folder, _ROBERTA | {"architectures": ["XLMRobertaModel"]}, _encoder(""), "<s> $A </s>")
    modes = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
    pooling = {"embedding_dimension": _WIDTH, "pooling_mode": modes}
    dense = {"in_features": len(modes) * _WIDTH, "out_features": 16}
    _modules(folder, Pooling=pooling, Dense=dense, Normalize=None)
    weights = _random(_linear("linear", 16, len(modes) * _WIDTH), scale=0.02)
    save_file(weights, folder / "2_Dense" / "model.safetensors")
    _json(folder / "sentence_bert_config.json", {"max_seq_length": 560, "do_lower_case": True})
    return folder


def write_ranker(folder):
    config = {"architectures": ["XLMRobertaForSequenceClassification"], "id2label": {"0": "score"}}
    head = _linear("classifier.dense") | _linear("classifier.out_proj", 1)
    _write(folder, _ROBERTA | config, _encoder("roberta.") | head, "<s> $A </s>", limit=61)
    return folder


def write_qwen(folder):
    """As Qwen3-Embedding is: no output layer, no `model.` prefix, and the last token's state."""
    shapes = {"embed_tokens.weight": (len(_PIECES), _WIDTH), "norm.weight": (_WIDTH,)}
    layer = {
        "input_layernorm": (_WIDTH,),
        "post_attention_layernorm": (_WIDTH,),
        "mlp.down_proj": (_WIDTH, _INNER),
        **{f"mlp.{name}_proj": (_INNER, _WIDTH) for name in ("gate", "up")},
        **{f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qo"},
        **{f"self_attn.{name}_proj": (16, _WIDTH) for name in "kv"},
        **{f"self_attn.{name}_norm": (8,) for name in "qk"},
    }
    shapes |= {f"layers.{at}.{name}.weight": size for at in (0, 1) for name, size in layer.items()}
    _write(folder, _QWEN, shapes, "$A </s>", limit=100)
    flags = {"pooling_mode_mean_tokens": False, "pooling_mode_lasttoken": True}
    _modules(folder, Pooling={"word_embedding_dimension": _WIDTH, **flags})
    return folder


def _encoder(prefix):
    tables = {"word": len(_PIECES), "position": 602, "token_type": 1}
    shapes = {f"embeddings.{name}_embeddings.weight": (n, _WIDTH) for name, n in tables.items()}
    norms = ["embeddings"]
    for layer in ("encoder.layer.0", "encoder.layer.1"):
        for name in ("self.query", "self.key", "self.value", "output.dense"):
            shapes |= _linear(f"{layer}.attention.{name}")
        shapes |= _linear(f"{layer}.intermediate.dense", _INNER)
        shapes |= _linear(f"{layer}.output.dense", _WIDTH, _INNER)
        norms += [f"{layer}.attention.output", f"{layer}.output"]
    shapes |= {f"{at}.LayerNorm.{part}": (_WIDTH,) for at in norms for part in ("weight", "bias")}
    return {prefix + name: shape for name, shape in shapes.items()}


def _linear(name, outputs=_WIDTH, inputs=_WIDTH):
    return {f"{name}.weight": (outputs, inputs), f"{name}.bias": (outputs,)}


def _random(shapes, scale=0.25):
    random = np.random.RandomState(0)  # the one generator whose stream numpy never changes
    return {
        name: random.normal("norm.weight" in name.lower(), scale, shape).astype(np.float32)
        for name, shape in shapes.items()
    }


def _write(folder, config, shapes, single, limit=600):
    _json(folder / "config.json", _SHAPE | config)
    save_file(_random(shapes), folder / "model.safetensors", {"format": "pt"})
    tokenizer = Tokenizer(models.WordLevel({p: at for at, p in enumerate(_PIECES)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(1)
    tokenizer.add_special_tokens(_PIECES[:4])
    tokenizer.post_processor = processors.TemplateProcessing(
        single, "<s> $A </s> </s> $B </s>", [("<s>", 0), ("</s>", 2)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": "<pad>"}
    _json(folder / "tokenizer_config.json", settings | {"model_max_length": limit})


def _modules(folder, **configs):
    listed = []
    for at, (name, config) in enumerate({"Transformer": None, **configs}.items()):
        path, kind = f"{at}_{name}" if at else "", f"sentence_transformers.models.{name}"
        listed.append({"idx": at, "name": str(at), "path": path, "type": kind})
        if config:
            _json(folder / path / "config.json", config)
    _json(folder / "modules.json", listed)


def _json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
