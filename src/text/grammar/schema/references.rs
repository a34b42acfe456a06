//! Resolves `$ref` within one document. Nothing is ever fetched.

use std::collections::HashMap;

use serde_json::Value;

use super::address;

/// A longer `$id` is ignored, since each one inside it would repeat it.
const MAX_URI_BYTES: usize = 2048;

pub struct References<'a> {
    /// The URI and the schema of the root, and of each schema with an `$id`.
    resources: Vec<(String, &'a Value)>,
    by_uri: HashMap<String, usize>,
    anchors: HashMap<(usize, &'a str), &'a Value>,
    /// The resource of each schema that has a `$ref`, by the schema's address.
    owners: HashMap<usize, usize>,
}

impl<'a> References<'a> {
    pub fn of(root: &'a Value, draft: u32) -> Self {
        let id_keyword = if draft == 4 { "id" } else { "$id" };
        let mut this = Self {
            resources: vec![(String::new(), root)],
            by_uri: HashMap::new(),
            anchors: HashMap::new(),
            owners: HashMap::new(),
        };
        let mut pending = vec![(root, 0)];
        while let Some((json, mut owner)) = pending.pop() {
            let (id, fragment) = split(json[id_keyword].as_str().unwrap_or_default());
            // Up to draft 7, an `$id` beside a `$ref` has no effect, unless it names the document.
            let is_ignored = draft <= 7 && json["$ref"].is_string() && !std::ptr::eq(json, root);
            if !id.is_empty()
                && !is_ignored
                && let uri = join(&this.resources[owner].0, id)
                && uri.len() <= MAX_URI_BYTES
            {
                owner = this.resources.len();
                this.by_uri.insert(uri.clone(), owner);
                this.resources.push((uri, json));
            }
            let anchors = ["$anchor", "$dynamicAnchor"].map(|key| json[key].as_str());
            for anchor in anchors.into_iter().flatten().chain([fragment]) {
                if !anchor.is_empty() {
                    this.anchors.insert((owner, anchor), json);
                }
            }
            if json["$ref"].is_string() {
                this.owners.insert(address(json), owner);
            }
            let members = json.as_object().into_iter().flat_map(|map| map.values());
            pending.extend(members.chain(super::list(json)).map(|it| (it, owner)));
        }
        this
    }

    /// The value that the `$ref` of `schema` names.
    pub fn target(&self, schema: &Value) -> Option<&'a Value> {
        let (uri, fragment) = split(schema["$ref"].as_str()?);
        let owner = *self.owners.get(&address(schema))?;
        let find = |resource: usize| {
            let json = self.resources[resource].1;
            (json.pointer(&percent_decoded(fragment)))
                .or_else(|| json.pointer(fragment))
                .or_else(|| self.anchors.get(&(resource, fragment)).copied())
        };
        match uri {
            // Generators put an `$id` on a part and still write its pointers from the root.
            "" => find(owner).or_else(|| find(0)),
            _ => find(*self.by_uri.get(&join(&self.resources[owner].0, uri))?),
        }
    }
}

fn split(reference: &str) -> (&str, &str) {
    reference.split_once('#').unwrap_or((reference, ""))
}

/// Resolves a URI against a base, as in section 5.2 of RFC 3986.
fn join(base: &str, reference: &str) -> String {
    let first_segment = reference.split('/').next().unwrap_or_default();
    if first_segment.contains(':') {
        return reference.into();
    }
    let host = base.find("//").map_or(0, |at| at + 2);
    if let Some(rest) = reference.strip_prefix("//") {
        return format!("{}{rest}", &base[..host]);
    }
    let (origin, path) = base.split_at(base[host..].find('/').map_or(base.len(), |at| host + at));
    let mut segments = Vec::from_iter(path.split('/').skip(1));
    segments.pop();
    if reference.starts_with('/') {
        segments.clear();
    }
    for segment in reference.split('/') {
        match segment {
            "" | "." => {}
            ".." => drop(segments.pop()),
            _ => segments.push(segment),
        }
    }
    format!("{origin}/{}", segments.join("/"))
}

fn percent_decoded(text: &str) -> String {
    let mut pieces = text.split('%');
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        match (piece.get(..2)).and_then(|digits| u8::from_str_radix(digits, 16).ok()) {
            Some(byte) => bytes.extend([byte].into_iter().chain(piece[2..].bytes())),
            None => bytes.extend([b'%'].into_iter().chain(piece.bytes())),
        }
    }
    String::from_utf8_lossy(&bytes).into()
}
