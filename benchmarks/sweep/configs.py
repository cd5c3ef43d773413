"""A tiny config for each architecture: one shared set of fields, and what each needs besides."""

from typing import Any

WINDOW = 20  # shorter than the prompts, and not a whole number of pages

# Each architecture takes the fields that it knows. They have many names for one thing.
_SHARED: list[tuple[object, str]] = [
    (320, "vocab_size num_vocab vocab_size_per_layer_input"),
    (4096, "max_position_embeddings n_positions n_ctx block_size model_max_length"),
    (64, "hidden_size hidden_dim d_model n_embd model_dim block_dim dim_model_base mamba_d_ssm"),
    (64, "intermediate_size intermediate_size_mlp ffn_hidden_size n_inner block_ff_dim"),
    (64, "ff_intermediate_size dense_intermediate_size"),
    (4, "num_hidden_layers num_layers n_layers n_layer num_transformer_layers"),
    (4, "num_attention_heads num_heads n_heads n_head swa_num_attention_heads"),
    (2, "num_key_value_heads num_kv_heads n_kv_heads swa_num_key_value_heads"),
    (16, "head_dim kv_channels hidden_size_per_head query_pre_attn_scalar v_head_dim"),
    (16, "swa_head_dim swa_v_head_dim hidden_size_per_layer_input"),
    (1e-5, "rms_norm_eps norm_eps layer_norm_eps layer_norm_epsilon layernorm_epsilon"),
    (1e-5, "post_norm_eps"),
    (10000.0, "rope_theta swa_rope_theta rope_local_base_freq rotary_emb_base"),
    (0.5, "partial_rotary_factor rotary_pct"),
    (8, "rotary_dim"),
    (1.0, "embedding_multiplier residual_multiplier logits_scaling scale_depth scale_emb"),
    (1.0, "routed_scaling_factor logit_scale lm_head_multiplier output_multiplier"),
    (1.0, "mup_embedding_multiplier mup_width_multiplier"),
    (0.25, "attention_multiplier"),
    (5.0, "attn_logit_softcapping final_logit_softcapping logits_soft_cap"),
    (False, "tie_word_embeddings attention_bias mlp_bias use_bias use_qkv_bias conv_bias"),
    (False, "mamba_proj_bias"),
    (True, "use_qk_norm qk_norm norm_topk_prob use_conv_bias mamba_conv_bias use_expert_bias"),
    # Windows and sparse attention
    (WINDOW, "sliding_window sliding_window_size attention_window_size window_size"),
    (WINDOW, "loop_window_size attention_chunk_size index_topk"),
    (2, "sliding_window_pattern"),
    # Latent attention
    (32, "kv_lora_rank q_lora_rank"),
    (16, "qk_nope_head_dim index_head_dim"),
    (8, "qk_rope_head_dim index_n_heads"),
    # Experts
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    (2, "num_experts_per_tok num_experts_per_token moe_topk moe_top_k moe_k top_k_experts"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size share_expert_dim"),
    (32, "moe_hidden_size"),
    (1, "n_group topk_group n_shared_experts num_shared_experts num_shared_expert"),
    (1, "first_k_dense_replace num_dense_layers decoder_sparse_step"),
    ([], "mlp_only_layers"),
    # Recurrent and convolutional layers
    (4, "conv_kernel mamba_d_conv linear_conv_kernel_dim conv1d_width conv_L_cache"),
    (4, "mamba_n_heads mamba_num_heads linear_num_value_heads time_step_rank"),
    (32, "state_size ssm_state_size mamba_d_state linear_key_head_dim"),
    (16, "mamba_d_head mamba_head_dim linear_value_head_dim"),
    (2, "linear_num_key_heads full_attention_interval layer_group_size"),
    (1, "n_groups mamba_n_groups mamba_expand group_norm_size"),
]

_SLIDING = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_ROPES = {"rope_parameters": {"full_attention": _ROPE, "sliding_attention": _ROPE}}
_SCALED_QUERIES = {
    "rope_parameters": _ROPE | {"llama_4_scaling_beta": 0.5, "original_max_position_embeddings": 16}
}
_NO_GROUPS = {"num_key_value_heads": 4}
_LONG_ROPE = {"long_factor": [2.0] * 8, "short_factor": [1.0] * 8}
_LONG_ROPE_ALL = {"type": "longrope", "original_max_position_embeddings": 32} | _LONG_ROPE
_GEMMA4 = _SLIDING | {"num_kv_shared_layers": 2, "global_head_dim": 32}
_KIMI = {
    "linear_attn_config": {
        "kda_layers": [1, 3],
        "full_attn_layers": [2, 4],
        "num_heads": 2,
        "head_dim": 32,
        "short_conv_kernel_size": 4,
    }
}
_LONGCAT = {
    "num_layers": 2,
    "attention_method": "MLA",
    "zero_expert_type": "identity",
    "zero_expert_num": 1,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
}
_LFM2 = {
    "full_attn_idxs": [1, 3],
    "block_multiple_of": 32,
    "block_ffn_dim_multiplier": 1.0,
    "block_auto_adjust_ff_dim": False,
}
_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}

