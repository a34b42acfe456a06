//! Mamba 2 (Dao and Gu, 2024): state-space mixers alone, with no feed-forward blocks.

use kiln_base::Result;

use crate::models::net::Net;

pub fn mamba2(net: &mut Net) -> Result<()> {
    let x = net.embed()?;
    let x = net.layers(x, |net, x| {
        let h = net.rms_norm(x, "attn_norm")?;
        let h = net.mamba(h)?;
        net.add(x, h)
    })?;
    let x = net.rms_norm(x, "output_norm")?;
    net.finish(x)
}
