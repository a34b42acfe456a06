//! The blocks that families are made of, as methods of `Net`.
//!
//! They are written so that the fusion passes apply: a part of a fused tensor is a view of the
//! weight and never a slice of the matmul's result, and whatever commutes with RoPE comes before
//! it.

mod attention;
mod decoder;
mod draft_head;
mod encoder;
mod ends;
mod experts;
mod feed_forward;
mod indexer;
mod latent;
mod linear;
mod recurrent;
mod rotary;
mod streams;

pub use attention::{QkNorm, SelfAttention, Temperature};
pub use draft_head::Guess;
pub use encoder::{AxialRope, EncoderLayer, GROUPS};
pub use ends::Classifier;
pub use experts::{Clamp, MoeConfig};
pub use feed_forward::squared_relu;
pub use indexer::{BuildIndexer, IndexerInput, Picks};
pub use latent::LatentAttention;
pub use linear::Linear;
pub use recurrent::HeadOrder;
pub use rotary::Rotary;
pub use streams::HyperConnections;
