//! OLMo 2 (Team OLMo, 2024), which normalises each block's output and not its input; and OLMo 3,
//! which adds a sliding window in three layers of four.

use kiln_base::Result;
use kiln_ir::Unary;

use crate::models::blocks::{QkNorm, Rotary, SelfAttention};
use crate::models::net::Net;

const ROTARY: Rotary = Rotary {
    scales_local: false,
    ..Rotary::HALVES
};

pub fn olmo2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let attention = SelfAttention {
            window: net.window(0, 4)?,
            qk_norm: QkNorm::Whole,
            ..SelfAttention::with(ROTARY)
        };
        let h = net.attention(x, attention)?;
        let h = net.rms_norm(h, "post_attention_norm")?;
        let x = net.add(x, h)?;

        let h = net.gated_feed_forward(x, Unary::Silu)?;
        let h = net.rms_norm(h, "post_ffw_norm")?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
