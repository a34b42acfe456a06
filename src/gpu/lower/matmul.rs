//! Lowers matrix multiplications.
//!
//! Each branch is cut into shards that fit a binding, and as many shards as the bindings allow are
//! fused into one dispatch. Every dispatch has up to three variants, of which a step's size picks
//! one: a GEMV, a batched GEMV for a few tokens, and a GEMM.

use kiln_base::Result;
use kiln_ir::{Branch, MatMul, Stack, Type, Value};

use super::Lowering;
use super::epilogue::{DeferredStore, EpilogueSupport};
use super::fused::{BRANCH_SUFFIXES, BranchShard, FusedMatMul};
use super::gemv::GemvLinks;
use crate::matrix::{GpuMatrix, RowOrder};
use crate::schedule::{GemvSchedule, MAX_GEMV_TOKENS};

impl Lowering<'_> {
    pub(super) fn matmul(&mut self, op: &MatMul, results: &[Value]) -> Result<()> {
        let (mut branches, mut deferred) = (Vec::new(), Vec::new());
        for (index, &result) in results.iter().enumerate() {
            deferred.extend(self.add_branch_shards(op, index, result, &mut branches)?);
        }
        let dispatches = self.fuse(op, &branches);
        let count = dispatches[0].count();

        // The number of rows in the result selects a variant. Those that no step can reach are left
        // out.
        let max_rows = count.at(self.capacity.step);
        let (single, batched) = match op.stack {
            // Each row reads its own expert, until enough rows share one to be worth sorting.
            Stack::Experts(_) => {
                let experts = branches[0].weights[0].0.weight.stack;
                let rows = (count.factor * MAX_GEMV_TOKENS).max(2 * experts);
                (rows, rows)
            }
            Stack::Single | Stack::Heads => (1, MAX_GEMV_TOKENS),
        };
        let whole = match (&dispatches[..], &branches[..], &deferred[..]) {
            (&[fused], [_], []) if self.graph[results[0]].rows().is_some() => Some(fused),
            _ => None,
        };
        let links = self.links(dispatches[0], whole, results[0], batched.min(max_rows));
        for (tokens, rows) in [(1, 1..=single), (GemvSchedule::BATCH, single + 1..=batched)] {
            if !rows.is_empty() && *rows.start() <= max_rows {
                (dispatches.iter())
                    .for_each(|&fused| self.gemv(fused, &links, tokens, rows.clone()));
            }
        }
        if max_rows > batched {
            (dispatches.iter()).for_each(|&fused| self.gemm(fused, batched));
        }
        self.store_deferred(deferred);
        self.summed_rows = links.sum.map_or(0, |sum| batched / sum.choices);
        self.split_router = links.split;
        Ok(())
    }

    /// Links the GEMVs for up to `rows` rows of the result to their neighbours. Only a matmul that
    /// is one `whole` shard of one branch can do anything for the kernel after it.
    fn links(
        &mut self,
        first: FusedMatMul,
        whole: Option<FusedMatMul>,
        mut result: Value,
        mut rows: usize,
    ) -> GemvLinks {
        let repeats = first.count().factor / self.shape(first.op.x).count.factor;
        let input = self.rounded_input(first.op, first.cols(), rows.div_ceil(repeats));
        let mut links = GemvLinks {
            input,
            ..GemvLinks::default()
        };
        let Some(fused) = whole else { return links };
        let branch = &fused.branches[0];
        let mut bindings = Self::common_bindings(fused.op) + branch.bindings();
        links.split = self.split_router(fused, result);
        links.sum = self.expert_sum(fused, result);
        if let Some(sum) = &links.sum {
            (result, rows) = (sum.result, rows / sum.choices);
            bindings += sum.epilogue.row_operands() + 1;
        }
        if links.split.is_none()
            && branch.epilogue.rope.is_none()
            && fused.op.stack != Stack::Heads
            && bindings < self.target.storage_buffers
        {
            links.output = self.rounded_output(result, rows);
        }
        links
    }

    /// Counts the bindings that all branches share: the input, the parameters, the step's inputs,
    /// and the chosen experts.
    pub(super) fn common_bindings(op: &MatMul) -> usize {
        3 + usize::from(matches!(op.stack, Stack::Experts(_)))
    }

    /// Appends the shards of branch `index`, and returns any part of its epilogue that is deferred.
    fn add_branch_shards(
        &mut self,
        op: &MatMul,
        index: usize,
        result: Value,
        branches: &mut Vec<BranchShard>,
    ) -> Result<Option<DeferredStore>> {
        let Branch { weights, epilogue } = &op.branches[index];
        // A thread has four values of the result, which must be whole RoPE pairs and whole words of
        // a KV cache.
        let can_rotate = epilogue.rope.is_none_or(|by| {
            by.head.is_multiple_of(4) && self.graph[by.angles].width().is_multiple_of(4)
        });
        let can_store = !matches!(self.graph[result], Type::Cache { dim, .. } if dim % 2 == 1);
        let support = EpilogueSupport {
            branch: index,
            bindings: Self::common_bindings(op) + weights.len() + 1,
            can_fuse_store: can_rotate && can_store,
        };
        let (lowered, rest) = self.lower_epilogue(epilogue, result, support);
        let order = match lowered.rope {
            Some(rope) if rope.is_neox => RowOrder::Halves {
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
            let stored =
                |matrix: &GpuMatrix| (matrix.clone(), self.buffers.weights(matrix, &shard));
            branches.push(BranchShard {
                weights: matrices.iter().map(stored).collect(),
                shard,
                epilogue: lowered.clone(),
            });
        }
        Ok(rest)
    }

    fn fuse<'p>(&self, op: &'p MatMul, mut branches: &'p [BranchShard]) -> Vec<FusedMatMul<'p>> {
        let mut dispatches = Vec::new();
        while let [first, rest @ ..] = branches {
            let mut bindings = Self::common_bindings(op) + first.bindings();
            let joins = |branch: &&BranchShard| {
                bindings += branch.bindings();
                bindings <= self.target.storage_buffers
                    && branch.weights.len() == first.weights.len()
                    && branch.shard.matrices == first.shard.matrices
            };
            let len = 1 + rest
                .iter()
                .take(BRANCH_SUFFIXES.len() - 1)
                .take_while(joins)
                .count();
            dispatches.push(FusedMatMul {
                op,
                branches: &branches[..len],
            });
            branches = &branches[len..];
        }
        dispatches
    }
}
