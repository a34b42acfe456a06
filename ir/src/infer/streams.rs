//! The typing rules of the operations on streams.

use super::{Typed, TypingRules, divides, floats};
use crate::*;

impl TypingRules<'_> {
    pub(super) fn mix(&self, op: &Mix) -> Typed<Type> {
        let (x, inputs, outputs) = (self.floats(op.x)?, op.inputs, op.outputs);
        require!(
            divides(inputs, x.width) && inputs.max(outputs) <= Mix::MAX_STREAMS && outputs > 0,
            "cannot make {outputs} streams of {inputs} in {}",
            Type::Rows(x)
        );
        let matrices = Type::Rows(floats(x.count, inputs * outputs));
        (op.weights.iter()).try_for_each(|&weights| self.exactly(weights, matrices))?;
        let mixed = floats(x.count, x.width / inputs * outputs);
        self.epilogue(&op.epilogue, mixed, 1)
    }

    pub(super) fn sinkhorn(&self, op: &Sinkhorn) -> Typed<Type> {
        let (x, streams) = (self.floats(op.x)?, op.streams);
        require!(
            streams <= Sinkhorn::MAX_STREAMS && streams * streams == x.width,
            "{} numbers are no matrix of {streams} streams, or those are too many",
            x.width
        );
        require!(
            (1..=Sinkhorn::MAX_ITERATIONS).contains(&op.iterations)
                && op.eps >= 0.0
                && op.eps.is_finite(),
            "the iterations or the epsilon are impossible"
        );
        Ok(Type::Rows(x))
    }

    pub(super) fn mean(&self, op: &Mean) -> Typed<Type> {
        let (x, group) = (self.floats(op.x)?, op.group);
        require!(
            divides(group, x.width),
            "{group} does not divide {}",
            x.width
        );
        Ok(Type::Rows(floats(x.count, x.width / group)))
    }
}
