//! Builds Lark source out of patterns.

use super::pattern::{Atom, MAX_KEY_LEN, MAX_RUN, Marker, Pattern, ReplyUnit};
use crate::grammar::escaped;
pub use crate::grammar::lark::{Lark, NOTHING, either};

pub const ANY_TEXT: &str = "/(?s:.*)/";

impl Lark {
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
        Atom::Name => format!(r"[^<\x2f>]{{1,{MAX_KEY_LEN}}}"),
        Atom::Commit | Atom::Exactly(ReplyUnit::Control(_)) => String::new(),
    }));
    match regex.is_empty() {
        true => NOTHING.into(),
        false => format!("/{regex}/"),
    }
}
