//! Converts arguments that are nested elements, as in XML, to JSON while they are streamed. An
//! element does not show its type, so the tool's schema decides.

use serde_json::Value;

use super::pattern::{Marker, NeedMoreInput, ReplyInput};
use super::python_literal::{self, push_escaped};
use super::schema_variants::ArgumentTypes;
use super::syntax::{Opening, Tags};
use crate::grammar::schema::{ANY, NodeId, Schema, Variant};

/// Deeper elements are read as text, since no client could parse their JSON.
const MAX_DEPTH: usize = 100;

#[derive(Clone, Default)]
pub struct ElementReader {
    /// The elements that are open. The first stands for all the arguments.
    open: Vec<Element>,
}

#[derive(Clone)]
struct Element {
    /// The nodes of the schema that its value may fit.
    nodes: Vec<NodeId>,
    end: Marker,
    content: Content,
}

#[derive(Clone)]
enum Content {
    Unknown,
    String,
    /// Text whose type is known only once it is complete.
    Scalar(String),
    Members {
        is_array: bool,
        count: usize,
    },
}

impl ElementReader {
    pub fn is_done(&self) -> bool {
        self.open.is_empty()
    }

    /// Consumes the start of `input`, appends its JSON form to `json`, and returns the length
    /// consumed. `item` is the name of an array's items.
    pub fn step(
        &mut self,
        (tags, item): (&Tags, &str),
        types: &ArgumentTypes,
        input: ReplyInput,
        json: &mut String,
    ) -> Result<usize, NeedMoreInput> {
        let schema = &*types.schema;
        let depth = self.open.len();
        let Some(element) = self.open.last_mut() else {
            json.push('{');
            self.open.push(Element {
                nodes: vec![types.root],
                end: Marker::default(),
                content: Content::Members {
                    is_array: false,
                    count: 0,
                },
            });
            return Ok(0);
        };
        match &mut element.content {
            Content::Unknown => {
                let first = tags.opening(input)?.filter(|_| depth < MAX_DEPTH);
                element.content = element.content(schema, first.map(|it| it.key == item), json);
                Ok(0)
            }
            Content::Members { is_array, count } => {
                let (is_array, index) = (*is_array, *count);
                let Some(opening) = tags.opening(input)? else {
                    let length = element.end.at(input)?.unwrap_or(0);
                    json.push(if is_array { ']' } else { '}' });
                    self.open.pop();
                    return Ok(length);
                };
                *count += 1;
                *json += if index > 0 { ", " } else { "" };
                if !is_array {
                    *json += &format!("{}: ", Value::from(&*opening.key));
                }
                let member = element.member(schema, tags, &opening, is_array.then_some(index));
                self.open.push(member);
                Ok(opening.length)
            }
            content => {
                let Some(length) = element.end.at(input)? else {
                    match content {
                        Content::Scalar(text) => text.extend(input.char_at(0)?),
                        _ => push_escaped(input.char_at(0)?, json),
                    }
                    return Ok(1);
                };
                match content {
                    Content::Scalar(text) => *json += &scalar(schema, &element.nodes, text),
                    _ => json.push('"'),
                }
                self.open.pop();
                Ok(length)
            }
        }
    }
}

impl Element {
    fn variants<'a>(&self, schema: &'a Schema) -> impl Iterator<Item = &'a Variant> {
        self.nodes.iter().flat_map(|&node| schema.variants(node))
    }

    /// Decides what the element holds, and begins its JSON. `is_item` says whether the element
    /// that it begins with, if there is one, is named like an array's item.
    fn content(&self, schema: &Schema, is_item: Option<bool>, json: &mut String) -> Content {
        let may_be_array = self
            .variants(schema)
            .any(|it| matches!(it, Variant::Array(_)));
        let may_be_object = self
            .variants(schema)
            .any(|it| matches!(it, Variant::Object(_)));
        let is_array = may_be_array && is_item == Some(true);
        if is_array || may_be_object && is_item.is_some() {
            json.push(if is_array { '[' } else { '{' });
            Content::Members { is_array, count: 0 }
        } else if self.variants(schema).all(Variant::is_string) {
            json.push('"');
            Content::String
        } else {
            Content::Scalar(String::new())
        }
    }

    /// The element that `opening` begins within this one, which is an array if there is an `index`.
    fn member(
        &self,
        schema: &Schema,
        tags: &Tags,
        opening: &Opening,
        index: Option<usize>,
    ) -> Self {
        let (mut listed, mut others) = (Vec::new(), Vec::new());
        for variant in self.variants(schema) {
            match (variant, index) {
                (Variant::Array(array), Some(index)) => listed.push(array.item(index)),
                (Variant::Object(object), None) => match object.listed(&opening.key) {
                    Some(node) => listed.push(node),
                    None => others.push(object.value(&opening.key)),
                },
                _ => {}
            }
        }
        // A variant that lists the key says more about its type than one that only allows it.
        let is_listed = index.is_some() || !listed.is_empty();
        let mut nodes = if is_listed { listed } else { others };
        nodes.retain(|&node| !schema.is_empty(node));
        nodes.sort_unstable();
        nodes.dedup();
        Self {
            nodes: if nodes.is_empty() { vec![ANY] } else { nodes },
            // A grammar cannot make a model repeat a name that the schema does not list.
            end: tags.of_key(is_listed.then_some(&opening.key)).end,
            content: Content::Unknown,
        }
    }
}

/// Converts the text of an element without members, which may also be an empty array or object.
fn scalar(schema: &Schema, nodes: &[NodeId], text: &str) -> String {
    let fits = |json: &String| {
        serde_json::from_str(json).is_ok_and(|it| nodes.iter().any(|&node| schema.fits(node, &it)))
    };
    let string = Value::from(text).to_string();
    let readings = match text.trim() {
        "" => vec![string.clone(), "[]".into(), "{}".into(), "null".into()],
        word if word.starts_with(['"', '\'', '(']) => Vec::new(),
        word => vec![python_literal::to_json(word)],
    };
    readings.into_iter().find(fits).unwrap_or(string)
}
