//! Parses a graph, and verifies it.

use std::collections::HashMap;
use std::str::FromStr;

use super::{Field, IMPLIED_OUTPUT, Term};
use crate::{Error, Graph, Layer, Op, Result, Value};

/// Bounds the parser's recursion, and that of everything that walks an expression.
const MAX_DEPTH: usize = 64;
/// Bounds the memory that one node can take.
const MAX_TERMS: usize = 4096;

pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_.+-$".contains(c)
}

impl FromStr for Graph {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut parser = Parser {
            rest: text,
            names: HashMap::new(),
            terms: 0,
        };
        let mut graph = Self::default();
        while parser.peek().is_some() {
            parser
                .statement(&mut graph)
                .map_err(|fault| Error::Syntax {
                    line: 1 + text[..text.len() - parser.rest.len()].matches('\n').count(),
                    fault,
                })?;
        }
        if graph.outputs().is_empty() {
            let last = Value(graph.value_count().saturating_sub(1) as u32);
            graph
                .declare_output(IMPLIED_OUTPUT, last)
                .map_err(|_| Error::Invalid {
                    node: "the graph".into(),
                    fault: "the last value is not f32[outputs, ...]".into(),
                })?;
        }
        graph.verify()?;
        Ok(graph)
    }
}

struct Parser<'a> {
    rest: &'a str,
    names: HashMap<&'a str, Value>,
    /// The number of terms that have been parsed in the current node.
    terms: usize,
}

type Parsed<T> = Result<T, String>;

impl<'a> Parser<'a> {
    fn take_while(&mut self, keep: impl Fn(char) -> bool) -> &'a str {
        let end = self.rest.find(|c| !keep(c)).unwrap_or(self.rest.len());
        let taken;
        (taken, self.rest) = self.rest.split_at(end);
        taken
    }

    fn rest_of_line(&mut self) -> &'a str {
        self.take_while(|c| c != '\n' && c != '\r')
    }

    /// The next character that is not blank or in a comment.
    fn peek(&mut self) -> Option<char> {
        loop {
            self.rest = self.rest.trim_start();
            match self.rest.chars().next() {
                Some('#') => self.rest_of_line(),
                next => return next,
            };
        }
    }

    fn eat(&mut self, symbol: char) -> bool {
        let found = self.peek() == Some(symbol);
        self.rest = &self.rest[usize::from(found)..];
        found
    }

    fn expect(&mut self, symbol: char) -> Parsed<()> {
        match self.eat(symbol) {
            true => Ok(()),
            false => Err(format!("expected `{symbol}`")),
        }
    }

    fn name(&mut self) -> Parsed<&'a str> {
        if !matches!(self.peek(), Some('%' | '@')) {
            return Err("expected a name that starts with % or @".into());
        }
        let start = self.rest;
        self.rest = &start[1..];
        Ok(&start[..1 + self.take_while(is_word_char).len()])
    }

    fn statement(&mut self, graph: &mut Graph) -> Parsed<()> {
        if !graph.outputs().is_empty() {
            return Err("something follows `return`".into());
        }
        self.terms = 0;
        match self.take_while(is_word_char) {
            "" => self.node(graph),
            "layer" => self.layer().map(|layer| graph.enter(layer)),
            "return" => self.outputs(graph),
            _ => Err("expected `layer`, `return`, or a name that starts with % or @".into()),
        }
    }

    fn layer(&mut self) -> Parsed<Layer> {
        self.peek();
        match self.take_while(is_word_char) {
            "input" => Ok(Layer::Input),
            "output" => Ok(Layer::Output),
            "draft" => Ok(Layer::Draft),
            number => (number.parse().map(Layer::Block))
                .map_err(|_| "expected input, output, draft or the number of a layer".into()),
        }
    }

    fn outputs(&mut self, graph: &mut Graph) -> Parsed<()> {
        self.expect('(')?;
        let fields = self.items(')', |parser| parser.field(1))?;
        if fields.is_empty() {
            return Err("expected an output, as in `return(logits=%9)`".into());
        }
        for (name, term) in fields {
            let declared = graph.declare_output(&name, Value::from_term(&term)?);
            declared.map_err(|error| error.to_string())?;
        }
        Ok(())
    }

    fn node(&mut self, graph: &mut Graph) -> Parsed<()> {
        let mut names = vec![self.name()?];
        while self.eat(',') {
            names.push(self.name()?);
        }
        self.expect('=')?;
        let op = Op::from_term(&self.term(0)?)?;
        let results = graph.push(op).map_err(|error| error.to_string())?;
        if results.len() != names.len() {
            return Err(format!("the operation has {} results", results.len()));
        }
        for (name, &value) in names.into_iter().zip(results) {
            if self.names.insert(name, value).is_some() {
                return Err(format!("{name} is defined twice"));
            }
        }
        if self.eat(':') {
            self.rest_of_line();
        }
        Ok(())
    }

    fn term(&mut self, depth: usize) -> Parsed<Term> {
        self.terms += 1;
        if depth > MAX_DEPTH || self.terms > MAX_TERMS {
            return Err("the node is too large".into());
        }
        if matches!(self.peek(), Some('%' | '@')) {
            let name = self.name()?;
            let value = self.names.get(name).copied();
            return value
                .map(Term::Value)
                .ok_or_else(|| format!("{name} is not defined"));
        }
        if self.eat('"') {
            let text = self.take_while(|c| c != '"' && !c.is_control());
            return self.expect('"').map(|()| Term::Text(text.into()));
        }
        if self.eat('[') {
            return self
                .items(']', |parser| parser.term(depth + 1))
                .map(Term::List);
        }
        let word = self.take_while(is_word_char).to_owned();
        if self.eat('(') {
            let fields = self.items(')', |parser| parser.field(depth + 1))?;
            return Ok(Term::Record(word, fields));
        }
        match word.is_empty() {
            true => Err("expected a value, a number or a word".into()),
            false => Ok(Term::Word(word)),
        }
    }

    fn field(&mut self, depth: usize) -> Parsed<(String, Term)> {
        match self.term(depth)? {
            Term::Word(key) if self.eat('=') => Ok((key, self.term(depth)?)),
            term => Ok((String::new(), term)),
        }
    }

    fn items<T>(&mut self, close: char, item: impl Fn(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(close) {
            items.push(item(self)?);
            if !self.eat(',') {
                return self.expect(close).map(|()| items);
            }
        }
        Ok(items)
    }
}
