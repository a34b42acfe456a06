//! The hub's search, with the parameters that `huggingface_hub.list_models` sends.

use kiln_base::Result;
use kiln_base::progress::Silent;

use super::Hub;
use crate::SearchHit;
use crate::name::HubName;

const MAX_HITS: usize = 30;

impl Hub {
    pub fn search(&self, query: &str) -> Result<Vec<SearchHit>> {
        let mut url = self.client.url("api/models", None);
        url.query_pairs_mut()
            .append_pair("search", query)
            .append_pair("filter", "gguf")
            .append_pair("sort", "downloads")
            .append_pair("limit", &MAX_HITS.to_string());
        let ask = || self.json("the list of models", &url);
        let mut hits: Vec<SearchHit> = self.client.retry(&Silent, ask)?;
        hits.retain(|hit| HubName::parse(&hit.id).is_some());
        hits.truncate(MAX_HITS);
        Ok(hits)
    }
}
