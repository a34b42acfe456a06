"""The shapes of published models. Large ones keep the sizes of a layer, but have fewer layers and
experts."""

from collections.abc import Callable

from random_weights import Model


def dense(model: Model, layers: int) -> None:
    """Llama 3.2 1B."""
    model.keys({"feed_forward_length": 8192, "attention.head_count": 32})
    model.keys({"attention.head_count_kv": 8})
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 2048)
        model.attention(prefix, 2048, 2048, 512, 2048)
        model.feed_forward(prefix, 2048, 8192)


def mixture(model: Model, layers: int) -> None:
    """Granite 3.1 1B-A400M's sizes: 8 of 32 experts."""
    model.keys({"feed_forward_length": 512, "expert_count": 32, "expert_used_count": 8})
    model.keys({"attention.head_count": 16, "attention.head_count_kv": 8})
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 1024)
        model.attention(prefix, 1024, 1024, 512, 1024)
        model.floats(f"{prefix}ffn_gate_inp.weight", 32, 1024)
        model.feed_forward(prefix, 1024, 512, 32)


def qwen35_layers(model: Model, layers: int, width: int, hidden: int, drafting: int = 0) -> None:
    """Three delta-rule layers to one of attention, and then any layers of the MTP head."""
    model.keys({"feed_forward_length": hidden, "full_attention_interval": 4})
    model.keys({"attention.head_count": 8, "attention.head_count_kv": 2})
    model.keys({"attention.key_length": 256, "attention.value_length": 256})
    model.keys({"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.inner_size": 2048})
    model.keys({"ssm.group_count": 16, "ssm.time_step_rank": 16, "rope.dimension_count": 64})
    model.writer.add_rope_dimension_sections([11, 11, 10, 0])
    for layer in range(layers + drafting):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm post_attention_norm", width)
        if layer % 4 == 3 or layer >= layers:
            model.norms(prefix, "attn_q_norm attn_k_norm", 256)
            model.attention(prefix, width, 4096, 512, 2048)
        else:
            model.norms(prefix, "ssm_norm", 128)
            model.floats(f"{prefix}ssm_a", 16, mean=-0.5)
            model.floats(f"{prefix}ssm_dt.bias", 16)
            model.floats(f"{prefix}ssm_conv1d.weight", 6144, 4)
            model.matrix(f"{prefix}attn_qkv_gate", 8192, width)
            model.matrix(f"{prefix}ssm_beta_alpha", 32, width)
            model.matrix(f"{prefix}ssm_out", width, 2048)
        model.feed_forward(prefix, width, hidden)


def hybrid(model: Model, layers: int) -> None:
    """Qwen 3.5's architecture at about 2B."""
    qwen35_layers(model, layers, 2048, 6144)


def qwen35(model: Model, layers: int) -> None:
    """Qwen3.5-0.8B with its MTP head. Its vocabulary is 248,320."""
    qwen35_layers(model, layers, 1024, 3584, drafting=1)
    model.keys({"block_count": layers + 1, "nextn_predict_layers": 1})
    model.norms(f"blk.{layers}.nextn.", "enorm hnorm shared_head_norm", 1024)
    model.matrix(f"blk.{layers}.nextn.eh_proj", 1024, 2048)


def experts(model: Model, prefix: str, width: int, hidden: int, count: int, used: int) -> None:
    """DeepSeek's routed experts, and one that is shared."""
    model.keys({"expert_count": count, "expert_used_count": used, "expert_shared_count": 1})
    model.keys({"expert_feed_forward_length": hidden, "feed_forward_length": hidden})
    model.keys({"expert_weights_scale": 1.0, "expert_weights_norm": True})
    model.float_matrix(f"{prefix}ffn_gate_inp", count, width)
    model.floats(f"{prefix}exp_probs_b.bias", count, spread=0.0)
    model.feed_forward(prefix, width, hidden, count)
    model.matrix(f"{prefix}ffn_gate_shexp", hidden, width)
    model.matrix(f"{prefix}ffn_up_shexp", hidden, width)
    model.matrix(f"{prefix}ffn_down_shexp", width, hidden)


def latent_attention(model: Model, prefix: str, width: int, heads: int, dim: int, v: int) -> None:
    """MLA, but for its queries. A key of `dim` includes the 64 numbers that RoPE rotates."""
    model.keys({"attention.head_count": heads, "attention.kv_lora_rank": 512})
    model.keys({"attention.key_length": 576, "attention.value_length": 512})
    model.keys({"attention.key_length_mla": dim, "attention.value_length_mla": v})
    model.keys({"rope.dimension_count": 64})
    model.norms(prefix, "attn_kv_a_norm", 512)
    model.matrix(f"{prefix}attn_kv_a_mqa", 576, width)
    model.matrix(f"{prefix}attn_k_b", heads, 512, dim - 64)
    model.matrix(f"{prefix}attn_v_b", heads, v, 512)
    model.matrix(f"{prefix}attn_output", width, heads * v)


