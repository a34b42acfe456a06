//! Requests to the hub: the connection, the token, redirects, and what a refusal means.

use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use kiln_base::{Error, Result};
use ureq::http::{HeaderValue, Response, Uri, header};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::retry::Failure;

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(500);
const MAX_REDIRECTS: usize = 10;

pub struct Hub {
    agent: Agent,
    endpoint: Uri,
    authorization: Option<HeaderValue>,
    /// The wait before the first retry.
    pub(super) pause: Duration,
}

impl Hub {
    pub fn from_env() -> Result<Self> {
        let var = |name| env::var(name).ok().filter(|text| !text.trim().is_empty());
        let seconds = var("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let seconds = seconds.filter(|&seconds| seconds > 0);
        Self::new(
            var("HF_ENDPOINT").as_deref().unwrap_or(DEFAULT_ENDPOINT),
            var("HF_TOKEN").as_deref(),
            Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()),
            ureq::Proxy::try_from_env(),
        )
    }

    /// `timeout` bounds each silence, not a whole transfer.
    pub(super) fn new(
        endpoint: &str,
        token: Option<&str>,
        timeout: Duration,
        proxy: Option<ureq::Proxy>,
    ) -> Result<Self> {
        let endpoint = web_address(endpoint.trim()).ok_or_else(|| {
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
            .proxy(proxy)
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
            authorization,
            pause: FIRST_PAUSE,
        })
    }

    /// Asks for `path`, which belongs to the repository `repo`, from the byte `offset` on.
    ///
    /// Redirects are followed here because ureq either drops the token at once, which breaks
    /// gated repositories, or keeps it for every port of the host.
    pub(super) fn get(
        &self,
        repo: &str,
        path: &str,
        offset: u64,
    ) -> Result<Response<Body>, Failure> {
        let base = self.endpoint.to_string();
        let mut next = web_address(&format!("{}/{path}", base.trim_end_matches('/')));
        for _ in 0..=MAX_REDIRECTS {
            let Some(address) = next else { break };
            let mut request = self.agent.get(&address);
            if let Some(authorization) = &self.authorization
                && address.scheme() == self.endpoint.scheme()
                && address.authority() == self.endpoint.authority()
            {
                request = request.header(header::AUTHORIZATION, authorization);
            }
            if offset > 0 {
                request = request.header(header::RANGE, format!("bytes={offset}-"));
            }
            let response = request
                .call()
                .map_err(|error| unreachable(&address, error))?;
            if response.status().is_success() {
                return Ok(response);
            } else if !response.status().is_redirection() {
                return Err(self.refusal(repo, &response));
            }
            next = text(&response, "location").and_then(|location| follow(&address, location));
        }
        Err(Failure::fatal(format!(
            "the hub's redirects for {repo} lead nowhere; check HF_ENDPOINT"
        )))
    }

    fn refusal(&self, repo: &str, response: &Response<Body>) -> Failure {
        let status = response.status();
        let token = match self.authorization {
            Some(_) => "check that HF_TOKEN is valid and has access",
            None => "set HF_TOKEN to a token that has access",
        };
        Failure::fatal(match (status.as_u16(), text(response, "x-error-code")) {
            (408 | 429 | 500.., _) => {
                return Failure::Transient(format!("the hub answered {status} for {repo}"));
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

/// Escapes a path for a URL, keeping its slashes.
pub(super) fn escape(path: &str) -> String {
    let escaped = path.bytes().map(|byte| match byte {
        _ if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    });
    escaped.collect()
}

fn web_address(text: &str) -> Option<Uri> {
    let address: Uri = text.parse().ok()?;
    matches!(address.scheme_str(), Some("http" | "https")).then_some(address)
}

/// Where a `Location` header leads.
fn follow(from: &Uri, location: &str) -> Option<Uri> {
    let (scheme, authority) = (from.scheme()?, from.authority()?);
    let folder = from.path().rsplit_once('/')?.0;
    web_address(location).or_else(|| {
        web_address(&match location.as_bytes() {
            [b'/', b'/', ..] => format!("{scheme}:{location}"),
            [b'/', ..] => format!("{scheme}://{authority}{location}"),
            _ => format!("{scheme}://{authority}{folder}/{location}"),
        })
    })
}

/// Names only the host, because the rest of an address may hold a password or a signature.
fn unreachable(address: &Uri, error: ureq::Error) -> Failure {
    let host = address.host().unwrap_or_default();
    let is_tls = |error: &io::Error| error.get_ref().is_some_and(|e| e.is::<rustls::Error>());
    let cause = match error {
        ureq::Error::Io(error) if is_tls(&error) => error.to_string(),
        ureq::Error::Rustls(error) => error.to_string(),
        ureq::Error::Io(error) => {
            return Failure::Transient(format!("cannot reach {host}: {error}"));
        }
        error => return Failure::Transient(format!("cannot reach {host}: {error}")),
    };
    Failure::fatal(format!(
        "cannot connect securely to {host}: {cause}; \
         install the certificate of its authority, or name it in SSL_CERT_FILE"
    ))
}
