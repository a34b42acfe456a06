//! The file of requests, cut into lines.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;

use kiln_base::{Error, Result, encoding, files};
use kiln_server::{BatchFailure, BatchRequest};
use sha2::{Digest, Sha256};

use crate::cli::output::holds_a_model;

/// Ten and twenty times OpenAI's limits.
const MAX_BYTES: usize = 2 << 30;
const MAX_LINES: usize = 1_000_000;

/// A line that is not blank. Its tree is not kept, since that takes many times the text's memory.
pub struct Line<'a> {
    pub number: usize,
    text: &'a [u8],
    /// The name of the model that is to answer it, or why none can.
    pub model: Result<String, BatchFailure>,
    /// A digest of the request and its model, which does not change if lines move.
    pub key: String,
}

/// Returns UTF-8. A file that is not text is returned as it is, so that only its bad lines fail.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let refuse = |fault: &str| Err(Error::Input(format!("{} {fault}", path.display())));
    if holds_a_model(path) {
        return refuse("is a model; give the file of requests first");
    }
    let bytes = files::read_at_most(path, MAX_BYTES + 1)?;
    if bytes.len() > MAX_BYTES {
        return refuse("is over 2 GiB; split it");
    }
    let text = match encoding::decode(&bytes) {
        Some(Cow::Owned(text)) => text.into_bytes(),
        _ => bytes,
    };
    let count = numbered(&text).count();
    match count {
        0 => refuse("is empty; put a request on each line"),
        1..=MAX_LINES => Ok(text),
        _ => refuse("has over a million requests; split it"),
    }
}

fn numbered(text: &[u8]) -> impl Iterator<Item = (usize, &[u8])> {
    // Files that were joined have a byte order mark at the start of each.
    let lines = (text.split(|&byte| byte == b'\n'))
        .map(|line| line.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(line));
    ((1..).zip(lines.map(<[u8]>::trim_ascii))).filter(|(_, line)| !line.is_empty())
}

/// `given` is the model for every line, if the command has one.
pub fn lines<'a>(text: &'a [u8], given: Option<&str>) -> Vec<Line<'a>> {
    let mut first_lines = HashMap::new();
    let line = |(number, text)| {
        let model = BatchRequest::parse(text).and_then(|request| {
            let own = request.body["model"].as_str().filter(|it| !it.is_empty());
            let first = *first_lines
                .entry(request.custom_id.clone())
                .or_insert(number);
            let fault = match given.or(own) {
                _ if first != number => format!("line {first} has this custom_id; give it another"),
                None => "its body names no model; add one, or give -m MODEL".into(),
                Some(name) => return Ok(String::from(name)),
            };
            Err(BatchFailure::new(Some(request.custom_id), fault))
        });
        let digest = Sha256::new_with_prefix(given.unwrap_or_default()).chain_update("\n");
        Line {
            number,
            text,
            model,
            key: format!("{:.32x}", digest.chain_update(text).finalize()),
        }
    };
    numbered(text).map(line).collect()
}

/// The first line's number and fault, if every line has one. The file is then not a batch at all.
pub fn first_of_only_faults<'a>(lines: &'a [Line]) -> Option<(usize, &'a BatchFailure)> {
    let first = lines.first()?;
    let failure = first.model.as_ref().err()?;
    (lines.iter().all(|line| line.model.is_err())).then_some((first.number, failure))
}

impl Line<'_> {
    /// Only for a line that has a model.
    pub fn request(&self) -> BatchRequest {
        let request = BatchRequest::parse(self.text).ok();
        request.expect("it has been parsed before")
    }
}
