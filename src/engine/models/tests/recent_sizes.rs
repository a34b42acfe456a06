//! The most used of the newer models, from their shapes alone. The expected counts are published,
//! or are those of transformers' default configuration, without any vision tower.

use std::ops::Range;

use kiln_backend::{Capacity, DeviceId, Program};
use kiln_formats::gguf::Gguf;

use super::real_sizes::{STEP, Shapes};
use crate::compile::{Compiled, CpuOffload, Footprint, GpuShares, LayerMap};
use crate::runtime::Sizes;

impl Shapes {
    /// Adds modules from a list such as `attn_norm:64 attn_q:64x128`. A matrix has the smallest
    /// format that fits its columns, unless an `f` ends its sizes.
    fn listed(self, prefix: &str, modules: &str) -> Self {
        modules.split_whitespace().fold(self, |all, module| {
            let (name, sizes) = module.split_once(':').unwrap();
            let dims = sizes.trim_end_matches('f').split('x');
            let dims: Vec<usize> = dims.map(|size| size.parse().unwrap()).collect();
            let format = match dims[0] {
                _ if name.ends_with("tid2eid") => "i32",
                _ if dims.len() == 1 || sizes.ends_with('f') => "f32",
                cols if cols.is_multiple_of(256) => "q4_k",
                _ => "q4_0",
            };
            all.add(prefix, &[(name, format, &dims)])
        })
    }

    /// Adds modules to those of `layers` that `has_them`.
    fn each(self, layers: Range<usize>, has_them: impl Fn(usize) -> bool, modules: &str) -> Self {
        (layers.filter(|&layer| has_them(layer))).fold(self, |all, layer| {
            all.listed(&format!("blk.{layer}."), modules)
        })
    }

    fn every(self, layers: Range<usize>, modules: &str) -> Self {
        self.each(layers, |_| true, modules)
    }

    /// Sets counts from a list such as `block_count=2 ple.layers=0,1`.
    fn of(architecture: &'static str, keys: &str) -> Self {
        let mut shapes = Self::new(architecture, &[], &[]);
        for (key, list) in keys.split_whitespace().filter_map(|it| it.split_once('=')) {
            let counts: Vec<u64> = list.split(',').map(|it| it.parse().unwrap()).collect();
            let (metadata, key) = (&mut shapes.header.metadata, format!("{architecture}.{key}"));
            match counts[..] {
                [count] => metadata.set(key, count),
                _ => metadata.set(key, &counts[..]),
            };
        }
        shapes
    }
}

/// The keys of attention with heads of `dim`.
fn heads(layers: usize, heads: usize, kv_heads: usize, dim: usize) -> String {
    format!(
        "block_count={layers} attention.head_count={heads} attention.head_count_kv={kv_heads}
        attention.key_length={dim} attention.value_length={dim} "
    )
}

fn attention(width: usize, queries: usize, keys: usize) -> String {
    format!(
        "attn_q:{width}x{queries} attn_k:{width}x{keys} attn_v:{width}x{keys} attn_output:{queries}x{width} "
    )
}

fn swiglu(suffix: &str, width: usize, hidden: usize, stack: usize) -> String {
    format!(
        "ffn_gate{suffix}:{width}x{hidden}x{stack} ffn_up{suffix}:{width}x{hidden}x{stack}
        ffn_down{suffix}:{hidden}x{width}x{stack} "
    )
}

/// Routed experts, and one that is shared.
fn experts(width: usize, hidden: usize, count: usize) -> String {
    format!("ffn_gate_inp:{width}x{count}f ")
        + &swiglu("_exps", width, hidden, count)
        + &swiglu("_shexp", width, hidden, 1)
}

fn list(items: impl Iterator<Item = usize>) -> String {
    Vec::from_iter(items.map(|item| item.to_string())).join(",")
}

