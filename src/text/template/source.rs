//! Checks a template's source, and rewrites what minijinja would read differently from Jinja2.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

const MAX_BYTES: usize = 1 << 20;
/// Fuel does not cover compiling, which takes quadratic time in the length of an expression.
const MAX_TOKENS: usize = 1 << 16;
const MAX_TOKENS_IN_A_TAG: usize = 1 << 10;

/// The error is the limit that `source` breaks.
pub fn prepare(source: &str) -> Result<String, &'static str> {
    if source.len() > MAX_BYTES {
        return Err("it is longer than 1 MiB");
    }
    let source = source.replace("\r\n", "\n");
    let (mut rewritten, mut done) = (String::new(), 0);
    let (mut tag_start, mut in_statement) = (0, false);
    // The compiler will meet any syntax error again, and report it.
    let tokens = tokenize(&source, false, SyntaxConfig::default()).map_while(Result::ok);
    for (index, (token, span)) in tokens.enumerate() {
        match token {
            Token::BlockStart => (tag_start, in_statement) = (index, true),
            Token::VariableStart | Token::TemplateData(_) => {
                (tag_start, in_statement) = (index, false);
            }
            // This tag marks the assistant's text for training. To us it is only a scope.
            Token::Ident(name @ ("generation" | "endgeneration"))
                if in_statement && index == tag_start + 1 =>
            {
                rewritten += &source[done..span.start_offset as usize];
                rewritten += &name.replace("generation", "with");
                done = span.end_offset as usize;
            }
            _ => {}
        }
        if index >= MAX_TOKENS || index - tag_start >= MAX_TOKENS_IN_A_TAG {
            return Err("it has too many expressions, or too long a one");
        }
    }
    Ok(rewritten + &source[done..])
}
