//! The operations of models whose residual is several streams side by side in a row, as with
//! hyper-connections (Zhu et al., 2024) and AltUp (Baykal et al., 2023).

use crate::{Epilogue, Value};

/// Makes `outputs` streams of the `inputs` streams in a row of `x`. Stream `i` of the result is the
/// sum over `j` of `weights[i * inputs + j]` times stream `j`.
#[derive(Clone, Debug, PartialEq)]
pub struct Mix {
    pub x: Value,
    /// Each row has weights of its own. Without them all are 1, which adds streams up or repeats
    /// one.
    pub weights: Option<Value>,
    pub inputs: usize,
    pub outputs: usize,
    pub epilogue: Epilogue,
}

impl Mix {
    pub const MAX_STREAMS: usize = 16;
}

/// Turns each row's square matrix of logits into a nearly doubly stochastic one, by the
/// Sinkhorn-Knopp iteration (Xie et al., 2025).
///
/// The matrix's rows get a softmax and `eps` is added. Then columns and rows in turn are divided by
/// their sums plus `eps`, until the columns have been `iterations` times. The result is transposed,
/// which is how a [`Mix`] takes it.
#[derive(Clone, Debug, PartialEq)]
pub struct Sinkhorn {
    pub x: Value,
    pub streams: usize,
    pub iterations: usize,
    pub eps: f32,
}

impl Sinkhorn {
    pub const MAX_STREAMS: usize = 8;
    pub const MAX_ITERATIONS: usize = 256;
}

/// The mean of each run of `group` numbers.
#[derive(Clone, Debug, PartialEq)]
pub struct Mean {
    pub x: Value,
    pub group: usize,
}