_OWN: dict[str, dict[str, Any]] = {
    "afm7": {"num_kv_reuse_layers": 2, "hidden_dim_scale_factor": 1.0},
    "afmoe": _SLIDING,
    "apertus": {"post_norm": False},
    "baichuan_m1": {"sliding_window_layers": [0, 2], "conv_window": 2},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "clip_qkv": 8, "rope_theta": 10000},
        "ffn_config": {"ffn_hidden_size": 32, "moe_num_experts": 4, "moe_top_k": 2},
    },
    "deepseek_v2": {"rope_scaling": {"type": "yarn", "factor": 4, "mscale_all_dim": 1.0}},
    "deepseek_v41": {"o_groups": 2, "o_lora_rank": 32, "head_dim": 32, "compress_ratios": [0] * 4},
    "exaone4": {"sliding_window_pattern": "LG"},
    "exaone_moe": _SLIDING | {"is_moe_layer": [False, True] * 2},
    "gear": {"layer_types": ["sliding_attention", "conv_mixer", "full_attention", "conv_mixer"]},
    "gemma3n": _GEMMA4
    | {
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
        "altup_num_inputs": 2,
        "altup_coef_clip": 120.0,
        "altup_correct_scale": True,
        "altup_active_idx": 0,
        "laurel_rank": 8,
    },
    "gemma4": _GEMMA4,
    "glm_moe_dsa": _ROUTER | {"moe_layer_freq": 1, "rope_parameters": _ROPE},
    "gpt2": _NO_GROUPS,
    "gpt_bigcode": {"num_key_value_heads": None},
    "gpt_neox": _NO_GROUPS,
    "gpt_oss": _SLIDING,
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan": {"use_mixed_mlp_moe": True, "use_cla": True, "cla_share_factor": 2}
    | {"rope_scaling": {"type": "dynamic", "alpha": 2.0, "factor": 1.0}},
    "jamba": {"attn_layer_offset": 1, "attn_layer_period": 2}
    | {"expert_layer_offset": 1, "expert_layer_period": 2},
    "kimi_k3": _KIMI,
    "kimi_linear": _KIMI,
    "laguna": _SLIDING,
    "lfm2": _LFM2,
    "lfm2_moe": _LFM2,
    "llama4": {"interleave_moe_layer_step": 2, "num_experts_per_tok": 1, "floor_scale": 16},
    "llama4_text": {"no_rope_layers": [1, 1, 1, 0]},
    "longcat_flash": _LONGCAT,
    "longcat_flash_ngram": _LONGCAT | {"ngram_vocab_size_ratio": 2, "emb_split_num": 2},
    "mamba2": {"time_step_limit": [0.001, 100.0]},
    "mellum": _SLIDING | _ROPES,
    "mimo_v2_flash": _ROUTER
    | {"hybrid_layer_pattern": [0, 1] * 2, "moe_layer_freq": [0, 1] * 2}
    | {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": True},
    "minicpm3": {
        "rope_scaling": _LONG_ROPE_ALL | {"long_factor": [2.0] * 4, "short_factor": [1.0] * 4}
    },
    "minimax_m3_vl": {"index_n_heads": 2, "index_block_size": 8, "index_topk_blocks": 3}
    | {"sparse_attention_freq": [0, 1] * 2},
    "ministral3": _SLIDING | _SCALED_QUERIES,
    "mistral4": _SCALED_QUERIES,
    "muse_glimmer": _SLIDING,
    "muse_spark": _SLIDING
    | {"rope_parameters": _ROPE, "layer_rope_theta": [10000.0, 0] * 2}
    | {"num_shared_experts": 0},
    "nemotron": {"hidden_act": "relu2"},
    "nemotron-nas": {
        "block_configs": [
            {"attention": attention, "ffn": {"ffn_mult": 1.0}}
            for attention in ({"n_heads_in_group": 2}, {"no_op": True}) * 2
        ]
    },
    "nemotron_h": {"hybrid_override_pattern": ["M", "*", "E", "M"]},
    "olmo3": _SLIDING,
    "olmo_hybrid": {"linear_allow_neg_eigval": True}
    | {"layer_types": ["linear_attention", "full_attention"] * 2},
    "openelm": {"ffn_dim_divisor": 32, "ffn_multipliers": [1.0] * 4}
    | {"num_query_heads": [4, 4, 2, 2], "num_kv_heads": [2, 2, 1, 1]},
    "phi3": {"rope_scaling": _LONG_ROPE_ALL, "partial_rotary_factor": 1.0}
    | {"original_max_position_embeddings": 32},
    "phi3small": {"dense_attention_every_n_layers": 2, "gegelu_limit": 20.0}
    | {"blocksparse_block_size": 32, "blocksparse_num_local_blocks": 1}
    | {"vocab_size": 100352},  # it writes to fixed token ids
    "phimoe": {"rope_scaling": _LONG_ROPE_ALL | {"long_mscale": 1.1, "short_mscale": 1.0}},
    "plamo": {"n_shared_head": 2},
    "qwen": _NO_GROUPS,
    "qwen3_5": {"num_experts": 0},
    "recurrent_gemma": {"block_types": ["recurrent", "attention"], "num_key_value_heads": 1},
    "rwkv7": {f"{name}_low_rank_dim": 8 for name in ("a", "v", "gate", "decay")},
    "spark2_5": _SLIDING | _ROPES,
    "step3p5": _SLIDING | {"num_attention_groups": 2},
}

