//! A grammar can only take `oneOf` as `anyOf`, which is the same if no value fits two alternatives.

use super::normal_form::{ANY, NodeId, Schema, Variant};
use super::reader::Reader;

/// How deep within two objects to look for a property that tells them apart.
const MAX_DEPTH: usize = 32;
const MAX_STEPS: usize = 1 << 23;
/// What it costs, in steps, to look for a text that fits two sets of patterns.
const SEARCH_STEPS: usize = 1 << 15;

impl Reader<'_> {
    pub fn check_overlaps(&mut self) {
        let mut steps = MAX_STEPS;
        for (variants, branches) in self.schema.nodes.iter().zip(&self.branches) {
            let tagged =
                Vec::from_iter(variants.iter().zip(branches).filter(|it| !it.1.is_empty()));
            'node: for (index, (a, ours)) in tagged.iter().enumerate() {
                for (b, theirs) in &tagged[..index] {
                    steps = steps.saturating_sub(ours.len() * theirs.len());
                    let differs = |x: &&(usize, usize)| {
                        steps == 0 || theirs.iter().any(|y| x.0 == y.0 && x.1 != y.1)
                    };
                    if let Some(&(at, _)) = ours.iter().find(differs)
                        && !(self.schema.are_disjoint(a, b, MAX_DEPTH, &mut steps)
                            && self.schema.are_disjoint(b, a, MAX_DEPTH, &mut steps))
                    {
                        let problem =
                            r#""oneOf" needs alternatives that cannot overlap, unlike "anyOf""#;
                        self.omissions.add(at, problem);
                        break 'node;
                    }
                }
            }
        }
    }
}

impl Schema {
    /// Whether it is certain that no value that the grammar writes for `a` fits the schema of `b`.
    fn are_disjoint(&self, a: &Variant, b: &Variant, depth: usize, steps: &mut usize) -> bool {
        *steps = steps.saturating_sub(1);
        match (a, b) {
            _ if *steps == 0 || depth == 0 => false,
            (Variant::Const(value), other) | (other, Variant::Const(value)) => {
                !other.fits_scalar(value)
            }
            (Variant::Number(a), Variant::Number(b)) => a.is_below(b) || b.is_below(a),
            (Variant::String(a), Variant::String(b)) => {
                *steps = steps.saturating_sub(
                    SEARCH_STEPS * usize::from(a.has_patterns() || b.has_patterns()),
                );
                a.and(b).is_empty() == Some(true)
            }
            (Variant::Array(a), Variant::Array(b)) => {
                let least = a.count.min.max(b.count.min) as usize;
                let distinct = least.min(1 + a.prefix.len().max(b.prefix.len()));
                !(a.count.contains(least) && b.count.contains(least))
                    || (0..distinct).any(|at| self.share_none(a.item(at), b.item(at), depth, steps))
            }
            (Variant::Object(a), Variant::Object(b)) => {
                a.required().chain(b.required()).any(|it| {
                    *steps = steps.saturating_sub((a.properties.len() + b.properties.len()) / 8);
                    let is_free = b.is_closed_by_default
                        && b.properties.iter().all(|own| own.name != it.name);
                    let theirs = if is_free { ANY } else { b.value(&it.name) };
                    *steps > 0 && self.share_none(a.value(&it.name), theirs, depth, steps)
                })
            }
            _ => true,
        }
    }

    fn share_none(&self, a: NodeId, b: NodeId, depth: usize, steps: &mut usize) -> bool {
        if a == b || a == ANY || b == ANY {
            return self.is_empty(a) || self.is_empty(b);
        }
        (self.nodes[a].iter())
            .all(|a| (self.nodes[b].iter()).all(|b| self.are_disjoint(a, b, depth - 1, steps)))
    }
}
