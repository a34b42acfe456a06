//! The blocks that families are made of, as methods of `Net`.
//!
//! They are written so that the fusion passes apply: a part of a fused tensor is a view of the
//! weight and never a slice of the matmul's result, and whatever commutes with RoPE comes before
//! it.

mod attention;
mod encoder;
mod ends;
mod experts;
mod feed_forward;
mod latent;
mod linear;
mod recurrent;
mod rotary;

pub use attention::{QkNorm, SelfAttention, Temperature};
pub use encoder::{AxialRope, EncoderLayer, GROUPS};
pub use experts::MoeConfig;
pub use recurrent::HeadOrder;
pub use rotary::Rotary;
