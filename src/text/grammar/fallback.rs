//! The last resort for a lenient schema that takes llguidance over one of its limits: a definition
//! is replaced by a wider one.
//!
//! The wider definition is named in a comment, so a grammar that works pays nothing for it.

use kiln_base::Result;

use super::schema::warn_once;

const MARK: &str = " // or else ";
/// How many rejected definitions are searched for one by one. After that, all later ones are
/// widened.
const MAX_SEARCHES: usize = 3;

/// What is given up.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Level {
    /// The terminal of a string loses its pattern and its length.
    String,
    /// The rule of a whole schema lets any value through.
    Schema,
}

/// The body of a definition that is `exact` if possible, and otherwise `wider`. Both are names.
pub fn annotated(exact: &str, wider: &str, subject: &str) -> String {
    format!("{exact}{MARK}{wider} {subject}")
}

impl Level {
    const ALL: [Self; 2] = [Self::String, Self::Schema];

    /// Returns the name, the wider definition and the subject of a line that [`annotated`] wrote.
    fn parse(self, line: &str) -> Option<[&str; 3]> {
        let (definition, comment) = line.split_once(MARK)?;
        let ((name, exact), (wider, subject)) =
            (definition.split_once(": ")?, comment.split_once(' ')?);
        // In any other line, the mark can only be part of a literal.
        let is_annotated = exact.bytes().all(|it| it.is_ascii_alphanumeric());
        let is_terminal = name.starts_with(char::is_uppercase);
        (is_annotated && is_terminal == (self == Self::String)).then_some([name, wider, subject])
    }

    fn subjects(self, source: &str) -> Vec<&str> {
        (source.lines().filter_map(|line| Some(self.parse(line)?[2]))).collect()
    }

    /// Widens the definitions of this level that are chosen by their index.
    fn widen(self, source: &str, is_chosen: impl Fn(usize) -> bool) -> String {
        let (mut widened, mut indices) = (String::new(), 0..);
        for line in source.lines() {
            match (self.parse(line)).filter(|_| indices.next().is_some_and(&is_chosen)) {
                Some([name, wider, _]) => widened.extend([name, ": ", wider, "\n"]),
                None => widened.extend([line, "\n"]),
            }
        }
        widened
    }

    /// Compiles `source` with as few definitions widened as a bisection finds. Returns `None` if it
    /// does not help to widen them all.
    fn bisect<T>(self, source: &str, compile: impl Fn(String) -> Result<T>) -> Option<T> {
        let subjects = Some(self.subjects(source)).filter(|it| !it.is_empty())?;
        // This keeps the first `kept` definitions, apart from the `rejected` ones.
        let attempt = |kept: usize, rejected: &[usize]| {
            compile(self.widen(source, |index| index >= kept || rejected.contains(&index))).ok()
        };
        let (mut best, mut kept, mut rejected) = (attempt(0, &[])?, 0, Vec::new());
        while kept < subjects.len() && rejected.len() < MAX_SEARCHES {
            let mut failing = subjects.len();
            while kept + 1 < failing {
                let middle = kept.midpoint(failing);
                match attempt(middle, &rejected) {
                    Some(compiled) => (best, kept) = (compiled, middle),
                    None => failing = middle,
                }
            }
            rejected.push(kept);
            kept += 1;
            if kept < subjects.len()
                && let Some(compiled) = attempt(subjects.len(), &rejected)
            {
                (best, kept) = (compiled, subjects.len());
            }
        }
        for index in rejected.into_iter().chain(kept..subjects.len()) {
            let subject = subjects[index];
            warn_once(&format!(
                "the schema of {subject} makes the grammar too complex, so it is not enforced"
            ));
        }
        Some(best)
    }
}

/// Compiles `source`, or else the narrowest widening of it that is found to compile.
pub fn compile<T>(source: &str, compile: impl Fn(String) -> Result<T>) -> Result<T> {
    compile(source.into()).or_else(|error| {
        let mut levels = Level::ALL.into_iter();
        (levels.find_map(|level| level.bisect(source, &compile))).ok_or(error)
    })
}

pub fn can_widen(source: &str) -> bool {
    source.contains(MARK)
}

/// Gives up the next level of a grammar that failed in the middle of a reply. There is no telling
/// which definition was at fault, so all are widened.
pub fn widen(source: &str) -> Option<String> {
    let level = (Level::ALL.into_iter()).find(|level| !level.subjects(source).is_empty())?;
    let lost = match level {
        Level::String => "the patterns and lengths of its strings are",
        Level::Schema => "it is",
    };
    tracing::warn!(
        "a schema is too complex to follow, so {lost} not enforced in the rest of a reply"
    );
    Some(level.widen(source, |_| true))
}

#[cfg(test)]
mod tests {
    use kiln_base::Error;

    use super::*;

    /// Returns which of 20 rules stay exact, if the compiler rejects those that are `bad`.
    fn kept(bad: &[usize]) -> Vec<usize> {
        let rule = |n| format!("r{n}: {}\n", annotated(&format!("e{n}"), "any", "a tool"));
        let has = |source: &str, n: &usize| source.contains(&format!(": e{n} "));
        let picky = |source: String| match bad.iter().any(|n| has(&source, n)) {
            true => Err(Error::Input("too complex".into())),
            false => Ok(source),
        };
        let source = compile(&String::from_iter((0..20).map(rule)), picky).unwrap();
        (0..20).filter(|n| has(&source, n)).collect()
    }

    #[test]
    fn only_the_rejected_rules_are_widened_until_the_searches_run_out() {
        for bad in [&[][..], &[0], &[19], &[3, 4, 11]] {
            assert_eq!(
                kept(bad),
                Vec::from_iter((0..20).filter(|n| !bad.contains(n)))
            );
        }
        assert_eq!(kept(&[1, 2, 4, 9]), [0, 3]);
    }
}
