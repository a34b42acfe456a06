//! Requests to a registry: its address, its tokens, and what a refusal means.

use std::cell::RefCell;
use std::path::Path;

use kiln_base::progress::Progress;
use kiln_base::{Error, Result};
use ureq::Body;
use ureq::http::{HeaderValue, Response, StatusCode};
use url::{Host, Url};

use crate::hub_env::var;
use crate::named::manifest::{self, Blob, Manifest};
use crate::named::{DEFAULT_HOST, OllamaName};
use crate::net::{Client, Hash, Proxies, RemoteFile, RequestFailure, Service, header_text};

const REGISTRY: Service = Service {
    name: "the registry",
    variable: "OLLAMA_REGISTRY",
    accept: "application/vnd.docker.distribution.manifest.v2+json, \
             application/vnd.oci.image.manifest.v1+json, */*",
};
const MAX_TOKEN_BYTES: u64 = 64 << 10;

/// One model of one registry.
pub struct Registry {
    client: Client,
    pub(super) name: OllamaName,
    /// The token that the registry has handed out for this model.
    authorization: RefCell<Option<HeaderValue>>,
}

impl Registry {
    /// The registry that the name's host means. `OLLAMA_REGISTRY` stands in for Ollama's own. Unless
    /// `may_choose_host`, the name can lead to no other.
    pub fn from_env(name: &OllamaName, may_choose_host: bool) -> Result<Self> {
        let configured = var(&[REGISTRY.variable]).unwrap_or(DEFAULT_HOST.into());
        let configured = with_scheme(configured.trim());
        let authority = configured
            .split('/')
            .nth(2)
            .and_then(|it| it.rsplit('@').next());
        let is_configured = authority.is_some_and(|it| it.eq_ignore_ascii_case(&name.host));
        let endpoint = match name.scheme {
            _ if name.host == DEFAULT_HOST || is_configured => configured,
            _ if !may_choose_host => {
                return Err(Error::Input(format!(
                    "{} is not this server's registry; use `kiln pull` on its computer",
                    name.host
                )));
            }
            Some(scheme) => format!("{scheme}://{}", name.host),
            None => with_scheme(&name.host),
        };
        Ok(Self {
            client: Client::new(
                &REGISTRY,
                &endpoint,
                Client::DEFAULT_TIMEOUT,
                Proxies::from_env(),
            )?,
            name: name.clone(),
            authorization: RefCell::default(),
        })
    }

    pub(crate) fn manifest(&self, progress: &dyn Progress) -> Result<Manifest> {
        let (name, url) = (self.name.to_string(), self.url("manifests", &self.name.tag));
        let json = self.client.retry(progress, || {
            let body = self.get(&url, 0)?.into_body().into_with_config();
            match body.limit(manifest::MAX_BYTES as u64).read_to_vec() {
                // It is refused below, as one that cannot be read.
                Err(ureq::Error::BodyExceedsLimit(_)) => Ok(Vec::new()),
                read => read.map_err(|error| {
                    RequestFailure::transient(format!("the manifest of {name} broke off: {error}"))
                }),
            }
        })?;
        Manifest::parse(name, &json, "check OLLAMA_REGISTRY and the proxy")
    }

    pub(super) fn download(
        &self,
        blob: &Blob,
        folder: &Path,
        progress: &dyn Progress,
    ) -> Result<()> {
        let file = RemoteFile {
            path: blob.digest.file_name(),
            size: blob.size,
            hash: Some(Hash::Sha256(blob.digest.hex().into())),
        };
        let url = self.url("blobs", &blob.digest.to_string());
        let get = |offset| self.get(&url, offset);
        self.client
            .download(&self.name.to_string(), &file, folder, get, progress)
    }

    fn url(&self, kind: &str, reference: &str) -> Url {
        let OllamaName {
            namespace, model, ..
        } = &self.name;
        self.client
            .url(&format!("v2/{namespace}/{model}/{kind}/{reference}"), None)
    }

    fn get(&self, url: &Url, offset: u64) -> Result<Response<Body>, RequestFailure> {
        let name = self.name.to_string();
        let request = || {
            self.client
                .get(&name, url, offset, self.authorization.borrow().as_ref())
        };
        let mut response = request()?;
        if response.status() == StatusCode::UNAUTHORIZED
            && let Some(token) = self.token(&response)
        {
            self.authorization.replace(Some(token));
            response = request()?;
        }
        let status = response.status();
        Err(RequestFailure::fatal(match status.as_u16() {
            200..300 => return Ok(response),
            404 if url
                .path()
                .ends_with(&format!("/manifests/{}", self.name.tag)) =>
            {
                format!(
                    "{name} is not a file, and neither in `kiln list` nor in the registry; \
                 check the name at https://ollama.com/search, or give owner/repo on Hugging Face"
                )
            }
            404 => format!("the registry lacks a layer of {name}; try again later"),
            401 | 403 => format!(
                "the registry denies access to {name}, and Kiln cannot sign in; \
                 check the name, or pull it with Ollama and use `kiln cp`"
            ),
            _ => format!("the registry answered {status} for {name}; check OLLAMA_REGISTRY"),
        }))
    }

    /// Gets the anonymous token that a refusal offers. As in Ollama, only the registry's own host is
    /// asked, so a registry cannot send Kiln elsewhere.
    fn token(&self, refusal: &Response<Body>) -> Option<HeaderValue> {
        let challenge = header_text(refusal, "www-authenticate")?.strip_prefix("Bearer ")?;
        let parameter = |name: &str| {
            let (_, rest) = challenge.split_once(&format!("{name}=\""))?;
            rest.split('"').next()
        };
        let mut url = Url::parse(parameter("realm")?)
            .ok()
            .filter(|it| self.client.is_own(it))?;
        for name in ["service", "scope"] {
            url.query_pairs_mut()
                .extend_pairs(parameter(name).map(|value| (name, value)));
        }
        let body = self
            .client
            .get(&self.name.to_string(), &url, 0, None)
            .ok()?
            .into_body();
        let json = body
            .into_with_config()
            .limit(MAX_TOKEN_BYTES)
            .read_to_vec()
            .ok()?;
        let json: serde_json::Value = serde_json::from_slice(&json).ok()?;
        let token = json["token"].as_str().or(json["access_token"].as_str())?;
        format!("Bearer {token}").try_into().ok()
    }
}

/// As with Docker, a bare host is reached by TLS unless it is this computer.
fn with_scheme(address: &str) -> String {
    if address.contains("://") {
        return address.into();
    }
    let plain = format!("http://{address}");
    let is_loopback = Url::parse(&plain).is_ok_and(|url| match url.host() {
        Some(Host::Domain(name)) => name == "localhost",
        Some(Host::Ipv4(ip)) => ip.is_loopback(),
        Some(Host::Ipv6(ip)) => ip.is_loopback(),
        None => false,
    });
    if is_loopback {
        plain
    } else {
        format!("https://{address}")
    }
}
