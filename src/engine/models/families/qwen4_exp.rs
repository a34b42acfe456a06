//! Qwen 4 and Qwen4-Exp (Qwen Team): Qwen 3.5 with a gated residual of several streams in place of
//! its norms, embeddings of hashed n-grams in an early layer, and attention only to the blocks that
//! an indexer picks by their mean keys.

use kiln_base::Result;
use kiln_ir::{Input, NgramHash, NgramLookup, Unary, Value};

use crate::models::blocks::{
    HeadOrder, IndexerInput, Linear, MoeConfig, Picks, Rotary, SelfAttention,
};
use crate::models::net::Net;

const NGRAM_TABLE: &str = "per_layer_token_embd";

pub fn qwen4_exp(net: &mut Net) -> Result<()> {
    net.source.skip_keys("attention.indexer.");
    net.source.skip_keys("attention.compress_ratios");
    let streams = net.source.count("hyper_connection.count")?;
    let delta_gate = match net.source.get("ssm.silu_gate")? {
        Some(true) => Unary::Silu,
        _ => Unary::Sigmoid,
    };
    let attention = SelfAttention {
        gated: true,
        indexer: Some(indexer),
        ..SelfAttention::with_qk_norm(Rotary::INTERLEAVED_AXES)
    };
    // The table may be on the host, so it is read before anything else.
    let ngrams = net
        .has(NGRAM_TABLE)
        .then(|| ngram_embeddings(net))
        .transpose()?;
    let x = net.embed()?;
    let x = net.mix(x, None, [1, streams])?;
    let x = net.layers(x, |net, mut x| {
        if let Some(ngrams) = ngrams.filter(|_| net.has("ple_key")) {
            x = add_ngrams(net, x, ngrams, streams)?;
        }
        let x = gated_residual(net, x, "hc_attn", streams, |net, h| {
            match net.has("ssm_conv1d") {
                true => net.gated_delta_net(h, HeadOrder::Cyclic, delta_gate),
                false => net.attention(h, attention),
            }
        })?;
        gated_residual(net, x, "hc_ffn", streams, |net, h| {
            net.dense_or_experts(h, MoeConfig::SOFTMAX)
        })
    })?;
    let (_, x) = read_streams(net, x, "output_hc", "output_hc_down".into(), streams)?;
    net.finish(x)
}

fn gated_residual(
    net: &mut Net,
    x: Value,
    name: &str,
    streams: usize,
    block: impl FnOnce(&mut Net, Value) -> Result<Value>,
) -> Result<Value> {
    let [down, inject, both] = ["down", "inject", "down_inject"].map(|it| format!("{name}_{it}"));
    let [down, inject] = match net.has(&both) {
        true => net.split(
            &both,
            [net.source.count("hyper_connection.low_rank")?, streams],
            1,
        )?,
        false => [&down, &inject].map(|name| Linear::from(&**name)),
    };
    let (normed, h) = read_streams(net, x, name, down, streams)?;
    let weights = net.linear(normed, inject)? / streams as f32;
    let weights = net.map(weights.apply(Unary::Sigmoid) * 2.0)?;
    let h = block(net, h)?;
    net.add_to_streams(x, h, weights)
}

/// Returns the normalised streams, and their mean under a low-rank gate.
fn read_streams(
    net: &mut Net,
    x: Value,
    name: &str,
    down: Linear,
    streams: usize,
) -> Result<(Value, Value)> {
    let normed = net.group_norm(x, &format!("{name}_norm"), net.width(x) / streams)?;
    let h = net.linear(normed, down)? / streams as f32;
    let h = net.map(h.apply(Unary::Silu))?;
    let gate = net.linear(h, &*format!("{name}_up"))?;
    net.check_same_width(normed, gate)?;
    let gated = net.map(normed * gate.apply(Unary::Sigmoid))?;
    Ok((normed, net.average_streams(gated, streams)?))
}

fn indexer(net: &mut Net, IndexerInput { x, rotation, .. }: IndexerInput) -> Result<Option<Picks>> {
    let block = net.source.count_in_layer("attention.compress_ratios")?;
    if block == 0 {
        (net.source).skip(&[
            "indexer.q_proj",
            "indexer.q_norm",
            "indexer.k_proj",
            "indexer.k_norm",
        ]);
        return Ok(None);
    }
    let q = net.index_queries(x, "indexer.q_proj", rotation)?;
    let k = net.linear(x, "indexer.k_proj")?;
    let k = net.pool(k, block, None, false)?;
    let k = net.rms_norm(k, "indexer.k_norm")?;
    let k = net.rotate_block(k, rotation, block)?;
    let blocks = net.lightning_indexer(x, [q, k], block, net.top_blocks(block)?)?;
    Ok(Some(Picks {
        blocks,
        block,
        tail: true,
    }))
}

fn ngram_embeddings(net: &mut Net) -> Result<Value> {
    net.source.skip_keys("embedding_length_per_layer_input");
    let source = &net.source;
    let order = source.count("ple.ngram_size")?;
    let heads = (order - 1) * source.count("ple.heads_per_ngram")?;
    let boundary = source.count_or("ple.eos_token_id", 0)?;
    let hash = NgramHash {
        multipliers: source.first_items("ple.layer_multipliers", order)?,
        offsets: source.first_items("ple.head_offsets", heads)?,
        sizes: source.first_items("ple.head_vocab_sizes", heads)?,
        boundary,
        media: source.count_or("ple.image_token_id", boundary)?,
    };
    let table = net.matrix(&format!("{NGRAM_TABLE}.weight"))?;
    let lookup = NgramLookup {
        table: net.graph.add(table)?,
        tokens: net.graph.add(Input::Tokens)?,
        is_token: net.graph.add(Input::IsToken)?,
        slot: net.slot(order - 1)?,
        hash,
    };
    let rows = net.graph.add(lookup)?;
    let scale = net.optional_param(&format!("{NGRAM_TABLE}.scale"))?;
    scale.map_or(Ok(rows), |scale| net.map(rows * scale))
}

/// Each stream takes as much of the n-grams' value as it agrees with their key.
fn add_ngrams(net: &mut Net, x: Value, ngrams: Value, streams: usize) -> Result<Value> {
    let width = net.width(x) / streams;
    let (key, value) = (
        net.linear(ngrams, "ple_key")?,
        net.linear(ngrams, "ple_value")?,
    );
    net.check_same_width(key, x)?;
    let key = net.group_norm(key, "ple_norm_key", width)?;
    let query = net.group_norm(x, "ple_norm_query", width)?;
    let score = net.mean(key * query, width)? * (width as f32).sqrt();
    let sign = score.clone() / score.clone().abs().max(1e-30);
    let gate = net.map((score.abs().max(1e-6).apply(Unary::Sqrt) * sign).apply(Unary::Sigmoid))?;

    let gated = net.mix(value, Some(gate), [1, streams])?;
    let h = net.group_norm(gated, "ple_norm_conv", width)?;
    let h = net.dilated_conv(h, "ple_conv1d", net.source.count("ple.ngram_size")?)?;
    net.map(x + gated + h.apply(Unary::Silu))
}