def indexer(model: Model, prefix: str, width: int, rank: int, heads: int, top: int) -> None:
    """The queries of a lightning indexer, from the latent vector that attention's come from."""
    model.keys({"attention.indexer.head_count": heads, "attention.indexer.key_length": 128})
    model.keys({"attention.indexer.top_k": top})
    model.matrix(f"{prefix}indexer.attn_q_b", heads * 128, rank)
    model.float_matrix(f"{prefix}indexer.proj", heads, width)


def latent_queries(model: Model, prefix: str, width: int, rank: int, queries: int) -> None:
    model.keys({"attention.q_lora_rank": rank})
    model.matrix(f"{prefix}attn_q_a", rank, width)
    model.norms(prefix, "attn_q_a_norm", rank)
    model.matrix(f"{prefix}attn_q_b", queries, rank)


def glm5(model: Model, layers: int) -> None:
    """GLM-5, with 16 experts: MLA over the 2,048 keys that an indexer picks."""
    model.keys({"attention.head_count_kv": 1, "expert_gating_func": 2})
    model.matrix("output", model.vocabulary, 6144)
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 6144)
        latent_queries(model, prefix, 6144, 2048, 64 * 256)
        latent_attention(model, prefix, 6144, 64, 256, 256)
        indexer(model, prefix, 6144, 2048, 32, 2048)
        model.matrix(f"{prefix}indexer.attn_k", 128, 6144)
        model.norms(prefix, "indexer.k_norm", 128)
        model.floats(f"{prefix}indexer.k_norm.bias", 128)
        experts(model, prefix, 6144, 2048, 16, 8)


def deepseek4(model: Model, layers: int) -> None:
    """DeepSeek V4 Flash, with 12 experts: hyper-connections, and attention to a window and to the
    summaries of blocks, which an indexer picks where they are short."""

    def hyper_connection(name: str, logits: int, parts: int) -> None:
        model.float_matrix(f"{name}_fn", logits, 4 * 4096)
        model.floats(f"{name}_base.weight", logits)
        model.floats(f"{name}_scale.weight", parts, mean=1.0)

    def compressor(name: str, block: int, dim: int) -> None:
        width = 2 * dim if block == 4 else dim
        model.matrix(f"{name}_kv", width, 4096)
        model.matrix(f"{name}_gate", width, 4096)
        model.floats(f"{name}_ape.weight", block, width)
        model.norms(name, "_norm", dim)

    blocks = [128 if layer % 2 else 4 for layer in range(layers)]
    model.keys({"attention.head_count": 64, "attention.head_count_kv": 1, "hash_layer_count": 0})
    model.keys({"attention.key_length": 512, "attention.value_length": 512})
    model.keys({"attention.sliding_window": 128, "attention.compress_ratios": blocks})
    model.keys({"attention.output_group_count": 8, "attention.output_lora_rank": 1024})
    model.keys({"attention.compress_rope_freq_base": 160e3, "rope.dimension_count": 64})
    model.keys({"hyper_connection.count": 4, "hyper_connection.sinkhorn_iterations": 20})
    model.keys({"hyper_connection.epsilon": 1e-6, "embedding_length_out": 4 * 4096})
    model.keys({"swiglu_clamp_exp": [10.0] * layers, "expert_gating_func": 4})
    model.matrix("output", model.vocabulary, 4096)
    hyper_connection("output_hc", 4, 1)
    for layer, block in enumerate(blocks):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 4096)
        hyper_connection(f"{prefix}hc_attn", 24, 3)
        hyper_connection(f"{prefix}hc_ffn", 24, 3)
        latent_queries(model, prefix, 4096, 1024, 64 * 512)
        model.matrix(f"{prefix}attn_kv", 512, 4096)
        model.norms(prefix, "attn_kv_a_norm", 512)
        model.floats(f"{prefix}attn_sinks.weight", 64)
        model.matrix(f"{prefix}attn_output_a", 8 * 1024, 4096)
        model.matrix(f"{prefix}attn_output_b", 4096, 8 * 1024)
        compressor(f"{prefix}attn_compressor", block, 512)
        if block == 4:
            compressor(f"{prefix}indexer_compressor", block, 128)
            indexer(model, prefix, 4096, 1024, 64, 512)
        experts(model, prefix, 4096, 2048, 12, 6)


