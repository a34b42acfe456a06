//! The hub's search, with the parameters that `huggingface_hub.list_models` sends.

use kiln_base::Result;
use kiln_base::progress::Silent;
use url::Url;

use super::Hub;
use crate::SearchHit;
use crate::name::HubName;
use crate::net::RequestFailure;

const MAX_HITS: usize = 30;
const MAX_BYTES: u64 = 4 << 20;

impl Hub {
    pub fn search(&self, query: &str) -> Result<Vec<SearchHit>> {
        let mut url = self.client.url("api/models", None);
        url.query_pairs_mut()
            .append_pair("search", query)
            .append_pair("filter", "gguf")
            .append_pair("sort", "downloads")
            .append_pair("limit", &MAX_HITS.to_string());
        let mut hits = self.client.retry(&Silent, || self.hits(&url))?;
        hits.retain(|hit| HubName::parse(&hit.id).is_some());
        hits.truncate(MAX_HITS);
        Ok(hits)
    }

    /// No token is sent, so that the server's clients cannot list its owner's private repositories.
    fn hits(&self, url: &Url) -> Result<Vec<SearchHit>, RequestFailure> {
        let response = self.client.get("the search", url, 0, None)?;
        let status = response.status();
        let body = response.into_body().into_with_config();
        let bytes = body.limit(MAX_BYTES).read_to_vec();
        let bytes = bytes.map_err(|e| RequestFailure::transient(format!("cannot search: {e}")))?;
        serde_json::from_slice(&bytes).map_err(|_| {
            RequestFailure::fatal(format!(
                "the hub answered the search with {status} and no list; give owner/repo, or check HF_ENDPOINT"
            ))
        })
    }
}
