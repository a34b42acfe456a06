//! Tells the apps and the names of this machine from web sites.
//!
//! Origins are compared as text. Browsers send them in canonical form, and parsing them as URLs
//! would only admit other spellings, such as one with a path.

use axum::http::uri::Authority;
use url::Host;

/// Desktop apps and editors load their pages by these schemes, which no web site can have.
const APP_SCHEMES: [&str; 5] = ["app", "file", "tauri", "vscode-file", "vscode-webview"];
/// What a container calls the machine that it runs on.
const CONTAINER_HOSTS: [&str; 2] = ["host.docker.internal", "host.containers.internal"];

/// The names other than loopback's by which programs on this machine reach it.
pub fn own_names() -> Vec<String> {
    let own = gethostname::gethostname().to_string_lossy().into_owned();
    let short = own.split('.').next().unwrap_or_default();
    let names = CONTAINER_HOSTS
        .into_iter()
        .chain([&*own, short])
        .map(String::from);
    names
        .chain([format!("{short}.local")])
        .filter(|it| !it.is_empty())
        .collect()
}

pub fn is_local_app(origin: &str) -> bool {
    let is_app = |(scheme, _)| APP_SCHEMES.contains(&scheme);
    origin.split_once("://").is_some_and(is_app) || site(origin).is_some_and(is_loopback)
}

/// The host and the port of a web page's origin.
pub fn site(origin: &str) -> Option<&str> {
    origin
        .strip_prefix("http://")
        .or(origin.strip_prefix("https://"))
}

pub fn is_loopback(authority: &str) -> bool {
    let Some(authority) = authority
        .parse::<Authority>()
        .ok()
        .filter(|_| !authority.contains('@'))
    else {
        return false;
    };
    let name = authority.host().to_ascii_lowercase();
    match Host::parse(&name) {
        // The URL standard also reads `127.1` and `0x7f000001` as addresses, but no browser sends
        // those spellings.
        Ok(Host::Ipv4(ip)) => ip.to_string() == name && (ip.is_loopback() || ip.is_unspecified()),
        Ok(Host::Ipv6(ip)) => ip.to_canonical().is_loopback() || ip.is_unspecified(),
        _ => name == "localhost" || name.ends_with(".localhost"),
    }
}

/// An origin that the user allows, in which `*` stands for any text.
pub struct OriginPattern(String);

impl OriginPattern {
    pub fn new(text: &str) -> Self {
        let text = text.trim().to_ascii_lowercase();
        let has_host = !text.ends_with("://");
        Self(
            text.strip_suffix('/')
                .filter(|_| has_host)
                .unwrap_or(&text)
                .into(),
        )
    }

    pub fn matches(&self, origin: &str) -> bool {
        if self.0 == "localhost" {
            return site(origin).is_some_and(is_loopback);
        }
        let (origin, mut parts) = (origin.to_ascii_lowercase(), self.0.split('*'));
        let rest = parts.next().and_then(|first| origin.strip_prefix(first));
        let Some(last) = parts.next_back() else {
            return rest == Some("");
        };
        let rest = rest.and_then(|rest| rest.strip_suffix(last));
        rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1)))
            .is_some()
    }

    /// Why no browser will ever send an origin that matches.
    pub fn fault(&self) -> Option<&'static str> {
        let Some((scheme, host)) = self.0.split_once("://") else {
            let is_special = matches!(&*self.0, "localhost" | "null") || self.0.starts_with('*');
            return (!is_special).then_some("it lacks a scheme, such as https://");
        };
        match scheme {
            _ if host.contains(['/', '?', '#', '@']) => {
                Some("an origin has only a scheme, a host and a port")
            }
            _ if !host.is_ascii() => Some("browsers send a host in Punycode"),
            "http" if host.ends_with(":80") => Some("browsers leave out the default port"),
            "https" if host.ends_with(":443") => Some("browsers leave out the default port"),
            _ => None,
        }
    }
}

#[test]
fn a_wildcard_stands_for_any_text_between_the_rest() {
    let cases = [
        ("https://*.example.com/", "https://a.b.Example.com", true),
        ("https://*.example.com", "https://example.com", false),
        (
            "https://*.example.com",
            "https://a.example.com.evil.test",
            false,
        ),
        ("*://*.example.com:*", "http://a.example.com:81", true),
        ("https://a*a", "https://a", false),
        ("https://example.com", "https://example.com:8443", false),
        ("file://", "file://", true),
    ];
    for (pattern, origin, is_match) in cases {
        assert_eq!(
            OriginPattern::new(pattern).matches(origin),
            is_match,
            "{pattern} {origin}"
        );
    }
}