# Each is another file's model under another name or layout, so only one of the two is counted.
WRAPPERS = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "glm_moe_dsa": "deepseek_v32",
    "kimi_k25": "deepseek_v3",
    "kimi_vl": "deepseek_v3",
    "lfm2-vl": "lfm2",
    "mistral3": "ministral3",
    "pixtral": "llama",
    "qwen2_vl": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "solar_open": "glm4_moe",
}

LEFT_OUT = {
    "olmo": "mlx-lm needs the `ai2-olmo` package for it",
    "prism_hadamard_qwen35": "it loads only its own packed, rotated weights",
}
NEEDS_METAL = dict.fromkeys(["bitnet", "muse_spark"], "its layers run only on Metal")

# In mlx-lm itself their logits depend on where a prompt is cut, so it is given the worker's cuts.
CUT_DEPENDENT = {"phi3small", "plamo3"}


def config_of(name: str) -> dict[str, Any]:
    fields: dict[str, Any] = {key: value for value, keys in _SHARED for key in keys.split()}
    inner = WRAPPERS.get(name, name)
    fields |= {"model_type": inner, "rope_scaling": None, "rope_traditional": False}
    fields |= _OWN.get(inner, {}) | _OWN.get(name, {})
    return fields | {"model_type": name, "text_config": fields}
