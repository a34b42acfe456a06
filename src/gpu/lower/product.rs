//! Matrix products.
//!
//! Each shard of each branch is a *piece*, and as many pieces as the bindings allow share a
//! dispatch. Every dispatch has up to three variants, of which a step's size picks one: a GEMV, a
//! GEMV for a few tokens, and a GEMM.

use kiln_base::Result;
use kiln_ir::{Branch, MatMul, Stack, Type, Value};

use super::Lowering;
use super::bundle::{Bundle, PIECES, Piece};
use super::epilogue::{Host, Unplaced};
use crate::matrix::{Matrix, RowOrder};
use crate::schedule::{Gemv, MOST_GEMV_TOKENS};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, op: &MatMul, results: &[Value]) -> Result<()> {
        let (mut pieces, mut unplaced) = (Vec::new(), Vec::new());
        for (index, &result) in results.iter().enumerate() {
            unplaced.extend(self.cut(op, index, result, &mut pieces)?);
        }
        let bundles = self.bundle(op, &pieces);
        let count = bundles[0].count();

        // The variants, by the rows of the result. Those that no step can reach are left out.
        let most_rows = count.at(self.capacity.step);
        let (single, batched) = match op.stack {
            // Each row has a matrix of its own, until enough share one to be worth sorting.
            Stack::Experts(_) => {
                let experts = pieces[0].weights[0].0.weight.stack;
                let rows = (count.factor * MOST_GEMV_TOKENS).max(2 * experts);
                (rows, rows)
            }
            Stack::Single | Stack::Heads => (1, MOST_GEMV_TOKENS),
        };
        for (tokens, rows) in [(1, 1..=single), (Gemv::BATCH, single + 1..=batched)] {
            if !rows.is_empty() && *rows.start() <= most_rows {
                (bundles.iter()).for_each(|&bundle| self.gemv(bundle, tokens, rows.clone()));
            }
        }
        if most_rows > batched {
            (bundles.iter()).for_each(|&bundle| self.gemm(bundle, batched));
        }
        self.place(unplaced);
        Ok(())
    }

    /// The input, the parameters, the step's inputs, and the choice of experts.
    fn common_bindings(op: &MatMul) -> usize {
        3 + usize::from(matches!(op.stack, Stack::Experts(_)))
    }

    /// Adds the pieces of a branch.
    fn cut(
        &mut self,
        op: &MatMul,
        branch: usize,
        result: Value,
        pieces: &mut Vec<Piece>,
    ) -> Result<Option<Unplaced>> {
        let Branch { weights, epilogue } = &op.branches[branch];
        // A thread has a quad of the result: it must be whole pairs, and whole words of a cache.
        let can_rotate = epilogue.rope.is_none_or(|by| {
            by.head.is_multiple_of(4) && self.graph[by.angles].width().is_multiple_of(4)
        });
        let can_store = !matches!(self.graph[result], Type::Cache { dim, .. } if dim % 2 == 1);
        let host = Host {
            branch,
            bindings: Self::common_bindings(op) + weights.len() + 1,
            can_place: can_rotate && can_store,
        };
        let (finish, rest) = self.finish(epilogue, result, host);
        let order = match finish.rope {
            Some(rope) if rope.is_halves => RowOrder::Halves {
                head: rope.head,
                pairs: rope.pairs,
            },
            _ => RowOrder::Natural,
        };

        let matrices = weights.iter().map(|&weight| self.matrix(weight, order));
        let matrices = matrices.collect::<Result<Vec<_>>>()?;
        let fitting = matrices
            .iter()
            .map(|m| m.strips_within(self.target.binding_bytes));
        for shard in matrices[0].shards(fitting.fold(usize::MAX, usize::min)) {
            let stored = |matrix: &Matrix| (matrix.clone(), self.buffers.weights(matrix, &shard));
            pieces.push(Piece {
                weights: matrices.iter().map(stored).collect(),
                shard,
                finish: finish.clone(),
            });
        }
        Ok(rest)
    }

    fn bundle<'p>(&self, op: &'p MatMul, mut pieces: &'p [Piece]) -> Vec<Bundle<'p>> {
        let mut bundles = Vec::new();
        while let [first, rest @ ..] = pieces {
            let mut bindings = Self::common_bindings(op) + first.bindings();
            let joins = |piece: &&Piece| {
                bindings += piece.bindings();
                bindings <= self.target.storage_buffers
                    && piece.weights.len() == first.weights.len()
                    && piece.shard.matrices == first.shard.matrices
            };
            let len = 1 + rest.iter().take(PIECES.len() - 1).take_while(joins).count();
            bundles.push(Bundle {
                op,
                pieces: &pieces[..len],
            });
            pieces = &pieces[len..];
        }
        bundles
    }
}
