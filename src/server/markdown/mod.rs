//! `/page/markdown`, which parses CommonMark with tables and LaTeX for the chat page.
//!
//! The answer is a tree of elements and never HTML, so no text of a model's can become markup.

mod formulas;
mod mathml;
mod tree;

use axum::Router;
use axum::routing::post;
use pulldown_cmark::{
    Alignment, CodeBlockKind, Event, LinkType, Options, Parser, Tag, TagEnd, TextMergeStream,
};
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::http::{self, ApiError, ApiResult, JsonBody};
use crate::{SharedState, blocking};
use formulas::{Formulas, Piece};
use tree::TreeBuilder;

/// The most text in one request. The page shows a longer message as plain text.
const MAX_BYTES: usize = 1 << 20;
const MAX_TEXTS: usize = 256;
/// The LaTeX parser is recursive. This is ample for the nesting that [`mathml`] lets through.
const STACK_BYTES: usize = 64 << 20;
/// The most elements in one answer, each of which takes up to a kilobyte. Texts past that stay plain.
const MAX_ELEMENTS: usize = 1 << 17;

/// A tree takes far more memory than its text, so few are built at once.
static PARSERS: Semaphore = Semaphore::const_new(2);

pub fn routes() -> Router<SharedState> {
    Router::new().route("/page/markdown", post(render))
}

async fn render(body: JsonBody) -> ApiResult {
    let texts: Vec<String> = body.require("texts")?;
    if texts.len() > MAX_TEXTS || texts.iter().map(String::len).sum::<usize>() > MAX_BYTES {
        let fault = format!("send at most {MAX_TEXTS} texts and {MAX_BYTES} bytes at once");
        return Err(ApiError::invalid("texts", fault));
    }
    let permit = PARSERS.acquire().await;
    let work = move || {
        let _permit = permit;
        parse_all(&texts).map(|trees| http::json(Value::from_iter([("trees", trees)])))
    };
    let response = blocking(work).await?;
    response.ok_or_else(|| ApiError::internal("cannot parse the text; try again"))
}

/// Returns `None` if the parser's thread cannot start, or panics.
pub fn parse_all(texts: &[String]) -> Option<Value> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(STACK_BYTES);
        let work = || {
            let mut room = MAX_ELEMENTS;
            texts.iter().map(|text| parse(text, &mut room)).collect()
        };
        thread.spawn_scoped(scope, work).ok()?.join().ok()
    })
}

/// The parser fills up a table's short rows, so a few bytes could become millions of cells. It gets
/// tables only if there are about as many bytes as there can be cells.
fn parser(text: &str) -> Parser<'_> {
    let (mut cells, mut columns) = (0, 0);
    for line in text.lines() {
        if line.is_empty() {
            columns = 0;
        }
        columns = columns.max(line.matches('|').count());
        cells += columns * line.split('\r').count();
    }
    let mut options = Options::ENABLE_STRIKETHROUGH;
    options.set(Options::ENABLE_TABLES, cells <= text.len() + 256);
    Parser::new_ext(text, options)
}

/// Takes the tree's elements out of `room`.
fn parse(source: &str, room: &mut usize) -> Value {
    let (text, formulas) = Formulas::extract(source);
    let mut tree = TreeBuilder::default();
    let mut table = TablePosition::default();
    let mut is_verbatim = false;
    for event in TextMergeStream::new(parser(&text)) {
        if tree.elements() >= *room {
            *room = 0;
            return json!([["p", {}, [source]]]);
        }
        match event {
            Event::Start(tag) => {
                is_verbatim = matches!(tag, Tag::CodeBlock(_));
                let (name, attributes) = element(tag, &mut table, &formulas);
                tree.open(name, attributes);
            }
            Event::End(tag) => {
                is_verbatim = false;
                table.is_head &= tag != TagEnd::TableHead;
                tree.close();
            }
            Event::Text(text) if is_verbatim => tree.text(&formulas.restore(&text)),
            // HTML is shown as it was written.
            Event::Text(text) | Event::Html(text) | Event::InlineHtml(text) => {
                for piece in formulas.split(&text) {
                    match piece {
                        Piece::Text(text) => tree.text(text),
                        Piece::Formula(formula) => mathml::append(&mut tree, formula),
                    }
                }
            }
            Event::Code(text) => tree.leaf("code", &formulas.restore(&text)),
            Event::SoftBreak => tree.text("\n"),
            Event::HardBreak => tree.leaf("br", ""),
            Event::Rule => tree.leaf("hr", ""),
            // The remaining events belong to extensions that are off.
            _ => {}
        }
    }
    *room = room.saturating_sub(tree.elements());
    tree.finish()
}

#[derive(Default)]
struct TablePosition {
    alignments: Vec<Alignment>,
    column: usize,
    is_head: bool,
}

