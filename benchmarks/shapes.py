"""The shapes of the published models that the benchmarks stand in for, as mlx-lm's configs."""

from typing import Any

_QWEN3 = {"dtype": "bfloat16", "head_dim": 128, "rope_theta": 1_000_000, "vocab_size": 151936}
_QWEN3_5 = {
    "dtype": "bfloat16",
    "head_dim": 256,
    "full_attention_interval": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "max_position_embeddings": 262144,
    "vocab_size": 248320,
}


def _sizes(hidden: int, layers: int, heads: int, kv_heads: int, mlp: int) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": mlp,
    }


def _experts(count: int, width: int) -> dict[str, Any]:
    return {
        "num_experts": count,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": width,
        "decoder_sparse_step": 1,
        "mlp_only_layers": [],
        "norm_topk_prob": True,
    }


SHAPES: dict[str, dict[str, Any]] = {
    "qwen3-4b": {
        **_QWEN3,
        **_sizes(2560, 36, 32, 8, 9728),
        "model_type": "qwen3",
        "max_position_embeddings": 262144,
    },
    "qwen3-coder-30b-a3b": {
        **_QWEN3,
        **_sizes(2048, 48, 32, 4, 6144),
        **_experts(128, 768),
        "model_type": "qwen3_moe",
        "max_position_embeddings": 262144,
        "tie_word_embeddings": False,
    },
    "qwen3.5-4b": {
        **_QWEN3_5,
        **_sizes(2560, 32, 16, 4, 9216),
        "model_type": "qwen3_5",
        "linear_num_value_heads": 32,
    },
    "qwen3.5-27b": {
        **_QWEN3_5,
        **_sizes(5120, 64, 24, 4, 17408),
        "model_type": "qwen3_5",
        "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
    "qwen3.5-35b-a3b": {
        **_QWEN3_5,
        **_sizes(2048, 40, 16, 2, 512),
        **_experts(256, 512),
        "model_type": "qwen3_5_moe",
        "linear_num_value_heads": 32,
        "shared_expert_intermediate_size": 512,
        "tie_word_embeddings": False,
    },
    "tiny": {
        **_QWEN3,
        **_sizes(64, 2, 4, 2, 128),
        "model_type": "qwen3",
        "dtype": "float32",
        "head_dim": 32,
        "max_position_embeddings": 16384,
        "vocab_size": 1024,
    },
}


def narrow(shape: dict[str, Any]) -> dict[str, Any]:
    """Small enough for a CPU, with the shape's layers, its types and its 8 experts a token."""
    sizes = {
        **_sizes(64, shape["num_hidden_layers"], 2, 1, 64),
        "head_dim": 64,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 32,
        "linear_value_head_dim": 32,
        "num_experts": 16,
        "moe_intermediate_size": 64,
        "shared_expert_intermediate_size": 64,
        "vocab_size": 512,
    }
    return {name: sizes.get(name, value) for name, value in shape.items()}
