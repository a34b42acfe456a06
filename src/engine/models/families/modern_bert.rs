//! ModernBERT (Warner et al., 2024): a pre-norm encoder with RoPE and GeGLU, whose layers have a
//! window to both sides in two cases of three.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{Classifier, Rotary, SelfAttention};
use crate::models::net::Net;

pub fn modern_bert(net: &mut Net) -> Result<()> {
    // A checkpoint that transformers has saved again gives the converter only this key.
    if let Some(eps) = net.source.any_number("attention.layer_norm_rms_epsilon")? {
        net.source.assume("attention.layer_norm_epsilon", eps);
    }
    let activation = net.activation("hidden_activation", Unary::GeluErf)?;
    net.classifier = Classifier {
        activation: Unary::GeluErf,
        reads_mean: true,
    };
    let x = net.embed()?;
    let x = net.layer_norm(x, "token_embd_norm")?;
    let x = net.layers(x, |net, x| {
        let attention = SelfAttention {
            window: net.window_after_global(0, 3)?,
            ..SelfAttention::with(Rotary::HALVES)
        };
        // The first layer's input has just been normalised.
        let h = match net.layer() > 0 || net.has("attn_norm") {
            true => net.layer_norm(x, "attn_norm")?,
            false => x,
        };
        let h = net.attention(h, attention)?;
        let x = net.add(x, h)?;

        let h = net.layer_norm(x, "ffn_norm")?;
        let h = net.gated_feed_forward(h, activation)?;
        net.add(x, h)
    })?;
    let x = net.layer_norm(x, "output_norm")?;
    net.finish(x)
}
