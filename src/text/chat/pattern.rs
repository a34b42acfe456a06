//! The markers of a reply's format, as patterns that can be matched while the reply arrives.
//!
//! A pattern's source is text with placeholders. These are Unicode noncharacters, so that a marker
//! that was derived from a template can hold any sign. Kiln's own tables use a readable notation.
//!
//! | Placeholder | In tables | Matches | Is written as |
//! |---|---|---|---|
//! | a space or a line break | itself | optional blank space | itself |
//! | [`BLANK`] | `~` | optional blank space | nothing |
//! | [`LINE_BREAK`] | | one line break | a line break |
//! | [`ID`] | `#` | an id or a number | the call's number |
//! | [`NAME`] | | the name of the tool or the argument, once more | that name |
//! | [`COMMIT`] | `^` | nothing: past it, the text has to be a call | nothing |
//! | a control token's spelling | itself | that token, and not its spelling as text | itself |

use crate::Tokenizer;
use crate::tokenizer::TextOrToken;

/// The most characters that a run of whitespace, or an id, may have.
pub const MAX_RUN: usize = 24;
/// The most characters that an argument's name may have.
pub const MAX_KEY_LEN: usize = 256;

pub const BLANK: char = '\u{FDE0}';
pub const LINE_BREAK: char = '\u{FDE1}';
pub const ID: char = '\u{FDE2}';
pub const NAME: char = '\u{FDE3}';
pub const COMMIT: char = '\u{FDE4}';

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

    /// The length of the blank space at the start.
    pub fn blank(self) -> Result<usize, NeedMoreInput> {
        self.run(MAX_RUN, |letter| matches!(letter, ' ' | '\n' | '\t'))
    }

    fn run(self, most: usize, belongs: fn(char) -> bool) -> Result<usize, NeedMoreInput> {
        let mut length = 0;
        while length < most && self.char_at(length)?.is_some_and(belongs) {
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
    /// Any name, until [`Pattern::with_name`] says which.
    Name,
    Commit,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pattern(pub Vec<Atom>);

impl Pattern {
    pub fn new(source: &str, tokenizer: &Tokenizer) -> Self {
        let atom = |letter| match letter {
            ' ' | '\n' | BLANK => Atom::Whitespace,
            LINE_BREAK => Atom::Exactly(ReplyUnit::Char('\n')),
            ID => Atom::Id,
            NAME => Atom::Name,
            COMMIT => Atom::Commit,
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

    pub fn with_name(&self, name: &str) -> Self {
        let atoms = |atom: &Atom| match atom {
            Atom::Name => Self::literal(name).0,
            other => vec![*other],
        };
        Self(self.0.iter().flat_map(atoms).collect())
    }

    /// The characters and control tokens that every match holds.
    pub fn units(&self) -> impl DoubleEndedIterator<Item = ReplyUnit> {
        self.0.iter().filter_map(|atom| match atom {
            Atom::Exactly(unit) => Some(*unit),
            _ => None,
        })
    }

    /// What every match begins with, after any blank space.
    pub fn first_unit(&self) -> Option<ReplyUnit> {
        let mut atoms = self.0.iter();
        match atoms.find(|atom| !matches!(atom, Atom::Whitespace | Atom::Commit))? {
            Atom::Exactly(unit) => Some(*unit),
            _ => None,
        }
    }

    /// Whether the pattern has no control token.
    pub fn is_text(&self) -> bool {
        self.units().all(|unit| unit.as_char().is_some())
    }

    /// The length of a match at the start of `input`.
    pub fn at(&self, input: ReplyInput) -> PartialMatch<usize> {
        let mut length = 0;
        for atom in &self.0 {
            let rest = input.after(length);
            length += match atom {
                Atom::Exactly(unit) if rest.get(0)? == Some(*unit) => 1,
                Atom::Exactly(_) => return Ok(None),
                Atom::Whitespace => rest.blank()?,
                Atom::Id => rest.run(MAX_RUN, |c| {
                    c.is_ascii_alphanumeric() || c == '_' || c == '-'
                })?,
                Atom::Name => rest.run(MAX_KEY_LEN, |letter| !"</>".contains(letter))?,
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
    pub fn new(sources: &[String], tokenizer: &Tokenizer) -> Self {
        Self((sources.iter().map(|source| Pattern::new(source, tokenizer))).collect())
    }

    /// Builds a marker that also matches the whitespace before it.
    pub fn spaced(sources: &[String], tokenizer: &Tokenizer) -> Self {
        let spaced = |source| Pattern::new(&format!("{BLANK}{source}"), tokenizer);
        Self(sources.iter().map(spaced).collect())
    }

    pub fn with_name(&self, name: &str) -> Self {
        Self(self.0.iter().map(|it| it.with_name(name)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn control_tokens(&self) -> impl Iterator<Item = u32> {
        let atoms = self.0.iter().flat_map(|pattern| &pattern.0);
        atoms.filter_map(|atom| match atom {
            Atom::Exactly(ReplyUnit::Control(id)) => Some(*id),
            _ => None,
        })
    }

    /// The length of the longest match at the start of `input`.
    pub fn at(&self, input: ReplyInput) -> PartialMatch<usize> {
        (self.0.iter()).try_fold(None, |longest, pattern| Ok(longest.max(pattern.at(input)?)))
    }
}

/// Converts the notation of Kiln's tables to a pattern's source.
pub fn from_notation(marker: &str) -> String {
    let placeholder = |letter| match letter {
        '~' => BLANK,
        '#' => ID,
        '^' => COMMIT,
        other => other,
    };
    marker.chars().map(placeholder).collect()
}

pub fn is_placeholder(letter: char) -> bool {
    (BLANK..=COMMIT).contains(&letter)
}

/// Spells a marker as a model would write it, in the call with this number and name.
pub fn written(source: &str, number: usize, name: &str) -> String {
    let text = source
        .replace([BLANK, COMMIT], "")
        .replace(LINE_BREAK, "\n");
    text.replace(ID, &number.to_string()).replace(NAME, name)
}
