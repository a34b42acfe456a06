//! Rules for the members of an object or a set, whose size grows only linearly with their number.
//!
//! llguidance's rules can carry a parameter of 64 bits. Here it records which members have been
//! written and how many, where plain rules would need one for every subset.

use super::lark::{Lark, NOTHING, either};

const BITS: usize = 64;
/// The most members that leave enough bits to count them too.
pub const MAX_SET_LEN: usize = 58;

/// An inclusive range of counts.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Count {
    pub min: u64,
    pub max: Option<u64>,
}

impl Count {
    pub fn contains(self, count: usize) -> bool {
        (self.min..=self.max.unwrap_or(u64::MAX)).contains(&(count as u64))
    }

    /// Lowers the maximum to `max`, unless it is lower already.
    pub fn limit(&mut self, max: u64) {
        self.max = Some(self.max.map_or(max, |old| old.min(max)));
    }

    /// The suffix that repeats an expression this often, in Lark or in a regular expression.
    pub fn repeats(self) -> String {
        match (self.min, self.max) {
            (0, None) => "*".into(),
            (min, None) => format!("{{{min},}}"),
            (min, Some(max)) => format!("{{{min},{max}}}"),
        }
    }
}

/// Members as Lark expressions, none of which matches the empty text.
pub struct Members {
    /// The members that may occur once, and whether each must.
    pub listed: Vec<(String, bool)>,
    /// The members that may occur any number of times.
    pub others: Vec<String>,
    /// How many there are in all.
    pub count: Count,
}

impl Members {
    /// Returns the number of required members, and the range for the number of the rest. Counting
    /// only the rest keeps them from taking the place of a required one.
    fn optional_count(&mut self) -> (usize, Count) {
        let required = self.listed.iter().filter(|it| it.1).count();
        let mut min = self.count.min.saturating_sub(required as u64);
        let mut max = (self.count.max).map(|max| max.saturating_sub(required as u64));
        if max == Some(0) {
            self.listed.retain(|it| it.1);
            self.others.clear();
        }
        if self.others.is_empty() {
            let optional = (self.listed.len() - required) as u64;
            (min, max) = (min.min(optional), max.filter(|&max| max < optional));
        }
        (required, Count { min, max })
    }

    /// Returns an expression for the members in any order, with `comma` between them. Those for
    /// which no bit is left may repeat, and the required ones among them are only counted.
    pub fn in_any_order(mut self, lark: &mut Lark, comma: &str) -> String {
        let (required, count) = self.optional_count();
        if self.listed.is_empty() && self.others.is_empty() {
            return NOTHING.into();
        } else if self.listed.is_empty() && count == Count::default() {
            let member = lark.rule(&either(self.others));
            return format!("({member} ({comma} {member})*)?");
        }
        self.listed.sort_by_key(|it| !it.1);

        // From the lowest bit up, the parameter has a bit for each member seen, the tally of the
        // required members without a bit, and the counter of the optional members.
        let counter_start = BITS - width(count.max.unwrap_or(count.min));
        let tally_width = if required > counter_start {
            width(required as u64)
        } else {
            0
        };
        let tally_start = counter_start - tally_width;
        let bits = self.listed.len().min(tally_start);
        let tally = format!("[{tally_start}:{counter_start}]");
        let counter = (counter_start < BITS).then(|| format!("[{counter_start}:{BITS}]"));
        let has_room =
            (counter.as_ref().zip(count.max)).map(|(at, max)| format!("lt({at}, {max})"));

        let (member, rest) = (lark.name(), lark.name());
        let mut options = Vec::new();
        let others = self.others.iter().map(|text| (text, false));
        let all = self.listed.iter().map(|it| (&it.0, it.1)).chain(others);
        for (index, (text, is_required)) in all.enumerate() {
            let is_unseen = (index < bits).then(|| format!("bit_clear({index})"));
            let counter = match is_required {
                true => (index >= bits).then_some(&tally),
                false => counter.as_ref(),
            };
            let body = match (index < bits, counter) {
                (false, None) => format!("{text} {rest}::_"),
                (false, Some(at)) => format!("{text} {rest}::incr({at})"),
                (true, None) => format!("{text} {rest}::set_bit({index})"),
                // A reference changes the parameter in one way only, so two changes take two rules.
                (true, Some(at)) => {
                    let counted = lark.name();
                    lark.define(
                        &format!("{counted}::_ "),
                        &format!("{text} {rest}::incr({at})"),
                    );
                    format!("{counted}::set_bit({index})")
                }
            };
            options.push(when(
                body,
                and(is_unseen, has_room.clone().filter(|_| !is_required)),
            ));
        }
        lark.define(&format!("{member}::_ "), &options.join(" | "));

        let has_required = and(
            (required > 0).then(|| format!("is_ones([0:{}])", required.min(bits))),
            (required > bits).then(|| format!("ge({tally}, {})", required - bits)),
        );
        let has_enough = counter.map(|at| format!("ge({at}, {})", count.min));
        // A comma is allowed only if some member can follow it.
        let can_repeat = !self.others.is_empty() || self.listed.len() > bits;
        let has_unseen = (!can_repeat).then(|| format!("not(is_ones([0:{bits}]))"));
        let has_next = and(has_unseen, has_room).map(|it| match &has_required {
            Some(has_required) => format!("or(not({has_required}), {it})"),
            None => it,
        });
        let end = when(NOTHING.into(), and(has_required, has_enough));
        let next = when(format!("{comma} {member}::_"), has_next);
        lark.define(&format!("{rest}::_ "), &format!("{end} | {next}"));
        match required == 0 && count.min == 0 {
            true => format!("({member}::0x0 | {NOTHING})"),
            false => format!("{member}::0x0"),
        }
    }

