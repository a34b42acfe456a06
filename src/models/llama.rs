//! Llama 1 to 3 (Touvron et al., 2023), and the models that share its layers: Mistral, Yi, SmolLM.

use kiln_ir::{Pairs, Unary};

use super::net::Net;
use crate::error::Result;

pub fn lower(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.attention(h, Pairs::Adjacent)?;
        let x = net.add(x, h)?;

        let h = net.rms_norm(x, "ffn_norm")?;
        let h = net.feed_forward(h, Unary::Silu)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.logits(x)
}
