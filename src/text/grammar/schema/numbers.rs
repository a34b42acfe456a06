//! The keywords for numbers. llguidance builds the regular expression of a range.

use std::panic::AssertUnwindSafe;

use llguidance::api::{GrammarInit, ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use serde_json::{Map, Value, json};

use super::bounds::{self, LARGEST, SIDES};
use super::number_spellings;
use super::reader::{Conjunction, Reader};
use crate::grammar::lark::Lark;

/// llguidance keeps a remainder in 32 bits, and multiplies it by powers of ten.
const MAX_MULTIPLE_DIGITS: usize = 9;
/// What it costs, in the reader's fuel, to have llguidance try a range.
const TRIAL_FUEL: usize = 100;

#[derive(Clone, Default)]
pub struct NumberSchema {
    is_integer: bool,
    /// `minimum`, `maximum` and their exclusive forms, each as a number.
    bounds: Map<String, Value>,
    multiples: Vec<Value>,
}

impl NumberSchema {
    pub fn is_bounded(&self) -> bool {
        !self.bounds.is_empty() || !self.multiples.is_empty()
    }

    pub fn has_multiples(&self) -> bool {
        !self.multiples.is_empty()
    }

    pub fn fits(&self, number: f64) -> bool {
        let gap = |key, inward| Some((number - self.bounds.get(key)?.as_f64()?) * inward);
        self.is_multiple(number)
            && SIDES.iter().all(|side| {
                gap(side.inclusive, side.inward).is_none_or(|gap: f64| gap >= 0.0)
                    && gap(side.exclusive, side.inward).is_none_or(|gap| gap > 0.0)
            })
    }

    fn is_multiple(&self, number: f64) -> bool {
        let divides = |step: &Value| {
            let quotient = number / step.as_f64().unwrap_or(1.0);
            (quotient - quotient.round()).abs() <= 4.0 * f64::EPSILON * quotient.abs()
        };
        (!self.is_integer || number.fract() == 0.0) && self.multiples.iter().all(divides)
    }

    /// Whether every number of this range is less than every number of `other`.
    pub fn is_below(&self, other: &Self) -> bool {
        let top = SIDES[1].bounds(&self.bounds).fold(f64::INFINITY, f64::min);
        let bottom = SIDES[0]
            .bounds(&other.bounds)
            .fold(f64::NEG_INFINITY, f64::max);
        top < bottom || top == bottom && !(self.fits(top) && other.fits(top))
    }

    /// A Lark expression for the numbers. It is a terminal unless the schema is bounded.
    pub fn expression(&self) -> String {
        match (self.is_bounded(), self.is_integer) {
            (true, _) => format!("%json {}", self.for_llguidance()),
            (false, true) => "/-?(0|[1-9][0-9]*)/".into(),
            (false, false) => r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/".into(),
        }
    }

    /// Does what [`Self::expression`] does, for a model that spells a number as it likes. The
    /// expression is a terminal unless the schema has multiples.
    pub fn in_any_spelling(&self, lark: &mut Lark) -> String {
        let mut range = number_spellings::unbounded(lark, self.is_integer);
        for side in SIDES {
            for (key, is_inclusive) in [(side.inclusive, true), (side.exclusive, false)] {
                if let Some(bound) = self.bounds.get(key) {
                    let term = number_spellings::within(lark, side, bound, is_inclusive);
                    range += &format!(" & {term}");
                }
            }
        }
        if !self.has_multiples() {
            return lark.terminal(&range);
        }
        let mut plain = self.clone();
        bounds::drop_large(&mut plain.bounds);
        plain.is_integer |=
            (self.multiples.iter()).any(|it| it.as_f64().is_some_and(|n| n.fract() == 0.0));
        let mut expression = lark.shared_rule(&plain.expression());
        if plain.is_integer {
            expression += r" /\.0+/?";
        }
        let most = MAX_MULTIPLE_DIGITS as i32;
        if let Some(power) = (-most..=most).find(|&it| self.is_multiple(10f64.powi(it))) {
            let round = number_spellings::multiples_of_power(power);
            expression += &format!(" | {}", lark.terminal(&format!("{range} & {round}")));
        }
        expression
    }

    fn for_llguidance(&self) -> Value {
        let mut keywords = self.bounds.clone();
        bounds::narrow(&mut keywords, self.is_integer);
        bounds::step_inside(&mut keywords);
        let mut schema = Value::from(keywords);
        schema["type"] = if self.is_integer { "integer" } else { "number" }.into();
        if !self.multiples.is_empty() {
            schema["allOf"] = (self.multiples.iter().map(|it| json!({"multipleOf": it}))).collect();
        }
        schema["x-guidance"] = json!({"whitespace_flexible": false});
        schema
    }

    /// Whether the range is of the usual kind, which is sure to compile and to have members.
    fn is_simple(&self) -> bool {
        let is_whole = |bound: &Value| bound.as_f64().is_some_and(|n| n.fract() == 0.0);
        let is_inside =
            |n: f64| n.abs() < 1e14 && [n - 1.0, n, n + 1.0].iter().any(|&n| self.fits(n));
        let ends = self.bounds.values().filter_map(Value::as_f64);
        self.multiples.is_empty()
            && self.bounds.values().all(is_whole)
            && ends.chain([0.0]).any(is_inside)
    }

    /// Whether no number fits, or `None` if llguidance cannot follow the keywords.
    fn is_empty(&self) -> Option<bool> {
        let grammar = TopLevelGrammar::from_json_schema(self.for_llguidance());
        let mut limits = ParserLimits::default();
        let trial = catch_unwind(AssertUnwindSafe(|| {
            let (_, lexemes) =
                GrammarInit::Serialized(grammar).to_internal(None, limits.clone())?;
            lexemes.to_regex_vec(&mut limits).map(drop)
        }));
        match trial {
            Ok(()) => Some(false),
            Err(error) => error.to_string().contains("Unsatisfiable").then_some(true),
        }
    }
}

impl<'a> Reader<'a> {
    pub fn number(&mut self, all: &Conjunction<'a>, is_integer: bool) -> Option<NumberSchema> {
        let mut number = NumberSchema {
            is_integer,
            ..NumberSchema::default()
        };
        let bounds = self.read_bounds(all, &mut number.bounds);
        let mut multiples = Vec::new();
        for value in all.values("multipleOf") {
            let digits = |step: f64| {
                step.to_string()
                    .trim_start_matches('0')
                    .replace('.', "")
                    .len()
            };
            match value.as_f64().filter(|&step| step > 0.0) {
                Some(step) if step.fract() != 0.0 && digits(step) > MAX_MULTIPLE_DIGITS => {
                    self.omit(value, "this has too many digits");
                }
                Some(_) => multiples.push(value),
                None => self.omit(value, "this must be a number above 0"),
            }
        }
        number.multiples = multiples.iter().copied().cloned().collect();
        // The multiples go first, so that the range is kept if it can be.
        for culprits in [multiples, bounds] {
            if number.is_simple() || !self.spend(TRIAL_FUEL) {
                return Some(number);
            } else if culprits.is_empty() {
                continue;
            }
            match number.is_empty() {
                Some(false) => return Some(number),
                Some(true) if !self.is_relaxed => return None,
                Some(true) => culprits.iter().for_each(|at| _ = self.relaxes(at)),
                None => {
                    self.spend(50 * TRIAL_FUEL);
                    (culprits.iter()).for_each(|at| self.omit(at, "this has too many digits"));
                }
            }
            number.multiples.clear();
        }
        number.bounds.clear();
        Some(number)
    }

    /// Puts the tightest bound of each kind into `tightest`, and returns all that were valid.
    fn read_bounds(
        &mut self,
        all: &Conjunction<'a>,
        tightest: &mut Map<String, Value>,
    ) -> Vec<&'a Value> {
        let mut valid = Vec::new();
        for (&schema, side) in all
            .schemas
            .iter()
            .flat_map(|it| SIDES.map(|side| (it, side)))
        {
            // In draft 4, the exclusive keyword is a flag on the inclusive bound.
            let flag = schema[side.exclusive].as_bool();
            for key in [side.inclusive, side.exclusive] {
                let Some(value) = schema
                    .get(key)
                    .filter(|_| flag.is_none() || key == side.inclusive)
                else {
                    continue;
                };
                let Some(bound) = value.as_f64().filter(|n| n * side.inward <= LARGEST) else {
                    self.omit(value, "this must be a number within ±9e18");
                    continue;
                };
                let key = if flag == Some(true) {
                    side.exclusive
                } else {
                    key
                };
                let known = tightest.get(key).and_then(Value::as_f64);
                if known.is_none_or(|known| (bound - known) * side.inward > 0.0) {
                    tightest.insert(key.into(), value.clone());
                }
                valid.push(value);
            }
        }
        valid
    }
}
