//! BitNet b1.58 (Ma et al., 2024): Llama with ternary weights, and a further norm before the last
//! projection of each block.

use kiln_base::Result;

use crate::models::blocks::{MoeConfig, Rotary, SelfAttention, squared_relu};
use crate::models::net::Net;

/// The layers and the width of BitNet b1.58 2B4T, whose files do not say that its activation is a
/// squared ReLU.
const SQUARED_RELU_SHAPE: (usize, usize) = (30, 2560);

pub fn bitnet(net: &mut Net) -> Result<()> {
    let (source, key) = (&net.source, "hidden_activation");
    let shape = (source.layers()?, source.count_or("embedding_length", 0)?);
    let usual = if shape == SQUARED_RELU_SHAPE {
        "relu2"
    } else {
        "silu"
    };
    let feed_forward = MoeConfig {
        hidden: match source.get(key)?.unwrap_or(usual) {
            "relu2" => |gate, up| squared_relu(gate) * up,
            "silu" => MoeConfig::SOFTMAX.hidden,
            _ => return Err(source.bad_key(key, "is neither relu2 nor silu")),
        },
        ..MoeConfig::SOFTMAX
    };
    net.pre_norm_decoder(feed_forward, |net, h| {
        net.attention(h, SelfAttention::with(Rotary::HALVES))
    })
}