    /// Returns an expression for the listed members in their order, the others, and then `close`.
    pub fn in_order(mut self, lark: &mut Lark, comma: &str, close: &str) -> String {
        let (_, count) = self.optional_count();
        // The parameter counts the optional members, if their number matters.
        let is_counted = count != Count::default();
        let [same, more, zero] = if is_counted {
            ["::_ ", "::incr(_)", "::0x0"]
        } else {
            [""; 3]
        };
        let has_room = count.max.map(|max| format!("lt(_, {max})"));
        let at_least = |min: u64| is_counted.then(|| format!("ge(_, {min})"));

        // Each position has a rule for when no member came before it, and one for when some did.
        let commas = ["", comma];
        let mut rules = [lark.name(), lark.name()];
        for (rule, comma) in rules.iter().zip(commas) {
            let other = |it| when(format!("{comma} {it} {}{more}", rules[1]), has_room.clone());
            let end = when(close.into(), at_least(count.min));
            let options = Vec::from_iter(self.others.iter().map(other).chain([end]));
            lark.define(&format!("{rule}{same}"), &options.join(" | "));
        }
        let first_required = self.listed.iter().position(|it| it.1).unwrap_or(usize::MAX);
        let mut still_needed = if self.others.is_empty() { count.min } else { 0 };
        for (index, (text, is_required)) in self.listed.iter().enumerate().rev() {
            let (next, names) = (rules, [lark.name(), lark.name()]);
            for side in usize::from(index > first_required)..=usize::from(index > 0) {
                let taken = format!("{} {text} {}", commas[side], next[1]);
                let body = match is_required {
                    true => taken + same,
                    false => {
                        let skipped = when(format!("{}{same}", next[side]), at_least(still_needed));
                        format!("{} | {skipped}", when(taken + more, has_room.clone()))
                    }
                };
                lark.define(&format!("{}{same}", names[side]), &body);
            }
            still_needed = still_needed.saturating_sub(u64::from(!is_required));
            rules = names;
        }
        format!("{}{zero}", rules[0])
    }
}

/// Returns an expression for use within a member of [`Members::in_any_order`]. It is `usual`, or
/// also `early` until the required member with this index among the required ones has come.
pub fn until_required(lark: &mut Lark, index: usize, early: &str, usual: &str) -> String {
    let name = lark.name() + "::_ ";
    lark.define(&name, &format!("{usual} | {early} %if bit_clear({index})"));
    name
}

/// The number of bits that hold `number`.
fn width(number: u64) -> usize {
    (u64::BITS - number.leading_zeros()) as usize
}

/// Joins two conditions, of which `None` always holds.
fn and(a: Option<String>, b: Option<String>) -> Option<String> {
    match (a, b) {
        (Some(a), Some(b)) => Some(format!("and({a}, {b})")),
        (a, b) => a.or(b),
    }
}

fn when(body: String, condition: Option<String>) -> String {
    match condition {
        Some(condition) => format!("{body} %if {condition}"),
        None => body,
    }
}