def kimi_linear(model: Model, layers: int) -> None:
    """Kimi Linear 48B-A3B, with 24 experts: three layers of the delta rule with a decay for each
    channel to one of MLA."""
    kv_heads = [int(layer % 4 == 3) for layer in range(layers)]
    model.keys({"attention.head_count_kv": kv_heads, "expert_gating_func": 2})
    model.keys({"ssm.conv_kernel": 4, "kda.head_dim": 128})
    model.matrix("output", model.vocabulary, 2304)
    for layer, attends in enumerate(kv_heads):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm ffn_norm", 2304)
        if attends:
            model.matrix(f"{prefix}attn_q", 32 * 192, 2304)
            latent_attention(model, prefix, 2304, 32, 192, 128)
        else:
            model.attention(prefix, 2304, 4096, 4096, 4096)
            for part in "qkv":
                model.floats(f"{prefix}ssm_conv1d_{part}.weight", 1, 4096, 1, 4, spread=0.5)
            for gate in "fg":
                model.matrix(f"{prefix}ssm_{gate}_a", 128, 2304)
                model.matrix(f"{prefix}ssm_{gate}_b", 4096, 128)
            model.matrix(f"{prefix}ssm_beta", 32, 2304)
            model.floats(f"{prefix}ssm_a", 1, 1, 32, 1, mean=-1.0)
            model.floats(f"{prefix}ssm_dt.bias", 4096, mean=-3.0)
            model.norms(prefix, "ssm_norm", 128)
        experts(model, prefix, 2304, 1024, 24, 8)


def mamba(model: Model, layers: int) -> None:
    """Mamba 790M. Its vocabulary is 50,280."""
    model.keys({"feed_forward_length": 0, "attention.head_count": 0, "ssm.conv_kernel": 4})
    model.keys({"ssm.inner_size": 3072, "ssm.state_size": 16, "ssm.time_step_rank": 96})
    for layer in range(layers):
        prefix = f"blk.{layer}."
        model.norms(prefix, "attn_norm", 1536)
        model.matrix(f"{prefix}ssm_in", 2 * 3072, 1536)
        model.floats(f"{prefix}ssm_conv1d.weight", 3072, 4, spread=0.5)
        model.floats(f"{prefix}ssm_conv1d.bias", 3072)
        model.matrix(f"{prefix}ssm_x", 96 + 2 * 16, 3072)
        model.matrix(f"{prefix}ssm_dt", 3072, 96)
        model.floats(f"{prefix}ssm_dt.bias", 3072, mean=-4.0)
        model.floats(f"{prefix}ssm_a", 3072, 16, mean=-8.0, spread=1.0)
        model.floats(f"{prefix}ssm_d", 3072, mean=1.0)
        model.matrix(f"{prefix}ssm_out", 1536, 3072)


def bloom(model: Model, layers: int) -> None:
    """BLOOM 1.1B, which has ALiBi. Its vocabulary is 250,880."""
    model.keys({"feed_forward_length": 6144, "attention.head_count": 16})
    model.keys({"attention.layer_norm_epsilon": 1e-5})
    matrices = {"attn_qkv": (3 * 1536, 1536), "attn_output": (1536, 1536)}
    matrices |= {"ffn_up": (6144, 1536), "ffn_down": (1536, 6144)}
    norms = ["token_embd_norm"]
    for layer in range(layers):
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
        for name, (rows, cols) in matrices.items():
            model.matrix(f"blk.{layer}.{name}", rows, cols)
            model.floats(f"blk.{layer}.{name}.bias", rows)
    model.norms("", " ".join(norms), 1536)
    for name in [*norms, "output_norm"]:
        model.floats(f"{name}.bias", 1536)


# The architecture, the width, the layers, and what adds them.
SHAPES: dict[str, tuple[str, int, int, Callable[[Model, int], None]]] = {
    "dense": ("llama", 2048, 16, dense),
    "mixture": ("llama", 1024, 24, mixture),
    "hybrid": ("qwen35", 2048, 24, hybrid),
    "qwen35": ("qwen35", 1024, 24, qwen35),
    "glm5": ("glm-dsa", 6144, 2, glm5),
    "deepseek4": ("deepseek4", 4096, 4, deepseek4),
    "kimi-linear": ("kimi-linear", 2304, 8, kimi_linear),
    "mamba": ("mamba", 1536, 48, mamba),
    "bloom": ("bloom", 1536, 24, bloom),
}
