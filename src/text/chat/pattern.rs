//! The markers of a reply's format, as patterns that can be matched while the reply arrives.
//!
//! | In a pattern | Matches | Is written as |
//! |---|---|---|
//! | a space or a line break | optional blank space | itself |
//! | `~` | optional blank space | nothing |
//! | `¶` | one line break | a line break |
//! | `#` | an id or a number | the call's number |
//! | `^` | nothing: past it, the text has to be a call | nothing |
//! | a control token's spelling | that token, and not its spelling as text | itself |

use crate::Tokenizer;
use crate::tokenizer::Piece;

/// The most characters that a run of whitespace, or an id, may have.
pub const LONGEST_RUN: usize = 24;

/// One element of a reply: a character or a control token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    Char(char),
    Control(u32),
}

impl Unit {
    pub fn as_char(self) -> Option<char> {
        match self {
            Self::Char(letter) => Some(letter),
            Self::Control(_) => None,
        }
    }
}

/// The match cannot be decided until more of the reply arrives.
pub struct More;

pub type Scan<T> = Result<Option<T>, More>;

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub units: &'a [Unit],
    /// Whether the reply has ended.
    pub is_final: bool,
}

impl Input<'_> {
    pub fn get(self, index: usize) -> Scan<Unit> {
        match self.units.get(index) {
            None if !self.is_final => Err(More),
            unit => Ok(unit.copied()),
        }
    }

    pub fn letter(self, index: usize) -> Scan<char> {
        Ok(self.get(index)?.and_then(Unit::as_char))
    }

    pub fn after(self, count: usize) -> Self {
        let units = &self.units[count..];
        Self { units, ..self }
    }

    pub fn text(self, count: usize) -> String {
        (self.units[..count].iter().filter_map(|unit| unit.as_char())).collect()
    }

    fn run(self, belongs: fn(char) -> bool) -> Result<usize, More> {
        let mut length = 0;
        while length < LONGEST_RUN && self.letter(length)?.is_some_and(belongs) {
            length += 1;
        }
        Ok(length)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atom {
    Exactly(Unit),
    Blank,
    Id,
    Commit,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pattern(pub Vec<Atom>);

impl Pattern {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Self {
        let atom = |letter| match letter {
            ' ' | '\n' | '~' => Atom::Blank,
            '¶' => Atom::Exactly(Unit::Char('\n')),
            '#' => Atom::Id,
            '^' => Atom::Commit,
            _ => Atom::Exactly(Unit::Char(letter)),
        };
        let mut atoms = Vec::new();
        for piece in tokenizer.split_at_control(source.as_bytes()) {
            match piece {
                Piece::Token(id) => atoms.push(Atom::Exactly(Unit::Control(id))),
                Piece::Text(text) => atoms.extend(String::from_utf8_lossy(text).chars().map(atom)),
            }
        }
        atoms.dedup_by(|a, b| (*a, *b) == (Atom::Blank, Atom::Blank));
        Self(atoms)
    }

    pub fn literal(text: &str) -> Self {
        Self(text.chars().map(Unit::Char).map(Atom::Exactly).collect())
    }

    pub fn then(&self, next: &Self) -> Self {
        Self([&self.0[..], &next.0].concat())
    }

    /// The length of a match at the start of `input`.
    pub fn at(&self, input: Input) -> Scan<usize> {
        let mut length = 0;
        for atom in &self.0 {
            let rest = input.after(length);
            length += match atom {
                Atom::Exactly(unit) if rest.get(0)? == Some(*unit) => 1,
                Atom::Exactly(_) => return Ok(None),
                Atom::Blank => rest.run(|letter| matches!(letter, ' ' | '\n' | '\t'))?,
                Atom::Id => rest.run(|c| c.is_ascii_alphanumeric() || c == '_' || c == '-')?,
                Atom::Commit => 0,
            };
        }
        Ok(Some(length))
    }
}

/// The alternative patterns of one marker.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Marker(pub Vec<Pattern>);

impl Marker {
    pub fn new(sources: &[&str], tokenizer: &Tokenizer) -> Self {
        Self((sources.iter().map(|source| Pattern::new(source, tokenizer))).collect())
    }

    /// Builds a marker that also matches the whitespace before it.
    pub fn spaced(sources: &[&str], tokenizer: &Tokenizer) -> Self {
        let spaced = |source| Pattern::new(&format!("~{source}"), tokenizer);
        Self(sources.iter().map(spaced).collect())
    }

    /// The length of the longest match at the start of `input`.
    pub fn at(&self, input: Input) -> Scan<usize> {
        (self.0.iter()).try_fold(None, |longest, pattern| Ok(longest.max(pattern.at(input)?)))
    }
}

/// Spells a marker as a model would write it, in the call with this number.
pub fn written(sources: &[&str], number: usize) -> String {
    let source = sources.first().copied().unwrap_or_default();
    (source.replace(['~', '^'], "").replace('¶', "\n")).replace('#', &number.to_string())
}
