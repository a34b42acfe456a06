//! The input of a sampler.

/// The logits of one position.
#[derive(Clone, Copy, Debug)]
pub enum Logits<'a> {
    All(&'a [f32]),
    /// Only the highest logits, in descending order. In a tie, the lower token comes first. A NaN
    /// counts as higher than any number.
    TopK(&'a [TokenLogit]),
}

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TokenLogit {
    pub token: u32,
    pub logit: f32,
}
