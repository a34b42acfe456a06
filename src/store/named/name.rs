//! Parses Ollama's names for models: `MODEL[:TAG]`, or `HOST/NAMESPACE/MODEL[:TAG]`.
//!
//! Ollama also has `NAMESPACE/MODEL`, but in Kiln that is a repository on the hub.

use std::fmt;

use kiln_base::{Error, Result, quoted};

use crate::name::{HubName, on_site};

pub const DEFAULT_HOST: &str = "registry.ollama.ai";
pub const DEFAULT_NAMESPACE: &str = "library";
pub const DEFAULT_TAG: &str = "latest";
/// The site whose pages have the same paths as the registry's models.
const SITE: &str = "ollama.com";
/// Ollama's own limit.
const MAX_PART: usize = 80;
/// A host has to fit in the name of a folder.
const MAX_HOST: usize = 200;

/// A name whose every part is safe in a path and in a URL.
#[derive(Clone, Debug, PartialEq)]
pub struct OllamaName {
    /// `http` or `https`, if the user wrote one.
    pub(crate) scheme: Option<&'static str>,
    /// In lower case, with any port.
    pub(crate) host: String,
    pub(crate) namespace: String,
    pub(crate) model: String,
    pub(crate) tag: String,
}

impl OllamaName {
    pub fn parse(text: &str) -> Option<Self> {
        let with_scheme = |it| Some((Some(it), text.strip_prefix(it)?.strip_prefix("://")?));
        let schemes = ["https", "http"].into_iter().find_map(with_scheme);
        let (scheme, rest) = schemes.unwrap_or((None, text));
        let (host, namespace, last) = match Vec::from_iter(rest.splitn(4, '/'))[..] {
            [last] if scheme.is_none() => (DEFAULT_HOST, DEFAULT_NAMESPACE, last),
            [host, namespace, last] if on_site(text).is_none() => (host, namespace, last),
            _ => return None,
        };
        let (model, tag) = last.split_once(':').unwrap_or((last, DEFAULT_TAG));
        let host = match host.to_ascii_lowercase() {
            host if host == SITE => DEFAULT_HOST.into(),
            host => host,
        };
        // Otherwise any relative path of three names would be one.
        let is_host =
            is_part(&host, MAX_HOST, b".:") && (host.contains(['.', ':']) || host == "localhost");
        let is_valid = is_host
            && is_part(namespace, MAX_PART, b"")
            && [model, tag].iter().all(|it| is_part(it, MAX_PART, b"."));
        is_valid.then(|| Self {
            scheme,
            host,
            namespace: namespace.into(),
            model: model.into(),
            tag: tag.into(),
        })
    }

    /// Parses the name for a model that is being created.
    pub fn for_new_model(text: &str) -> Result<Self> {
        Self::parse(text).ok_or_else(|| {
            Error::Input(match HubName::parse(text) {
                Some(_) => {
                    format!("{text} means a model on the hub; choose a name without a slash")
                }
                None => format!(
                    "{} cannot be a model's name; use NAME or NAME:TAG, of letters, digits and _-.",
                    quoted(text)
                ),
            })
        })
    }

    /// Its path under `models` and `work`. Names ignore case, and Windows allows no colon.
    pub(crate) fn key(&self) -> String {
        let Self {
            host,
            namespace,
            model,
            tag,
            ..
        } = self;
        let key = format!("named/{host}/{namespace}/{model}/{tag}");
        key.to_ascii_lowercase().replace(':', "+")
    }

    pub(crate) fn from_key(key: &str) -> Option<Self> {
        let (path, tag) = key.strip_prefix("named/")?.rsplit_once('/')?;
        Self::parse(&format!("{}:{tag}", path.replace('+', ":")))
    }
}

/// The shortest spelling that means the same, always with its tag.
impl fmt::Display for OllamaName {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.host != DEFAULT_HOST || !self.namespace.eq_ignore_ascii_case(DEFAULT_NAMESPACE) {
            write!(formatter, "{}/{}/", self.host, self.namespace)?;
        }
        write!(formatter, "{}:{}", self.model, self.tag)
    }
}

fn is_part(text: &str, longest: usize, punctuation: &[u8]) -> bool {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_';
    let bytes = text.as_bytes();
    bytes.len() <= longest
        && bytes.first().is_some_and(is_word)
        && bytes
            .iter()
            .all(|it| is_word(it) || *it == b'-' || punctuation.contains(it))
        && !text.ends_with('.')
}
