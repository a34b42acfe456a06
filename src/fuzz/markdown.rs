//! A reply, parsed as Markdown with LaTeX for the chat page.

use std::path::PathBuf;

use kiln_base::Result;

use super::Reached;

pub fn run(_: u8, text: &[u8], reached: &mut Reached) -> Result<()> {
    let trees = kiln_server::parse_markdown(&[String::from_utf8_lossy(text).into()]);
    let trees = trees.expect("the parser's thread survives").to_string();
    *reached = match trees.contains(r#"["math","#) {
        true => Reached::Used,
        false => Reached::Parsed,
    };
    Ok(())
}

pub fn seeds(_: &[PathBuf]) -> Vec<(u8, Vec<u8>)> {
    let replies = [
        r"So $x^2 + \frac{a}{b}$ costs $5, and \(\sqrt[3]{y_i}\) is `$code$` &amp; *more*.",
        "Title\n=====\n\n$$\n\\sum_{i=1}^n \\left(\\hat{w}_i\\right)\n$$\n\n    indented $a$\n",
        "| a | b |\n|:-|-:|\n| $|x|$ | [link](http://a/$b$) ![c][d] |\n\n[d]: <e> 'é'",
        "> 1. one\n>    - \\[ \\begin{pmatrix} 1 & 2 \\\\ 3 & \\text{ü} \\end{pmatrix} \\]\n```rs\n<b>\n```",
    ];
    (0..).zip(replies.map(Vec::from)).collect()
}
