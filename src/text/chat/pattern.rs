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
use crate::tokenizer::TextOrToken;

/// The most characters that a run of whitespace, or an id, may have.
pub const MAX_RUN: usize = 24;

/// One element of a reply: a character or a control token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReplyUnit {
    Char(char),
    Control(u32),
}

impl ReplyUnit {
    pub fn as_char(self) -> Option<char> {
        match self {
            Self::Char(letter) => Some(letter),
            Self::Control(_) => None,
        }
    }
}

/// The match cannot be decided until more of the reply arrives.
pub struct NeedMoreInput;

pub type PartialMatch<T> = Result<Option<T>, NeedMoreInput>;

#[derive(Clone, Copy)]
pub struct ReplyInput<'a> {
    pub units: &'a [ReplyUnit],
    /// Whether the reply has ended.
    pub is_final: bool,
}

impl ReplyInput<'_> {
    pub fn get(self, index: usize) -> PartialMatch<ReplyUnit> {
        match self.units.get(index) {
            None if !self.is_final => Err(NeedMoreInput),
            unit => Ok(unit.copied()),
        }
    }

    pub fn char_at(self, index: usize) -> PartialMatch<char> {
        Ok(self.get(index)?.and_then(ReplyUnit::as_char))
    }

    pub fn after(self, count: usize) -> Self {
        let units = &self.units[count..];
        Self { units, ..self }
    }

    pub fn text(self, count: usize) -> String {
        (self.units[..count].iter().filter_map(|unit| unit.as_char())).collect()
    }

    fn run(self, belongs: fn(char) -> bool) -> Result<usize, NeedMoreInput> {
        let mut length = 0;
        while length < MAX_RUN && self.char_at(length)?.is_some_and(belongs) {
            length += 1;
        }
        Ok(length)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Atom {
    Exactly(ReplyUnit),
    Whitespace,
    Id,
    Commit,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pattern(pub Vec<Atom>);

impl Pattern {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Self {
        let atom = |letter| match letter {
            ' ' | '\n' | '~' => Atom::Whitespace,
            '¶' => Atom::Exactly(ReplyUnit::Char('\n')),
            '#' => Atom::Id,
            '^' => Atom::Commit,
            _ => Atom::Exactly(ReplyUnit::Char(letter)),
        };
        let mut atoms = Vec::new();
        for piece in tokenizer.split_at_control(source.as_bytes()) {
            match piece {
                TextOrToken::Token(id) => atoms.push(Atom::Exactly(ReplyUnit::Control(id))),
                TextOrToken::Text(text) => {
                    atoms.extend(String::from_utf8_lossy(text).chars().map(atom))
                }
            }
        }
        atoms.dedup_by(|a, b| (*a, *b) == (Atom::Whitespace, Atom::Whitespace));
        Self(atoms)
    }

    pub fn literal(text: &str) -> Self {
        Self(
            text.chars()
                .map(ReplyUnit::Char)
                .map(Atom::Exactly)
                .collect(),
        )
    }

    pub fn then(&self, next: &Self) -> Self {
        Self([&self.0[..], &next.0].concat())
    }

    /// The length of a match at the start of `input`.
    pub fn at(&self, input: ReplyInput) -> PartialMatch<usize> {
        let mut length = 0;
        for atom in &self.0 {
            let rest = input.after(length);
            length += match atom {
                Atom::Exactly(unit) if rest.get(0)? == Some(*unit) => 1,
                Atom::Exactly(_) => return Ok(None),
                Atom::Whitespace => rest.run(|letter| matches!(letter, ' ' | '\n' | '\t'))?,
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
    pub fn at(&self, input: ReplyInput) -> PartialMatch<usize> {
        (self.0.iter()).try_fold(None, |longest, pattern| Ok(longest.max(pattern.at(input)?)))
    }
}

/// Spells a marker as a model would write it, in the call with this number.
pub fn written(sources: &[&str], number: usize) -> String {
    let source = sources.first().copied().unwrap_or_default();
    (source.replace(['~', '^'], "").replace('¶', "\n")).replace('#', &number.to_string())
}
