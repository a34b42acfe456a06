//! Rewrites the bounds of numbers into ones that llguidance gets right.

use serde_json::{Map, Value};

/// From this magnitude on, an `f64` cannot hold every integer, and llguidance reads all numbers as
/// floats.
pub const INEXACT: f64 = (1u64 << 53) as f64;
/// The largest bound allowed. llguidance spells a bound's whole part as an `i64`.
pub const LARGEST: f64 = 9e18;
const USUAL_LARGEST: f64 = 1e15;

#[derive(Clone, Copy)]
pub struct Side {
    pub inclusive: &'static str,
    pub exclusive: &'static str,
    /// The sign of a step from the bound into the range.
    pub inward: f64,
}

pub const SIDES: [Side; 2] = [
    Side {
        inclusive: "minimum",
        exclusive: "exclusiveMinimum",
        inward: 1.0,
    },
    Side {
        inclusive: "maximum",
        exclusive: "exclusiveMaximum",
        inward: -1.0,
    },
];

impl Side {
    pub fn bounds(self, schema: &Map<String, Value>) -> impl Iterator<Item = f64> {
        let keys = [self.inclusive, self.exclusive].into_iter();
        keys.filter_map(|key| schema.get(key)?.as_f64())
    }

    /// Replaces the exclusive bound by the inclusive `bound`, unless the schema has a tighter one.
    fn include(self, schema: &mut Map<String, Value>, bound: f64) {
        schema.shift_remove(self.exclusive);
        if (self.bounds(schema)).all(|other| (bound - other) * self.inward > 0.0) {
            schema.insert(self.inclusive.into(), bound.into());
        }
    }
}

/// Narrows bounds that are too large for llguidance. Generated schemas often give the limits of a
/// machine type.
pub fn narrow(schema: &mut Map<String, Value>, is_integer: bool) {
    for (side, opposite) in [(SIDES[0], SIDES[1]), (SIDES[1], SIDES[0])] {
        let is_far_out = (opposite.bounds(schema)).any(|n| -n * side.inward > USUAL_LARGEST / 10.0);
        let limit = if is_far_out || is_integer {
            LARGEST
        } else {
            USUAL_LARGEST
        };
        for key in [side.inclusive, side.exclusive] {
            let Some(Value::Number(written)) = schema.get(key) else {
                continue;
            };
            let bound = written.as_f64().unwrap_or_default();
            let is_rounded = written.as_i128().is_some_and(|n| n != bound as i128);
            if -bound * side.inward > limit {
                schema[key] = (-limit * side.inward).into();
            } else if bound.abs() >= INEXACT && (is_rounded || key == side.exclusive) {
                schema[key] = (bound + side.inward * bound.abs() * 2.0 * f64::EPSILON).into();
            }
        }
    }
}

/// Removes the bounds that are too large for llguidance, where no valid number may be refused.
pub fn drop_large(schema: &mut Map<String, Value>) {
    schema.retain(|_, bound| bound.as_f64().is_some_and(|n| n.abs() <= USUAL_LARGEST));
}

/// Moves an exclusive integer bound just inside the range. llguidance wrongly accepts such a bound
/// itself if the opposite one is less than 1 away.
pub fn step_inside(schema: &mut Map<String, Value>) {
    let all = SIDES.iter().flat_map(|side| side.bounds(schema));
    let fractions = Vec::from_iter(all.filter(|bound| bound.fract() != 0.0));
    for side in SIDES {
        let bound = schema.get(side.exclusive);
        let Some(bound) = bound.and_then(Value::as_f64).filter(|n| n.fract() == 0.0) else {
            continue;
        };
        let gaps = fractions.iter().map(|other| (other - bound) * side.inward);
        let gap = gaps.filter(|&gap| gap > 0.0).fold(1.0, f64::min);
        if gap < 1.0 {
            let step = (bound.abs() * 1e-14).max(1e-12).min(gap / 2.0);
            side.include(schema, bound + step * side.inward);
        }
    }
}