#[test]
fn qwen3_vl_8b_and_qwen2_vl_7b() {
    Shapes::of(
        "qwen3vl",
        &(heads(36, 32, 8, 128) + "rope.dimension_sections=24,20,20,0"),
    )
    .ends(4096, 151_936, false)
    .every(
        0..36,
        "attn_norm:4096 ffn_norm:4096 attn_q_norm:128 attn_k_norm:128",
    )
    .every(
        0..36,
        &(attention(4096, 4096, 1024) + &swiglu("", 4096, 12288, 1)),
    )
    .compile(8.19);
    Shapes::of(
        "qwen2vl",
        &(heads(28, 28, 4, 128) + "rope.dimension_sections=16,24,24,0"),
    )
    .ends(3584, 152_064, false)
    .every(
        0..28,
        "attn_norm:3584 ffn_norm:3584 attn_q.bias:3584 attn_k.bias:512 attn_v.bias:512",
    )
    .every(
        0..28,
        &(attention(3584, 3584, 512) + &swiglu("", 3584, 18944, 1)),
    )
    .compile(7.62);
}

#[test]
fn qwen4_exp() {
    let keys = format!(
        "{} rope.dimension_count=64 expert_used_count=10 ssm.state_size=128 ssm.group_count=16
        ssm.time_step_rank=32 ssm.inner_size=4096 hyper_connection.count=4
        hyper_connection.low_rank=320 attention.indexer.head_count=4
        attention.indexer.key_length=128 attention.indexer.top_k=2048 attention.compress_ratios=4
        ple.ngram_size=3 ple.heads_per_ngram=8 ple.layer_multipliers=3,5,7
        ple.head_offsets={} ple.head_vocab_sizes={}",
        heads(40, 16, 2, 256),
        list((0..16).map(|head| head * 20_000_000)),
        list([20_000_000; 16].into_iter()),
    );
    let mixers = "hc_attn_norm:8192 hc_attn_down_inject:8192x324 hc_attn_up:320x8192
        hc_ffn_norm:8192 hc_ffn_down_inject:8192x324 hc_ffn_up:320x8192 ffn_gate_inp_shexp:2048";
    let delta_net = "attn_qkv_gate:2048x12288 ssm_beta_alpha:2048x64 ssm_conv1d:4x8192f
        ssm_a.:32 ssm_dt.bias:32 ssm_norm:128 ssm_out:4096x2048";
    let sparse = "attn_q:2048x8192 attn_k:2048x512 attn_v:2048x512 attn_output:4096x2048
        attn_q_norm:256 attn_k_norm:256 indexer.q_proj.weight:2048x512
        indexer.k_proj.weight:2048x128 indexer.q_norm.weight:128 indexer.k_norm.weight:128";
    let ngrams = "ple_key:2048x8192 ple_value:2048x2048 ple_conv1d:4x8192f ple_norm_key:8192
        ple_norm_query:8192 ple_norm_conv:8192";
    let ends = "token_embd:2048x248320 output:2048x248320 per_layer_token_embd:128x320000000
        output_hc_norm:8192 output_hc_down:8192x320 output_hc_up:320x8192";
    let (graph, _) = (Shapes::of("qwen4exp", &keys).listed("", ends))
        .every(0..40, &(experts(2048, 512, 512) + mixers))
        .each(0..40, |layer| layer % 4 != 3, delta_net)
        .each(0..40, |layer| layer % 4 == 3, sparse)
        .every(1..2, ngrams)
        .compile(108.3);

    // However much room a GPU has, the n-grams stay on the host, and nothing else does.
    let program = Program::new(graph);
    let capacity = Capacity::for_one(&program, STEP, 64);
    let shares = GpuShares::ByLayers(&[1.0]);
    let placement =
        LayerMap::of(&program, &[]).place(CpuOffload::default(), shares, &capacity, None);
    let host = placement.share(&program, DeviceId::Cpu).unwrap();
    let kernels = host.nodes().filter(|(_, node)| !node.op.is_leaf());
    assert_eq!(
        Vec::from_iter(kernels.map(|(_, node)| node.op.name())),
        ["ngram_lookup"]
    );

    // Nor do they count as memory that the model needs. Q4_0 has 18 bytes for 32 numbers.
    let all = Footprint::at(&program, &capacity).weights;
    let small = Compiled::new(Gguf::open(&super::data("zoo/llama.gguf")).unwrap(), true).unwrap();
    let needed = Sizes::default().memory(&Compiled { program, ..small });
    assert_eq!(all - needed.weights, 128 * 320_000_000 / 32 * 18);
}

