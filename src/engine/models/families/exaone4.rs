//! EXAONE 4 (LG AI Research, 2025), which normalises each block's output as OLMo 2 does. In the 32B
//! model three layers in four have a sliding window, and only those use RoPE.

use kiln_base::Result;
use kiln_ir::Window;

use super::olmo2;
use crate::models::blocks::{Rotary, SelfAttention};
use crate::models::net::Net;

/// The layers and the window of the 32B model, for files that do not record the latter.
const HYBRID: (usize, usize) = (64, 4096);

pub fn exaone4(net: &mut Net) -> Result<()> {
    olmo2::decoder(net, |net| {
        let usual = if net.source.layers()? == HYBRID.0 {
            HYBRID.1
        } else {
            0
        };
        let size = net.source.count_or("attention.sliding_window", usual)?;
        let window = net.window(size, 4)?;
        Ok(SelfAttention {
            rotary: (size == 0 || window != Window::All).then_some(Rotary::HALVES),
            window,
            ..SelfAttention::with_qk_norm(Rotary::HALVES)
        })
    })
}
