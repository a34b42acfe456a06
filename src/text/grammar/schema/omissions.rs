//! The parts of a schema that were passed over, and their way into the log.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::{LazyLock, Mutex};

use kiln_base::lock;
use kiln_base::quoted;
use serde_json::Value;

use super::address;

/// The most omissions that are reported one by one for a schema.
const MAX_LISTED: usize = 32;
/// The most lines of the log that are remembered, so as not to repeat them.
const MAX_REMEMBERED: usize = 1 << 16;

#[derive(Default)]
pub struct Omissions {
    /// The address of the value at fault, and what is wrong with it.
    listed: Vec<(usize, String)>,
    seen: HashSet<usize>,
}

impl Omissions {
    /// Notes a problem with the value at an address, unless it already has one.
    pub fn add(&mut self, at: usize, problem: impl Into<String>) {
        if self.seen.insert(at) && self.listed.len() < MAX_LISTED {
            self.listed.push((at, problem.into()));
        }
    }

    /// Returns each problem with its JSON pointer in `root`.
    pub fn located(&self, root: &Value) -> impl Iterator<Item = (String, &str)> {
        let mut pointers = HashMap::from_iter(self.listed.iter().map(|it| (it.0, "#".into())));
        if !pointers.is_empty() {
            locate(root, &mut "#".into(), &mut pointers);
        }
        (self.listed.iter()).map(move |(at, problem)| (pointers[at].clone(), &**problem))
    }

    pub fn log(&self, root: &Value, subject: &str) {
        for (at, problem) in self.located(root) {
            // `quoted` keeps only the start of a long text, and a pointer's end says the most.
            let tail = at.char_indices().rev().nth(76).filter(|it| it.0 > 3);
            let at = quoted(&tail.map_or(at.clone(), |it| format!("...{}", &at[it.0..])));
            warn_once(&format!(
                "the schema of {subject} is not enforced at {at}: {problem}"
            ));
        }
        let more = self.seen.len() - self.listed.len();
        if more > 0 {
            warn_once(&format!(
                "the schema of {subject} is not enforced in {more} more places"
            ));
        }
    }
}

fn locate(json: &Value, pointer: &mut String, pointers: &mut HashMap<usize, String>) {
    if let Some(found) = pointers.get_mut(&address(json)) {
        found.clone_from(pointer);
    }
    let mut descend = |step: &str, inner| {
        let length = pointer.len();
        pointer.extend(["/", step]);
        locate(inner, pointer, pointers);
        pointer.truncate(length);
    };
    match json {
        Value::Array(items) => {
            (items.iter().enumerate()).for_each(|(index, it)| descend(&index.to_string(), it));
        }
        Value::Object(map) => (map.iter())
            .for_each(|(key, it)| descend(&key.replace('~', "~0").replace('/', "~1"), it)),
        _ => {}
    }
}

/// Logs a warning unless it was logged before, because an agent sends its tools with every turn.
pub fn warn_once(line: &str) {
    static LOGGED: LazyLock<Mutex<HashSet<u64, RandomState>>> = LazyLock::new(Mutex::default);
    let mut logged = lock(&LOGGED);
    if logged.len() >= MAX_REMEMBERED {
        logged.clear();
    }
    let hash = logged.hasher().hash_one(line);
    let is_new = logged.insert(hash);
    drop(logged);
    if is_new {
        tracing::warn!("{line}");
    }
}
