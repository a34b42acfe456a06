//! Requests to the hub: the connection, the token, redirects, and what a refusal means.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};
use ureq::http::uri::Authority;
use ureq::http::{HeaderValue, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};
use url::{Position, Url};

use super::proxy::Proxies;
use super::retry::{self, RequestFailure};
use crate::hub_env::{self, is_on, var};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 10;

pub struct Hub {
    agent: Agent,
    endpoint: Url,
    /// The endpoint's `user:password@host:port`, as the user wrote it. [`Url`] percent-encodes a
    /// password, and ureq would send it without decoding it.
    authority: Authority,
    authorization: Option<HeaderValue>,
    proxies: Proxies,
    /// The wait before the first retry.
    pub(super) pause: Duration,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        if crate::IS_OFFLINE.load(std::sync::atomic::Ordering::Relaxed) {
            let fault = "the model is not on this computer, and Kiln was told to stay offline; pull it first";
            return Err(Error::Hub(fault.into()));
        }
        if is_on(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]) {
            let fault =
                "the model is not on this computer; to download it, set HF_HUB_OFFLINE to 0";
            return Err(Error::Hub(fault.into()));
        }
        let seconds = var(&["HF_HUB_DOWNLOAD_TIMEOUT"]).and_then(|text| text.parse().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0);
        Self::new(
            var(&["HF_ENDPOINT"]).as_deref().unwrap_or(DEFAULT_ENDPOINT),
            hub_env::token().as_deref(),
            Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()),
            Proxies::from_env(),
        )
    }

    /// `timeout` bounds each silence, not a whole transfer.
    pub(super) fn new(
        endpoint: &str,
        token: Option<&str>,
        timeout: Duration,
        proxies: Proxies,
    ) -> Result<Self> {
        let endpoint = endpoint.trim();
        let url = Url::parse(endpoint).ok().filter(is_http);
        let authority = (endpoint.parse::<Uri>().ok()).and_then(|uri| uri.into_parts().authority);
        let (endpoint, authority) = url.zip(authority).ok_or_else(|| {
            Error::Input("HF_ENDPOINT is not a URL; give one that starts with https://".into())
        })?;
        let authorization = token.map(|token| format!("Bearer {}", token.trim()).try_into());
        let authorization = authorization.transpose().map_err(|_| {
            Error::Input("HF_TOKEN has characters that no token has; copy it again".into())
        })?;
        // rustls prefers aws-lc for its post-quantum key exchange, but that is a large C build.
        #[allow(deprecated)]
        let cryptography = Arc::new(rustls::crypto::ring::default_provider());
        let tls = TlsConfig::builder()
            .root_certs(RootCerts::PlatformVerifier)
            .unversioned_rustls_crypto_provider(cryptography);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .user_agent(concat!("kiln/", env!("CARGO_PKG_VERSION")))
            .http_status_as_error(false)
            .max_redirects(0)
            .timeout_resolve(Some(timeout))
            .timeout_connect(Some(timeout))
            .timeout_recv_response(Some(timeout))
            .timeout_per_read(Some(timeout))
            .timeout_per_write(Some(timeout));
        Ok(Self {
            agent: config.build().into(),
            endpoint,
            authority,
            authorization,
            proxies,
            pause: FIRST_PAUSE,
        })
    }

    /// Returns the URL of `path` under the endpoint, with each segment percent-encoded.
    pub(super) fn url(&self, path: &str, query: Option<&str>) -> Url {
        let mut url = self.endpoint.clone();
        url.set_path(self.endpoint.path().trim_end_matches('/'));
        url.set_query(query);
        (url.path_segments_mut().expect("an HTTP URL has a path"))
            .pop_if_empty()
            .extend(path.split('/'));
        // A plus is legal in a path, but mirrors on object stores read it as a space.
        url.set_path(&url.path().replace('+', "%2B"));
        url
    }

    /// Requests `url`, which belongs to the repository `repo`, from the byte `offset` on.
    ///
    /// Redirects are followed here because ureq either drops the token at once, which breaks
    /// gated repositories, or keeps it for every port of the host.
    pub(super) fn get(
        &self,
        repo: &str,
        url: &Url,
        offset: u64,
    ) -> Result<Response<Body>, RequestFailure> {
        let mut next = Some(url.clone());
        for _ in 0..=MAX_REDIRECTS {
            let Some(url) = next else { break };
            let is_hub = url.origin() == self.endpoint.origin();
            let mut request = self.agent.get(match is_hub {
                true => format!(
                    "{}://{}{}",
                    url.scheme(),
                    self.authority,
                    &url[Position::BeforePath..]
                ),
                false => url.to_string(),
            });
            if let Some(authorization) = self.authorization.as_ref().filter(|_| is_hub) {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let request = request.config().proxy(self.proxies.for_url(&url)?).build();
            let response = request.call().map_err(|error| unreachable(&url, error))?;
            if response.status().is_success() {
                return Ok(response);
            } else if !response.status().is_redirection() {
                return Err(self.refusal(repo, &response));
            }
            let location = text(&response, "location");
            next = location.and_then(|location| url.join(location).ok().filter(is_http));
        }
        Err(RequestFailure::fatal(format!(
            "the hub's redirects for {repo} lead nowhere; check HF_ENDPOINT"
        )))
    }

    pub(super) fn retry<T>(
        &self,
        progress: &dyn Progress,
        attempt: impl FnMut() -> Result<T, RequestFailure>,
    ) -> Result<T> {
        retry::with_backoff(self.pause, progress, attempt)
    }

    fn refusal(&self, repo: &str, response: &Response<Body>) -> RequestFailure {
        let status = response.status();
        let token = match self.authorization {
            Some(_) => {
                "check that HF_TOKEN, or the token of `hf auth login`, is valid and has access"
            }
            None => "set HF_TOKEN to a token that has access, or run `hf auth login`",
        };
        RequestFailure::fatal(match (status.as_u16(), text(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                let cause = format!("the hub answered {status} for {repo}");
                return match named_wait(response) {
                    Some(seconds) => RequestFailure::Postponed(cause, seconds),
                    None => RequestFailure::Transient(cause),
                };
            }
            (_, Some("GatedRepo")) => {
                format!("{repo} is gated; accept its terms on its hub page, and {token}")
            }
            (_, Some("EntryNotFound")) => {
                format!("the hub lists a file of {repo} that it does not have; try again later")
            }
            // Without a token, the hub does not tell a private repository from a missing one.
            (401 | 404, _) => {
                format!(
                    "{repo} is not on the hub, or is private or gated; check the name, or {token}"
                )
            }
            (403, _) => format!("the hub denies access to {repo}, which may be gated; {token}"),
            _ => format!("the hub answered {status} for {repo}; check HF_ENDPOINT"),
        })
    }
}

