//! Checks a template's source, and rewrites what minijinja would read differently from Jinja2.

use std::ops::Range;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use super::namespace::INNER_ACCESSOR;

/// Fuel does not cover compiling, which takes quadratic time in the length of an expression.
const MAX_TOKENS: usize = 1 << 16;
/// The items of a list or a dictionary do not count, since they add no depth.
const MAX_OPERATORS_IN_A_TAG: usize = 1 << 10;

/// Returns the rewritten source. The error names the limit that `source` exceeds.
pub fn prepare(source: &str) -> Result<String, &'static str> {
    if source.len() > super::MAX_SOURCE_BYTES {
        return Err("it is longer than 1 MiB");
    }
    let source = source.replace("\r\n", "\n");
    let (mut tokens, mut operators) = (Vec::new(), 0);
    // The compiler will meet any syntax error again, and report it.
    for (token, span) in tokenize(&source, false, SyntaxConfig::default()).map_while(Result::ok) {
        if starts_tag(&token) {
            operators = 0;
        }
        operators += usize::from(!is_data(&token));
        if tokens.len() >= MAX_TOKENS || operators > MAX_OPERATORS_IN_A_TAG {
            return Err("it has too many expressions, or too long a one");
        }
        tokens.push((token, span.start_offset as usize..span.end_offset as usize));
    }
    let (mut rewritten, mut done) = (String::new(), 0);
    let tags = tokens.chunk_by(|_, (next, _)| !starts_tag(next));
    for (place, replacement) in
        tags.flat_map(|tag| list_edit(&source, tag).map_or_else(|| edits(tag), |edit| vec![edit]))
    {
        rewritten += &source[done..place.start];
        rewritten += &replacement;
        done = place.end;
    }
    Ok(rewritten + &source[done..])
}

fn starts_tag(token: &Token) -> bool {
    matches!(
        token,
        Token::BlockStart | Token::VariableStart | Token::TemplateData(_)
    )
}

fn is_data(token: &Token) -> bool {
    use Token::*;
    matches!(
        token,
        Str(_) | String(_) | Int(_) | Float(_) | Comma | Colon
    )
}

/// Lists cannot be changed, but Kimi K2's templates use one in a namespace as a queue. So a call of
/// `append` or `pop(0)` on such a list becomes an assignment to the namespace.
fn list_edit(source: &str, tag: &[(Token, Range<usize>)]) -> Option<(Range<usize>, String)> {
    use Token::*;
    let [
        (BlockStart, _),
        (Ident("set"), _),
        (Ident(result), start),
        (Assign, _),
        (Ident(owner), _),
        (Dot, _),
        (Ident(list), _),
        (Dot, _),
        (Ident(method), _),
        (ParenOpen, open),
        argument @ ..,
        (ParenClose, close),
        (BlockEnd, _),
    ] = tag
    else {
        return None;
    };
    let (old, new) = (
        format!("{owner}.{list}"),
        format!("{owner}{}{list}", *INNER_ACCESSOR),
    );
    let statements = match (*method, argument) {
        ("append", _) => {
            let item = &source[open.end..close.start];
            format!("{new} = ({old} + [{item}]) | list %}}{{% set {result} = none")
        }
        ("pop", [(Int(0), _)]) => {
            format!("{result} = {old}[0] %}}{{% set {new} = {old}[1:] | list")
        }
        _ => return None,
    };
    Some((start.start..close.end, statements))
}

/// Lists what to replace in one tag, from left to right.
fn edits(tag: &[(Token, Range<usize>)]) -> Vec<(Range<usize>, String)> {
    use Token::*;
    let edits = match tag {
        // This tag marks the assistant's text for training. For inference it is only a scope.
        [(BlockStart, _), (Ident("generation"), at), ..] => vec![(at.clone(), "with")],
        [(BlockStart, _), (Ident("endgeneration"), at), ..] => vec![(at.clone(), "endwith")],
        [(BlockStart, _), (Ident("set"), _), rest @ ..] => {
            let end = rest.iter().position(|(it, _)| matches!(it, Assign | Pipe));
            let targets = rest[..end.map_or(rest.len(), |end| end + 1)].windows(3);
            let last_dots = targets.filter_map(|three| match three {
                [(Dot, at), _, (next, _)] if !matches!(next, Dot) => Some(at.clone()),
                _ => None,
            });
            last_dots.map(|at| (at, INNER_ACCESSOR.as_str())).collect()
        }
        // An expression such as `"text"|safe + a + b` becomes a call, since `+` cannot be
        // redefined.
        [
            (VariableStart, _),
            (Str(_) | String(_), first),
            (Pipe, _),
            (Ident("safe"), _),
            (Plus, _),
            ..,
            (_, last),
            (VariableEnd, _),
        ] if !tag
            .iter()
            .any(|(token, _)| matches!(token, Ident("if" | "or" | "and"))) =>
        {
            let (mut edits, mut depth) = (vec![(first.start..first.start, "markup_sum([")], 0);
            for (token, at) in tag {
                match token {
                    ParenOpen | BracketOpen | BraceOpen => depth += 1,
                    ParenClose | BracketClose | BraceClose => depth -= 1,
                    Plus if depth == 0 => edits.push((at.clone(), ",")),
                    _ => {}
                }
            }
            edits.push((last.end..last.end, "])"));
            edits
        }
        _ => Vec::new(),
    };
    (edits.into_iter().map(|(place, text)| (place, text.into()))).collect()
}
