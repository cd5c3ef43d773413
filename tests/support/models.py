"""Tiny random checkpoints of real architectures, laid out as mlx-lm loads them."""

import importlib
import json

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_flatten
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from benchmarks.sweep import build

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"

SPECIALS = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
EOS = 258  # after the 256 bytes

TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

KINDS = {"full": "qwen3", "sliding": "gpt_oss", "hybrid": "qwen3_next"}  # of cache

LLAMA = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 4096,
    "tie_word_embeddings": False,
    "vocab_size": 320,
    "eos_token_id": EOS,
}
GATED_DELTA = {  # in every other layer
    "full_attention_interval": 2,
    "linear_num_value_heads": 2,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_conv_kernel_dim": 4,
}


def write_tokenizer(folder, vocab_size=LLAMA["vocab_size"], template=TEMPLATE):
    """One token a byte, then the specials, then made-up words that no text encodes to."""
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *SPECIALS]
    pieces += [f"Ġw{index}" for index in range(len(pieces), vocab_size)]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(piece, special=True) for piece in SPECIALS])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "pad_token": "<|pad|>",
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_kind(folder, kind, template=TEMPLATE):
    """Write the sweep's model for one of `KINDS`, cut to two layers."""
    layers = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
    write_tokenizer(build.write(folder, KINDS[kind], **layers), template=template)
    return folder


def write_model(folder, *, dtype=mx.float32, bits=None, seed=0, template=TEMPLATE, **overrides):
    """Write a random model: `LLAMA`, with `overrides` laid over its config."""
    config = LLAMA | overrides
    architecture = importlib.import_module(f"mlx_lm.models.{config['model_type']}")
    mx.random.seed(seed)
    model = architecture.Model(architecture.ModelArgs.from_dict(config))
    model.set_dtype(dtype)
    if bits:
        nn.quantize(model, group_size=32, bits=bits)
        config["quantization"] = {"group_size": 32, "bits": bits}
    folder.mkdir(parents=True, exist_ok=True)
    mx.save_safetensors(str(folder / "model.safetensors"), dict(tree_flatten(model.parameters())))
    (folder / "config.json").write_text(json.dumps(config))
    write_tokenizer(folder, config["vocab_size"], template)
    return folder
