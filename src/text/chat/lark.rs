//! Builds Lark source out of patterns.

use super::pattern::{Atom, MAX_RUN, Marker, Pattern, ReplyUnit};
use crate::grammar::escaped;

pub const ANY_TEXT: &str = "/(?s:.*)/";
pub const NOTHING: &str = "\"\"";

#[derive(Default)]
pub struct Lark {
    pub source: String,
    names: usize,
}

impl Lark {
    /// Reserves a name for a rule that is defined later.
    pub fn name(&mut self) -> String {
        self.names += 1;
        format!("r{}", self.names)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        self.source += &format!("{name}: {body}\n");
    }

    pub fn rule(&mut self, body: &str) -> String {
        let name = self.name();
        self.define(&name, body);
        name
    }

    /// Returns an expression for text that matches the terminal `body`, up to the first place where
    /// `pattern` is committed to, and then the rest of the pattern.
    pub fn through(&mut self, body: &str, pattern: &Pattern) -> String {
        let atoms = &pattern.0;
        let ends_lead = |atom: &Atom| *atom == Atom::Commit || control(atom).is_some();
        let end = atoms.iter().position(ends_lead);
        let is_at_token = end.is_some_and(|end| atoms[end] != Atom::Commit);
        let end = end.unwrap_or(atoms.len() - usize::from(atoms.last() == Some(&Atom::Whitespace)));
        let (lead, rest) = (terminal(&atoms[..end]), sequence(&atoms[end..]));

        // A terminal for text never matches a control token, so it stops there by itself. Any other
        // marker needs a lazy match.
        let mut name = self.name();
        match is_at_token {
            true => {
                name.make_ascii_uppercase();
                self.define(&name, &format!("{body} {lead}"));
            }
            false => self.define(&format!("{name}[lazy]"), &format!("{body} {lead}")),
        }
        match (body, &*lead) {
            (NOTHING, NOTHING) => rest,
            _ => format!("{name} {rest}"),
        }
    }

    /// Does what [`Self::through`] does for every spelling of `marker`. Returns `None` if the model
    /// has no such marker.
    pub fn through_any(&mut self, body: &str, marker: &Marker) -> Option<String> {
        let options = Vec::from_iter(marker.0.iter().map(|pattern| self.through(body, pattern)));
        (!options.is_empty()).then(|| either(options))
    }

    /// Returns an expression that allows each item at most once, in any order, with `comma` between
    /// them. The first `required` items must all occur. The rule's parameter has one bit for each
    /// item seen, so items after the 64th may repeat.
    pub fn each_once(&mut self, items: &[String], required: usize, comma: &str) -> String {
        const BITS: usize = 64;
        if items.is_empty() {
            return NOTHING.into();
        }
        let (first, later) = (self.name(), self.name());
        for (name, comma) in [(&first, ""), (&later, comma)] {
            let mut options = vec![match required.min(BITS) {
                0 => NOTHING.into(),
                count => format!("{NOTHING} %if is_ones([0:{count}])"),
            }];
            options.extend(
                items
                    .iter()
                    .enumerate()
                    .map(|(bit, item)| match bit < BITS {
                        true => {
                            format!("{comma} {item} {later}::set_bit({bit}) %if bit_clear({bit})")
                        }
                        false => format!("{comma} {item} {later}::_"),
                    }),
            );
            self.define(&format!("{name}::_ "), &options.join(" | "));
        }
        format!("{first}::0x0")
    }
}

pub fn either(options: impl IntoIterator<Item = String>) -> String {
    format!("({})", Vec::from_iter(options).join(" | "))
}

pub fn any_spelling(marker: &Marker) -> String {
    either(marker.0.iter().map(|pattern| sequence(&pattern.0)))
}

/// Returns an expression for `atoms`. The text between control tokens becomes one terminal, because
/// the lexer cannot backtrack.
pub fn sequence(atoms: &[Atom]) -> String {
    let run = |run: &[Atom]| match control(&run[0]) {
        Some(id) => format!("<[{id}]>"),
        None => terminal(run),
    };
    let runs = atoms.chunk_by(|a, b| control(a).or(control(b)).is_none());
    Vec::from_iter(
        runs.map(run)
            .chain(atoms.is_empty().then(|| NOTHING.into())),
    )
    .join(" ")
}

pub fn control(atom: &Atom) -> Option<u32> {
    match atom {
        Atom::Exactly(ReplyUnit::Control(id)) => Some(*id),
        _ => None,
    }
}

pub fn terminal(atoms: &[Atom]) -> String {
    let regex = String::from_iter(atoms.iter().map(|atom| match atom {
        Atom::Exactly(ReplyUnit::Char(letter)) => escaped(*letter),
        Atom::Whitespace => format!(r"[ \n\t]{{0,{MAX_RUN}}}"),
        Atom::Id => format!("[A-Za-z0-9_-]{{1,{MAX_RUN}}}"),
        Atom::Commit | Atom::Exactly(ReplyUnit::Control(_)) => String::new(),
    }));
    match regex.is_empty() {
        true => NOTHING.into(),
        false => format!("/{regex}/"),
    }
}
