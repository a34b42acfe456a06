//! Takes LaTeX out of a text before it is parsed as Markdown, which would drop its backslashes and
//! read its stars, bars and lone equals signs as markup.

use std::cell::Cell;

use pulldown_cmark::{Event, Tag};

/// A formula's index stands between two of these. Unicode reserves it for a program's own use.
const MARK: char = '\u{fdd0}';
const MAX_FORMULA_BYTES: usize = 4096;
/// Bounds the time spent in looking for closing delimiters, and in converting.
const MAX_OPENINGS: usize = 4096;
/// The opening and closing delimiters, and whether the formula stands on a line of its own.
const DELIMITERS: [(&str, &str, bool); 4] = [
    ("$$", "$$", true),
    (r"\[", r"\]", true),
    (r"\(", r"\)", false),
    ("$", "$", false),
];

pub struct Formula<'a> {
    /// The formula with its delimiters.
    pub source: &'a str,
    pub latex: String,
    pub is_display: bool,
    /// Entities can spell a placeholder, and a reference link repeats its own. Each formula is
    /// given out once, so that neither can multiply it.
    is_used: Cell<bool>,
}

pub enum Piece<'a> {
    Text(&'a str),
    Formula(&'a Formula<'a>),
}

#[derive(Default)]
pub struct Formulas<'a> {
    found: Vec<Formula<'a>>,
    openings: usize,
}

impl<'a> Formulas<'a> {
    /// Returns `text` with a placeholder for each formula outside code.
    pub fn extract(text: &'a str) -> (String, Self) {
        let (mut formulas, mut out, mut done) = (Self::default(), String::new(), 0);
        for (event, range) in super::parser(text).into_offset_iter() {
            let is_code = matches!(event, Event::Code(_) | Event::Start(Tag::CodeBlock(_)));
            if is_code && range.start >= done {
                formulas.scan(&text[done..range.start], &mut out);
                done = range.end;
                out.extend(text[range].chars().map(unmarked));
            }
        }
        formulas.scan(&text[done..], &mut out);
        (out, formulas)
    }

    fn scan(&mut self, mut rest: &'a str, out: &mut String) {
        while let Some(first) = rest.chars().next() {
            let len = if let Some(formula) = self.formula_at(out, rest) {
                let len = formula.source.len();
                out.push_str(&format!("{MARK}{}{MARK}", self.found.len()));
                self.found.push(formula);
                len
            } else if [r"\\", r"\$", "$$"].iter().any(|it| rest.starts_with(it)) {
                out.push_str(&rest[..2]);
                2
            } else {
                out.push(unmarked(first));
                first.len_utf8()
            };
            rest = &rest[len..];
        }
    }

    fn formula_at(&mut self, before: &str, text: &'a str) -> Option<Formula<'a>> {
        let &(open, close, is_display) = DELIMITERS.iter().find(|it| text.starts_with(it.0))?;
        self.openings += 1;
        if self.openings > MAX_OPENINGS {
            return None;
        }
        let window = &text[open.len()..text.floor_char_boundary(MAX_FORMULA_BYTES)];
        let mut ends = window.match_indices(close).map(|(at, _)| at);
        let latex = &window[..ends.find(|&at| !window[..at].ends_with('\\'))?];
        let (source, after) = text.split_at(open.len() + latex.len() + close.len());
        let before =
            &before[before.floor_char_boundary(before.len().saturating_sub(MAX_FORMULA_BYTES))..];
        let lead = before.rsplit('\n').next().unwrap_or_default();
        let margin: &[char] = match lead.trim_start().starts_with('>') {
            true => &[' ', '\t', '\r', '>'],
            false => &[' ', '\t', '\r'],
        };
        let mut lines = Vec::from_iter(latex.split('\n'));
        lines[1..]
            .iter_mut()
            .for_each(|line| *line = line.trim_start_matches(margin));
        let stays_in_its_block = match &lines[1..] {
            [] => true,
            // Delimiters on lines of their own are a fence, as those of code are.
            [.., ""] if lines[0].trim().is_empty() && lead.trim_matches(margin).is_empty() => true,
            [inner @ .., last] => {
                let has_item = lines[1..].iter().any(|line| line.starts_with("- "));
                !inner.contains(&"") && (!has_item || last.is_empty() || lead.is_empty())
            }
        };
        let is_formula = match open {
            // By Pandoc's rule two prices are not a formula. Nor are the units of two columns.
            "$" => {
                let joins_cells = latex.starts_with('|')
                    && latex.matches('|').count() == 1
                    && !latex.contains('\\');
                latex.trim() == latex
                    && lines.len() == 1
                    && !after.starts_with(|c: char| c.is_ascii_digit())
                    && !(latex.starts_with([')', ',']) || latex.ends_with('(') || joins_cells)
            }
            // Markdown escapes a plain bracket in the same way.
            r"\[" => {
                latex.starts_with(char::is_whitespace) || latex.contains(['\\', '^', '_', '='])
            }
            _ => true,
        };
        let formula = Formula {
            source,
            latex: lines.join("\n").trim().into(),
            is_display,
            is_used: Cell::new(false),
        };
        (is_formula && !formula.latex.is_empty() && stays_in_its_block).then_some(formula)
    }

    /// Cuts parsed text at its placeholders.
    pub fn split<'s>(&'s self, text: &'s str) -> impl Iterator<Item = Piece<'s>> {
        text.split(MARK).enumerate().map(|(at, part)| {
            let index = part.parse::<usize>().ok().filter(|_| at % 2 == 1);
            let formula = index.and_then(|index| self.found.get(index));
            let formula = formula.filter(|it| !it.is_used.replace(true));
            formula.map_or(Piece::Text(part), Piece::Formula)
        })
    }

    /// Puts the formulas back as they were written.
    pub fn restore(&self, text: &str) -> String {
        let pieces = self.split(text).map(|piece| match piece {
            Piece::Text(text) => text,
            Piece::Formula(formula) => formula.source,
        });
        pieces.collect()
    }
}

fn unmarked(c: char) -> char {
    match c {
        MARK => char::REPLACEMENT_CHARACTER,
        c => c,
    }
}
