//! The on-disk cache for an adapter: its check results, its tuning and its compiled pipelines. All
//! of it can be computed again, so a file that is missing, damaged or cannot be written only costs
//! time.

use std::path::{Path, PathBuf};

use kiln_backend::Schedules;
use kiln_base::{Error, Result, files};
use serde_json::{Value, json};

use super::tiers::{Grade, Tier};

/// Drivers never drop an entry, so a larger cache starts afresh.
const MAX_PIPELINE_BYTES: usize = 64 << 20;

pub type Verdict = std::result::Result<(), String>;

#[derive(Clone, Debug)]
pub struct AdapterCache {
    folder: PathBuf,
    key: String,
}

impl AdapterCache {
    pub fn new(folder: &Path, key: String) -> Self {
        let folder = folder.join(format!("{:08x}", crc32fast::hash(key.as_bytes())));
        Self { folder, key }
    }

    fn write(&self, name: &str, bytes: &[u8]) -> Result<()> {
        std::fs::create_dir_all(&self.folder).map_err(Error::io("create", &self.folder))?;
        files::write(&self.folder.join(name), bytes)
    }

    fn entry(&self, name: &str) -> Option<Value> {
        let bytes = files::map(&self.folder.join(format!("{name}.json"))).ok()?;
        let entry: Value = serde_json::from_slice(&bytes).ok()?;
        (entry["adapter"] == *self.key).then(|| entry[name].clone())
    }

    fn set_entry(&self, name: &str, value: Value) -> Result<()> {
        let entry = json!({ "adapter": self.key, name: value });
        self.write(&format!("{name}.json"), format!("{entry:#}\n").as_bytes())
    }

    pub fn grade(&self, tier: Tier) -> Option<Grade> {
        serde_json::from_value(self.entry(tier.name())?).ok()
    }

    pub fn set_grade(&self, tier: Tier, grade: Grade) {
        let _ = self.set_entry(tier.name(), json!(grade));
    }

    /// Returns what the check with this key found: nothing wrong, or a fault.
    pub fn verdict(&self, check: u32) -> Option<Verdict> {
        serde_json::from_value(self.entry(&format!("check-{check:08x}"))?).ok()
    }

    pub fn set_verdict(&self, check: u32, verdict: &Verdict) {
        let _ = self.set_entry(&format!("check-{check:08x}"), json!(verdict));
    }

    pub fn schedules(&self) -> Schedules {
        let entry = self.entry("schedules").map(serde_json::from_value);
        entry.and_then(Result::ok).unwrap_or_default()
    }

    pub fn add_schedules(&self, new: &Schedules) -> Result<()> {
        let mut all = self.schedules();
        all.extend(new.clone());
        self.set_entry("schedules", json!(all))
    }

    /// Reads the pipeline cache. A driver may crash on a damaged one, so the file has a checksum.
    pub fn pipelines(&self) -> Option<Vec<u8>> {
        let bytes = files::map(&self.folder.join("pipelines")).ok()?;
        let (data, checksum) = bytes.split_last_chunk()?;
        let is_sound = data.len() <= MAX_PIPELINE_BYTES
            && crc32fast::hash(data) == u32::from_le_bytes(*checksum);
        is_sound.then(|| data.to_vec())
    }

    pub fn set_pipelines(&self, mut data: Vec<u8>) {
        data.extend(crc32fast::hash(&data).to_le_bytes());
        let _ = self.write("pipelines", &data);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_damaged_or_another_adapter_s_counts_as_missing() {
        let folder = tempfile::tempdir().unwrap();
        let cache = AdapterCache::new(folder.path(), "one".into());
        let schedule = |key: &str| Schedules::from([(key.into(), "fast".into())]);
        cache.set_grade(Tier::F16, Grade::Slow);
        cache.set_pipelines(vec![1, 2, 3]);
        cache.add_schedules(&schedule("a")).unwrap();
        cache.add_schedules(&schedule("b")).unwrap();
        assert_eq!(cache.grade(Tier::F16), Some(Grade::Slow));
        assert_eq!(cache.pipelines(), Some(vec![1, 2, 3]));
        assert_eq!(cache.schedules().len(), 2);

        let other = AdapterCache {
            key: "two".into(),
            ..cache.clone()
        };
        assert!(other.grade(Tier::F16).is_none() && other.schedules().is_empty());
        for name in ["pipelines", "schedules.json"] {
            cache.write(name, b"{\"adapter\": ").unwrap();
        }
        assert!(cache.pipelines().is_none() && cache.schedules().is_empty());
    }
}
