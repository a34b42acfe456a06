//! The blocks that families are made of, as methods of `Net`.
//!
//! They are written for the fusion passes to find: a part of a fused tensor is a view of the
//! weight and never a slice of the product, and whatever commutes with RoPE comes before it.

mod attention;
mod ends;
mod experts;
mod feed_forward;
mod latent;
mod linear;
mod recurrent;
mod rotary;

pub use attention::{QkNorm, SelfAttention, Temperature};
pub use experts::Mixture;
pub use recurrent::HeadOrder;
pub use rotary::Rotary;
