//! What a plan keeps of a named model besides its graph: its settings and its adapters.

use std::path::{Path, PathBuf};

use kiln_base::{Error, Result, files};
use serde_json::{Value, json};

use super::faults::damaged;
use super::{KNOWN, SETTINGS, container};

pub struct Attachments {
    /// The engine does not look into these.
    pub settings: Value,
    pub adapters: Vec<PathBuf>,
}

impl Attachments {
    /// Returns `None` for a file that is not a plan, or is one without attachments.
    pub fn read(plan: &Path) -> Result<Option<Self>> {
        if !container::is_plan(plan) {
            return Ok(None);
        }
        let bytes = files::map(plan)?;
        let (_, sections, _) = container::decode(&bytes, &KNOWN, plan)?;
        let Some(section) = sections.iter().find(|it| it.tag == SETTINGS) else {
            return Ok(None);
        };
        let json: Value = serde_json::from_slice(section.payload).map_err(|e| damaged(plan, e))?;
        let real = plan.canonicalize().map_err(Error::io("open", plan))?;
        let adapter = |entry: &Value| {
            let name = entry["name"].as_str().filter(|it| files::is_plain_name(it));
            let name = name.ok_or_else(|| damaged(plan, "an adapter has no name"))?;
            let path = real.with_file_name(name);
            match files::map(&path).is_ok_and(|it| entry["checksum"] == crc32fast::hash(&it)) {
                true => Ok(path),
                false => Err(Error::Plan(format!(
                    "the adapter of {} is missing or has changed; put {name} beside the plan, or run `kiln compile` again",
                    plan.display()
                ))),
            }
        };
        let adapters = json["adapters"].as_array().into_iter().flatten();
        Ok(Some(Self {
            adapters: adapters.map(adapter).collect::<Result<_>>()?,
            settings: json["settings"].clone(),
        }))
    }

    /// Copies the adapters beside the plan, so that it outlives their model, and returns the section.
    pub(super) fn write(&self, plan: &Path) -> Result<String> {
        let adapter = |source: &PathBuf| {
            let bytes = files::map(source)?;
            let checksum = crc32fast::hash(&bytes);
            // With this name, it cannot replace the adapter of another plan.
            let name = format!("adapter-{checksum:08x}.gguf");
            files::write(&plan.with_file_name(&name), &bytes)?;
            Ok(json!({"name": name, "checksum": checksum}))
        };
        let adapters = self
            .adapters
            .iter()
            .map(adapter)
            .collect::<Result<Value>>()?;
        Ok(json!({"settings": self.settings, "adapters": adapters}).to_string())
    }
}