#[test]
fn muse_glimmer_30b() {
    let norms = "attn_norm:6656 post_attention_norm:6656 ffn_norm:6656 post_ffw_norm:6656
        attn_q_norm:128 attn_k_norm:128 attn_gate:6656x4096";
    Shapes::of(
        "muse-glimmer",
        &(heads(52, 32, 2, 128) + "attention.sliding_window=2048"),
    )
    .ends(6656, 202_048, false)
    .every(
        0..52,
        &(attention(6656, 4096, 256) + &swiglu("", 6656, 19968, 1) + norms),
    )
    .compile(27.85);
}

#[test]
fn nemotron_3_nano_30b_a3b() {
    let keys = "expert_used_count=6 ssm.state_size=128 ssm.group_count=8 ssm.time_step_rank=64
        ssm.inner_size=4096";
    let mamba = "ssm_in:2688x10304 ssm_conv1d:4x6144f ssm_conv1d.bias:6144 ssm_dt.bias:64 ssm_a.:64
        ssm_d.:64 ssm_norm:4096 ssm_out:4096x2688";
    let routed = "ffn_gate_inp:2688x128f exp_probs_b.bias:128 ffn_up_exps:2688x1856x128
        ffn_down_exps:1856x2688x128 ffn_up_shexp:2688x3712 ffn_down_shexp:3712x2688";
    Shapes::of("nemotron_h_moe", &(heads(52, 32, 2, 128) + keys))
        .ends(2688, 131_072, false)
        .every(0..52, "attn_norm:2688")
        .each(0..46, |layer| layer % 2 == 0, mamba)
        .each(0..46, |layer| layer % 2 == 1, routed)
        .every(46..52, &attention(2688, 4096, 256))
        .compile(31.6);
}

#[test]
fn deepseek_v4_flash() {
    let ratios = list((0..43).map(|layer| if layer < 2 { 0 } else { [4, 128][layer % 2] }));
    let keys = format!(
        "{} rope.dimension_count=64 attention.sliding_window=128 expert_used_count=6
        attention.indexer.head_count=64 attention.indexer.key_length=128 attention.indexer.top_k=512
        attention.output_group_count=8 attention.compress_ratios={ratios} swiglu_clamp_exp=10
        hyper_connection.count=4 hyper_connection.sinkhorn_iterations=20 hyper_connection.epsilon=0",
        heads(43, 64, 1, 512),
    );
    let layer = "attn_norm:4096 ffn_norm:4096 attn_q_a:4096x1024 attn_q_a_norm:1024
        attn_q_b:1024x32768 attn_kv:4096x512 attn_kv_a_norm:512 attn_sinks:64
        attn_output_a:4096x8192 attn_output_b:8192x4096 hc_attn_fn:16384x24f hc_attn_base:24
        hc_attn_scale:3 hc_ffn_fn:16384x24f hc_ffn_base:24 hc_ffn_scale:3";
    let short = "attn_compressor_kv:4096x1024 attn_compressor_gate:4096x1024
        attn_compressor_ape:1024x4f indexer_compressor_kv:4096x256 indexer_compressor_gate:4096x256
        indexer_compressor_ape:256x4f indexer_compressor_norm:128 indexer.proj.weight:4096x64
        indexer.attn_q_b.weight:1024x8192";
    let long =
        "attn_compressor_kv:4096x512 attn_compressor_gate:4096x512 attn_compressor_ape:512x128f";
    let (_, footprint) = (Shapes::of("deepseek4", &keys).ends(4096, 129_280, false))
        .listed(
            "",
            "output_hc_fn:16384x4f output_hc_base:4 output_hc_scale:1",
        )
        .every(0..43, &(experts(4096, 2048, 256) + layer))
        .every(0..3, "ffn_gate_tid2eid:6x129280")
        .every(3..43, "exp_probs_b.bias:256")
        .every(2..43, "attn_compressor_norm:512")
        .each(2..43, |layer| layer % 2 == 0, short)
        .each(2..43, |layer| layer % 2 == 1, long)
        .compile(284.3);
    // A key for each position of each layer would take 1,376 MiB.
    assert!(footprint.cache < 260 << 20, "{footprint:?}");
}

