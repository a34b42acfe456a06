//! What a sampler is given.

/// The logits of one position.
#[derive(Clone, Copy, Debug)]
pub enum Logits<'a> {
    All(&'a [f32]),
    /// Only the highest, in descending order; of equals, the lower token comes first. A NaN counts
    /// as higher than any number.
    TopK(&'a [TokenLogit]),
}

#[derive(Clone, Copy, Debug, PartialEq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
pub struct TokenLogit {
    pub token: u32,
    pub logit: f32,
}
