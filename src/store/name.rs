//! Parses the name of a model on the hub, `owner/repo[:TAG]`, or the address of its page.

use super::tags;

/// The hub's own limit for a repository's name.
const MAX_PART: usize = 96;

/// A name on the hub, every part of which is safe in a path and in a URL.
#[derive(Debug, PartialEq)]
pub struct HubName {
    /// `owner/repo`, as the user spelt it.
    pub repo: String,
    /// The tag, in upper case.
    pub tag: Option<String>,
}

impl HubName {
    pub fn parse(text: &str) -> Option<Self> {
        match on_site(text) {
            Some(path) => Self::of_page(path),
            None => Self::of_name(text),
        }
    }

    /// Reads the path of a repository's page, or of one of its GGUFs, whose path becomes the tag.
    fn of_page(path: &str) -> Option<Self> {
        let path = path.split(['?', '#']).next()?.trim_end_matches('/');
        match Vec::from_iter(path.split('/'))[..] {
            [owner, repo] | [owner, repo, "tree", "main"] => {
                Self::of_name(&format!("{owner}/{repo}"))
            }
            [owner, repo, "blob" | "resolve", "main", ref file @ ..] => Self::of_name(&format!(
                "{owner}/{repo}:{}",
                tags::of_path(&file.join("/"))?
            )),
            _ => None,
        }
    }

    fn of_name(text: &str) -> Option<Self> {
        // Ollama spells the hub's models `hf.co/owner/repo:latest`.
        let text = text.strip_suffix(":latest").unwrap_or(text);
        let (repo, tag) = match text.split_once(':') {
            Some((repo, tag)) => (repo, Some(tag)),
            None => (text, None),
        };
        let (owner, model) = repo.split_once('/')?;
        [owner, model]
            .into_iter()
            .chain(tag)
            .all(is_part)
            .then(|| Self {
                repo: repo.into(),
                tag: tag.map(str::to_ascii_uppercase),
            })
    }
}

/// What follows the host, if `text` is an address on the hub's site.
pub fn on_site(text: &str) -> Option<&str> {
    let text = (text
        .strip_prefix("https://")
        .or(text.strip_prefix("http://")))
    .unwrap_or(text);
    let mut hosts = ["hf.co/", "huggingface.co/", "www.huggingface.co/"].into_iter();
    hosts.find_map(|host| text.strip_prefix(host))
}

/// Turns an address on the hub's site into `owner/repo[:TAG]`, and leaves any other text as it is.
pub fn plain_name(text: &str) -> String {
    match on_site(text).and_then(HubName::of_page) {
        Some(HubName {
            repo,
            tag: Some(tag),
        }) => format!("{repo}:{tag}"),
        Some(HubName { repo, tag: None }) => repo,
        None => text.into(),
    }
}

fn is_part(text: &str) -> bool {
    (1..=MAX_PART).contains(&text.len())
        && text
            .bytes()
            .all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        && !text.starts_with('.')
        && !text.ends_with('.')
}
