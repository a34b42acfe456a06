//! The typing rules of pooling, indexers and sparse attention.

use super::{Typed, TypingRules, divides, floats};
use crate::*;

/// The most query heads, for each of which a kernel holds many scores.
const MAX_HEADS: usize = 1024;

fn block(size: usize) -> Typed<()> {
    require!(
        (1..=Indexer::MAX_BLOCK).contains(&size),
        "a block of {size} is impossible"
    );
    Ok(())
}

impl TypingRules<'_> {
    pub(super) fn pool(&self, op: &Pool) -> Typed<Vec<Type>> {
        let (width, parts) = (self.per_token(op.x)?, 1 + usize::from(op.overlaps));
        block(op.block)?;
        require!(divides(parts, width), "{width} columns have no halves");
        (op.gates.iter()).try_for_each(|&gates| self.exactly(gates, self.0[op.x]))?;
        (op.bias.iter()).try_for_each(|&bias| self.vector(bias, op.block * width))?;
        self.exactly(op.slot, Type::Slot(Pool::COLUMN_STATE * width))?;
        let rows = Type::Rows(floats(Dim::TOKENS, width / parts));
        Ok(vec![rows, self.0[op.slot]])
    }

    pub(super) fn indexer(&self, op: &Indexer) -> Typed<Type> {
        let Type::Cache {
            heads: 1,
            dim,
            window: Window::All,
        } = self.0[op.keys]
        else {
            return self.mismatch(op.keys, "a cache with one head and no window");
        };
        block(op.block)?;
        let width = self.per_token(op.q)?;
        require!(
            divides(dim, width) && width / dim <= MAX_HEADS,
            "{width} is no multiple of {dim}, or too large a one"
        );
        let (heads, stride) = (width / dim, self.0.cache_stride(op.keys));
        let fits = match op.scoring {
            Scoring::Lightning => divides(stride, op.block),
            Scoring::BlockMax => stride == 1 && op.weights.is_none(),
        };
        require!(fits, "its scoring does not fit its cache or its weights");
        let per_head = Type::Rows(floats(Dim::TOKENS, heads));
        (op.weights.iter()).try_for_each(|&weights| self.exactly(weights, per_head))?;
        require!(op.local <= op.top, "it has more local blocks than picks");
        Ok(Type::Rows(Rows {
            dtype: Dtype::U32,
            ..floats(Dim::TOKENS, op.lists(heads).saturating_mul(op.top))
        }))
    }

    pub(super) fn sparse_attention(&self, op: &SparseAttention) -> Typed<Type> {
        require!(
            (1..=SparseAttention::MAX_SETS).contains(&op.sets.len()),
            "it has {} sets of keys",
            op.sets.len()
        );
        let mut shapes = Vec::new();
        for set in &op.sets {
            let (heads, dim, window) = self.keys_and_values(set.keys, set.values, op.value_dim)?;
            self.key_set(set, heads, window)?;
            shapes.push((heads, dim));
        }
        require!(
            shapes.iter().all(|shape| *shape == shapes[0]),
            "its sets of keys have different heads"
        );
        require!(op.scale.is_normal(), "the scale is impossible");
        let heads = self.per_token(op.q)? / shapes[0].1;
        require!(heads <= MAX_HEADS, "{heads} heads are too many");
        self.attended(op.q, shapes[0], op.value_dim, op.sinks)
    }

    fn key_set(&self, set: &KeySet, heads: usize, window: Window) -> Typed<()> {
        block(set.block)?;
        let every = match set.whole_blocks || set.tail {
            true => 1,
            false => set.block,
        };
        let is_kept = |cache| divides(self.0.cache_stride(cache), every);
        require!(
            is_kept(set.keys) && is_kept(set.values),
            "a cache does not keep the positions that it reads"
        );
        let Some(picks) = set.picks else {
            require!(
                !set.whole_blocks && !set.tail,
                "only picks have whole blocks or a tail"
            );
            return Ok(());
        };
        let lists = |indexer: &Indexer| self.0[picks].width() / indexer.top;
        let fits = matches!(self.0.op_of(picks), Op::Indexer(indexer)
            if indexer.block == set.block && [1, heads].contains(&lists(indexer)));
        require!(
            fits && window == Window::All,
            "%{} is no choice of blocks of {} for {heads} heads without a window",
            picks.0,
            set.block
        );
        Ok(())
    }
}