pub(super) fn text<'a>(response: &'a Response<Body>, header: &str) -> Option<&'a str> {
    response.headers().get(header)?.to_str().ok()
}

/// The seconds for which a refusal tells the client to wait. The hub writes its limit as
/// `RateLimit: "api";r=0;t=55`, where `r` requests remain for the next `t` seconds.
fn named_wait(response: &Response<Body>) -> Option<u64> {
    let parameter = |name: &str| {
        let mut parameters = text(response, "ratelimit")?.split([';', ',']);
        parameters.find_map(|it| it.trim().strip_prefix(name)?.parse().ok())
    };
    let reset = parameter("t=").filter(|_| parameter("r=") == Some(0));
    reset.or_else(|| text(response, "retry-after")?.trim().parse().ok())
}

fn is_http(url: &Url) -> bool {
    matches!(url.scheme(), "http" | "https")
}

/// Describes a failed connection. The message names only the host, because the rest of a URL may
/// hold a password or a signature.
fn unreachable(url: &Url, error: ureq::Error) -> RequestFailure {
    let host = url.host_str().unwrap_or_default();
    let is_tls = |error: &io::Error| error.get_ref().is_some_and(|e| e.is::<rustls::Error>());
    let cause = match error {
        ureq::Error::Io(error) if is_tls(&error) => error.to_string(),
        ureq::Error::Rustls(error) => error.to_string(),
        ureq::Error::Io(error) => {
            return RequestFailure::Transient(format!("cannot reach {host}: {error}"));
        }
        error => return RequestFailure::Transient(format!("cannot reach {host}: {error}")),
    };
    RequestFailure::fatal(format!(
        "cannot connect securely to {host}: {cause}; \
         install the certificate of its authority, or name it in SSL_CERT_FILE"
    ))
}

#[cfg(test)]
mod tests {
    use super::super::mock::{COMMIT, Mock, REPO};
    use super::*;

    fn hub(endpoint: &str) -> Result<Hub> {
        Hub::new(endpoint, None, Duration::from_secs(20), Proxies::default())
    }

    #[test]
    fn a_path_is_encoded_and_goes_under_the_endpoints_own() {
        for (endpoint, base) in [
            ("https://hub.test", "https://hub.test"),
            (" https://hub.test/ ", "https://hub.test"),
            ("http://hub.test:81/mirror//", "http://hub.test:81/mirror"),
        ] {
            let url = hub(endpoint).unwrap().url("a/b c?#%é", Some("d=e"));
            assert_eq!(url.as_str(), format!("{base}/a/b%20c%3F%23%25%C3%A9?d=e"));
        }
        for endpoint in ["none", "hub.test:80", "ftp://hub.test", "https://"] {
            assert!(hub(endpoint).is_err(), "{endpoint}");
        }
    }

    #[test]
    fn a_password_in_the_endpoint_is_sent_as_written() {
        let mock = Mock::start([("m", "bytes")]);
        let hub = hub(&mock.url.replace("//", "//me:a=b@")).unwrap();
        let url = hub.url(&format!("{REPO}/resolve/{COMMIT}/m"), None);
        assert!(hub.get(REPO, &url, 0).is_ok());
        // This is `me:a=b` in Base64. The mock records requests in lower case.
        assert!(mock.state().requests[0].contains(&"Basic bWU6YT1i".to_lowercase()));
    }
}
