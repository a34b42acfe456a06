//! A GBNF grammar: compiled, and then followed for a few tokens.

use std::path::PathBuf;
use std::sync::{Arc, LazyLock};

use kiln_base::Result;
use kiln_text::sample::{Grammars, Logits, Sampler, Seed, Settings};
use kiln_text::{Grammar, Tokenizer, fixtures};

use super::Reached;

const TOKENS: usize = 6;

static TOKENIZER: LazyLock<Arc<Tokenizer>> =
    LazyLock::new(|| Arc::new(fixtures::with_control(&["<think>", "</think>"])));
static GRAMMARS: LazyLock<Grammars> = LazyLock::new(|| Grammars::new(TOKENIZER.clone()));

pub fn run(settings: u8, source: &[u8], reached: &mut Reached) -> Result<()> {
    let grammar = Grammar::Gbnf(String::from_utf8_lossy(source).into());
    // Most inputs end here, without the cost of the thread that compiling starts.
    grammar.alternatives(&TOKENIZER)?;
    *reached = Reached::Parsed;
    follow(&grammar, settings, reached)
}

/// Compiles a grammar, and draws a few tokens under it.
pub fn follow(grammar: &Grammar, seed: u8, reached: &mut Reached) -> Result<()> {
    let settings = Settings {
        seed: Some(Seed(seed.into())),
        ..Settings::default()
    };
    let mut sampler = Sampler::new(&settings, &TOKENIZER, Some(GRAMMARS.compile(grammar)?))?;
    let (logits, mut history) = (vec![0.0; TOKENIZER.len()], Vec::new());
    while history.len() < TOKENS && !history.last().is_some_and(|&it| TOKENIZER.is_end(it)) {
        let choice = sampler.sample(Logits::All(&logits), &history, history.len())?;
        history.push(choice.expect("a whole row is enough").token);
        *reached = Reached::Used;
    }
    Ok(())
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let grammars = [
        r#"root ::= "yes" | "no" | [A-Z] [a-z]{2,5} "!"?"#,
        r#"root ::= sum "=" [0-9]+
sum ::= term (("+" | "-") term)*
term ::= [1-9] [0-9]{0,3} | "(" sum ")""#,
        r#"root ::= "{" (pair ("," pair)*)? "}"
pair ::= text ":" (text | root | "null") # a comment
text ::= "\"" ([^"\\\x00-\x1f] | "\\" ["\\nt])* "\"""#,
        r#"root ::= ("- " item-1 "\r"? "\n"){1,} |
item-1 ::= [\u3041-\u309f\U0001F980é] . [^\]a-]{2} "\t""#,
        "root ::= <think> !</think>* </think> <[70]> !<[71]> .{3,}",
    ];
    (0..).zip(grammars.map(Vec::from)).collect()
}