#[test]
fn deepseek_v3_2_and_glm_5() {
    let models = [
        (
            "deepseek32",
            [61, 7168, 129_280, 18432],
            [128, 1536, 128, 128, 64],
            671.9,
        ),
        (
            "glm-dsa",
            [78, 6144, 154_880, 12288],
            [64, 2048, 192, 256, 32],
            744.0,
        ),
    ];
    for (architecture, [layers, width, vocabulary, hidden], attention, billions) in models {
        let [heads, rank, nope, value, index_heads] = attention;
        let keys = format!(
            "block_count={layers} attention.head_count={heads} attention.key_length_mla={}
            attention.value_length_mla={value} attention.kv_lora_rank=512 rope.dimension_count=64
            expert_used_count=8 attention.indexer.head_count={index_heads}
            attention.indexer.key_length=128 attention.indexer.top_k=2048",
            nope + 64
        );
        let layer = format!(
            "attn_norm:{width} ffn_norm:{width} attn_q_a:{width}x{rank} attn_q_a_norm:{rank}
            attn_q_b:{rank}x{} attn_kv_a_mqa:{width}x576 attn_kv_a_norm:512
            attn_k_b:{nope}x512x{heads} attn_v_b:512x{value}x{heads} attn_output:{}x{width}
            indexer.attn_q_b.weight:{rank}x{} indexer.attn_k.weight:{width}x128
            indexer.k_norm.weight:128 indexer.k_norm.bias:128 indexer.proj.weight:{width}x{index_heads}",
            heads * (nope + 64),
            heads * value,
            index_heads * 128,
        );
        (Shapes::of(architecture, &keys).ends(width, vocabulary, false))
            .every(0..layers, &layer)
            .every(0..3, &swiglu("", width, hidden, 1))
            .every(
                3..layers,
                &(experts(width, 2048, 256) + "exp_probs_b.bias:256"),
            )
            .compile(billions);
    }
}

#[test]
fn lfm2_8b_a1b_and_lfm3() {
    let conv = |taps| {
        format!(
            "shortconv.conv.weight:{taps}x2048f shortconv.in_proj.weight:2048x6144
            shortconv.out_proj.weight:2048x2048"
        )
    };
    let mixers = |mut shapes: Shapes, taps: usize, attends: fn(usize) -> bool, extra: &str| {
        // These have few layers, and of several kinds.
        shapes.sharing = 2;
        (shapes.every(0..24, "attn_norm:2048 ffn_norm:2048"))
            .each(0..24, |layer| !attends(layer), &conv(taps))
            .each(0..24, attends, &(attention(2048, 2048, 512) + extra))
    };
    let routed = swiglu("_exps", 2048, 1792, 32) + "ffn_gate_inp:2048x32f exp_probs_b.bias:32";
    let lfm2 = Shapes::of("lfm2moe", &(heads(24, 32, 8, 64) + "expert_used_count=4"));
    mixers(
        lfm2,
        3,
        |layer| layer % 4 == 2,
        "attn_q_norm:64 attn_k_norm:64",
    )
    .listed("", "token_embd:2048x65536 token_embd_norm:2048")
    .every(0..2, &swiglu("", 2048, 7168, 1))
    .every(2..24, &routed)
    .compile(8.34);
    let lfm3 = Shapes::of(
        "lfm3",
        &(heads(24, 16, 4, 128) + "attention.sliding_window=256"),
    );
    mixers(
        lfm3,
        7,
        |layer| layer > 0 && layer % 2 == 0,
        "attn_q_norm:128 attn_k_norm:128 attn_gate:2048x16",
    )
    .ends(2048, 128_000, true)
    .every(0..24, &swiglu("", 2048, 7680, 1))
    .compile(1.729);
}
