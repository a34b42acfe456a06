//! Chooses a request's proxy from the environment, by the scheme of its address.

use kiln_base::{Error, Result};
use ureq::Proxy;
use url::Url;

use crate::hub_env::var;

#[derive(Default)]
pub struct Proxies {
    http: Option<String>,
    https: Option<String>,
    /// The hosts that are reached directly, with commas between them.
    exempt: String,
}

impl Proxies {
    pub fn from_env() -> Self {
        Self {
            http: var(&["http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"]),
            https: var(&["https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"]),
            exempt: var(&["no_proxy", "NO_PROXY"]).unwrap_or_default(),
        }
    }

    /// A setting that cannot be read is an error, since the user may rely on never connecting
    /// directly. The message leaves the setting out, which may hold a password.
    pub fn for_url(&self, url: &Url) -> Result<Option<Proxy>> {
        let is_socks = |it: &&String| it.trim().to_lowercase().starts_with("socks");
        let (http, https) = (self.http.as_ref(), self.https.as_ref());
        // Many set only `HTTP_PROXY`, and whoever names a SOCKS proxy wants nothing to go around it.
        let setting = match url.scheme() {
            "https" => https.or(http),
            _ => http.or(https.filter(is_socks)),
        };
        let host = url.host_str().unwrap_or_default();
        let Some(setting) = setting.filter(|_| !self.is_exempt(host)) else {
            return Ok(None);
        };
        Proxy::new(setting.trim()).map(Some).map_err(|_| {
            let fault = "HTTPS_PROXY, HTTP_PROXY or ALL_PROXY is not a proxy's address; \
                give one such as http://host:3128 or socks5h://host:1080";
            Error::Input(fault.into())
        })
    }

    /// An entry stands for a host and its subdomains, or with a final `*` or `.` for every host
    /// that starts with it.
    fn is_exempt(&self, host: &str) -> bool {
        let (host, exempt) = (host.trim_matches(['[', ']']), self.exempt.to_lowercase());
        let entries = exempt.split([',', ' ']).filter(|entry| !entry.is_empty());
        entries
            .into_iter()
            .any(|entry| match entry.ends_with(['*', '.']) {
                true => host.starts_with(entry.trim_end_matches('*')),
                false => (host.strip_suffix(entry.trim_start_matches(['*', '.'])))
                    .is_some_and(|rest| rest.is_empty() || rest.ends_with('.')),
            })
    }
}

#[test]
fn the_scheme_chooses_the_proxy_unless_the_host_is_exempt() {
    let proxies = Proxies {
        http: Some("plain.test:1".into()),
        https: Some("socks5h://secure.test:2".into()),
        exempt: "Near.test, .inner.test,10.*,::1".into(),
    };
    let port = |url: &str| {
        let proxy = proxies.for_url(&url.parse().unwrap()).unwrap();
        proxy.map(|proxy| proxy.port())
    };
    assert_eq!(port("http://hub.test"), Some(1));
    for host in ["hub.test", "notnear.test", "near.test.far", "110.0.0.1"] {
        assert_eq!(port(&format!("https://{host}")), Some(2), "{host}");
    }
    for host in [
        "near.test",
        "a.near.test:8",
        "a.inner.test",
        "10.1.2.3",
        "[::1]",
    ] {
        assert_eq!(port(&format!("https://{host}")), None, "{host}");
    }
}

#[test]
fn a_lone_proxy_serves_both_schemes_unless_it_is_an_http_proxy_for_https() {
    let some = |setting: &str| Some(setting.into());
    for (http, https, expected) in [
        (some("proxy.test"), None, [true, true]),
        (None, some("SOCKS5://proxy.test"), [true, true]),
        (None, some("http://proxy.test"), [false, true]),
    ] {
        let proxies = Proxies {
            http,
            https,
            exempt: String::new(),
        };
        let is_proxied = |url: &str| proxies.for_url(&url.parse().unwrap()).unwrap().is_some();
        assert_eq!(
            ["http://hub.test", "https://hub.test"].map(is_proxied),
            expected
        );
    }
}