/// Returns the name and the attributes of the element that `tag` starts.
fn element(tag: Tag, table: &mut TablePosition, formulas: &Formulas) -> (&'static str, Value) {
    let name = match tag {
        Tag::Paragraph | Tag::HtmlBlock => "p",
        Tag::Heading { level, .. } => ["h1", "h2", "h3", "h4", "h5", "h6"][level as usize - 1],
        Tag::BlockQuote(_) => "blockquote",
        Tag::CodeBlock(CodeBlockKind::Indented) => "pre",
        Tag::CodeBlock(CodeBlockKind::Fenced(info)) => {
            let language = info.split_whitespace().next().unwrap_or_default();
            return ("pre", json!({ "language": language }));
        }
        Tag::List(None) => "ul",
        Tag::List(Some(1)) => "ol",
        Tag::List(Some(start)) => return ("ol", json!({ "start": start.to_string() })),
        Tag::Item => "li",
        Tag::Table(alignments) => {
            table.alignments = alignments;
            "table"
        }
        Tag::TableHead | Tag::TableRow => {
            (table.column, table.is_head) = (0, tag == Tag::TableHead);
            "tr"
        }
        Tag::TableCell => {
            let class = match table.alignments.get(table.column) {
                Some(Alignment::Left) => "left",
                Some(Alignment::Center) => "center",
                Some(Alignment::Right) => "right",
                _ => "start",
            };
            table.column += 1;
            let name = if table.is_head { "th" } else { "td" };
            return (name, json!({ "class": class }));
        }
        Tag::Emphasis => "em",
        Tag::Strong => "strong",
        Tag::Strikethrough => "del",
        // An image becomes a link, so that a model cannot make the browser fetch anything.
        Tag::Link {
            link_type,
            dest_url,
            ..
        }
        | Tag::Image {
            link_type,
            dest_url,
            ..
        } => {
            let is_email = link_type == LinkType::Email;
            let scheme = if is_email { "mailto:" } else { "" };
            let href = format!("{scheme}{}", formulas.restore(&dest_url));
            return ("a", json!({ "href": href }));
        }
        _ => "span",
    };
    (name, json!({}))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tree(text: &str) -> Value {
        parse_all(&[text.into()]).expect("the parser survives")[0].take()
    }

    #[test]
    fn prices_code_and_escaped_brackets_are_not_formulas() {
        for text in ["$5 and $10", "$5-$10", "$ a $"] {
            assert_eq!(tree(text), json!([["p", {}, [text]]]));
        }
        assert_eq!(tree(r"\[1\] \$a\$"), json!([["p", {}, ["[1] $a$"]]]));
        assert_eq!(tree("`$a$`"), json!([["p", {}, [["code", {}, ["$a$"]]]]]));
    }

    #[test]
    fn each_delimiter_gives_mathml() {
        let power = json!([["msup", {}, [["mi", {}, ["x"]], ["mn", {}, ["2"]]]]]);
        let (inline, block) = (json!({}), json!({ "display": "block" }));
        for (text, attributes) in [
            ("$x^2$", &inline),
            (r"\( x^2 \)", &inline),
            ("$$\nx^2\n$$", &block),
            (r"\[x^2\]", &block),
        ] {
            assert_eq!(
                tree(text),
                json!([["p", {}, [["math", attributes, power]]]])
            );
        }
    }

    #[test]
    fn dollars_in_cells_and_items_leave_them_apart() {
        let count = |text, name| {
            tree(text)
                .to_string()
                .matches(&format!("[\"{name}\","))
                .count()
        };
        for (text, name, expected) in [
            ("| Cost ($) | Tax ($/kg) |\n|-|-|\n|5$|6$|", "td", 2),
            ("| a |\n|-|\n| $|x|$ and $P(a|b)$ |", "math", 2),
            ("- costs $$\n- dear $$$", "li", 2),
            ("$$\na\n- b\n\n+ c\\,d\n$$", "math", 1),
            ("> $$\n> x^2\n> $$", "mo", 0),
            ("> $$\n> x^2\n> $$", "msup", 1),
        ] {
            assert_eq!(count(text, name), expected, "{text}");
        }
    }

    #[test]
    fn a_tree_is_bounded_and_keeps_its_text() {
        for end in ["\n", "\r", "\r\n"] {
            let rows = [
                "|a".repeat(300),
                "|-".repeat(300),
                format!("x{end}").repeat(300),
            ];
            let text = rows.join(end);
            assert!(tree(&text).to_string().len() < 3 * text.len(), "{end:?}");
        }
        let text = "*a* ".repeat(MAX_ELEMENTS);
        assert_eq!(tree(&text), json!([["p", {}, [text]]]));
    }

    #[test]
    fn a_formula_cannot_be_multiplied() {
        let forged = format!("$z$ {}", "&#xFDD0;0&#xFDD0; ".repeat(9));
        let linked = format!("{}\n\n[a]: $z$", "[a] ".repeat(9));
        for text in [forged, linked] {
            assert_eq!(tree(&text).to_string().matches('z').count(), 1, "{text}");
        }
    }

    #[test]
    fn deep_nesting_keeps_its_text_and_overflows_no_stack() {
        let units = [
            "> ", "- ", "*a ", "[", "$", r"\(", "{", r"\sqrt", r"\left(", "x^", r"\not",
        ];
        for unit in units {
            for count in [30, 250, 2000, 20_000] {
                let run = unit.repeat(count);
                for text in [format!("{run}7"), format!("$${run} 7$$")] {
                    assert!(tree(&text).to_string().contains('7'), "{count} of {unit}");
                }
            }
        }
    }
}
