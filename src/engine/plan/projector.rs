//! What a plan keeps of a projector: where its file is, and the program of each of its towers.

use std::path::Path;

use kiln_base::progress::Silent;
use kiln_base::{Result, files};
use kiln_formats::gguf::Gguf;
use serde_json::{Map, Value, json};

use super::faults::damaged;
use super::manifest::{Manifest, fingerprint};
use super::{KNOWN, PROJECTOR, TARGET_KEY, container, read_target, write_target};
use crate::models::projectors::{Projector, TokenLimits};

/// Returns the section. A plan that is to stand alone gets the projector's file beside it.
pub(super) fn write(projector: &Projector, is_packed: bool, plan: &Path) -> Result<String> {
    let gguf = projector.gguf();
    // With this name, it cannot replace the projector of another plan.
    let beside = plan.with_file_name(format!("projector-{:08x}.gguf", fingerprint(gguf)));
    let manifest = if is_packed {
        if !beside.exists() {
            files::link_or_copy(gguf.path(), &beside, &Silent)?;
        }
        Manifest::new(&Gguf::open_any(&beside)?, plan)?
    } else {
        Manifest::new(gguf, plan)?
    };
    let towers = projector.towers.iter();
    let towers =
        Map::from_iter(towers.map(|it| (it.kind().name().into(), write_target(&it.program))));
    Ok(json!({"weights": manifest.to_json(), "towers": towers}).to_string())
}

/// Opens a plan's projector. Returns `None` for a file that is not a plan, or is one without any.
pub fn open_projector(plan: &Path, limits: TokenLimits, fuse: bool) -> Result<Option<Projector>> {
    if !container::is_plan(plan) {
        return Ok(None);
    }
    let bytes = files::map(plan)?;
    let (_, sections, _) = container::decode(&bytes, &KNOWN, plan)?;
    let Some(section) = sections.iter().find(|it| it.tag == PROJECTOR) else {
        return Ok(None);
    };
    let json: Value = serde_json::from_slice(section.payload).map_err(|e| damaged(plan, e))?;
    let manifest = Manifest::from_json(&json["weights"]);
    let manifest = manifest.ok_or_else(|| damaged(plan, "it does not name its projector"))?;
    let mut projector = Projector::new(manifest.find_with(plan, Gguf::open_any)?, limits, fuse)?;
    for tower in &mut projector.towers {
        // A tower's inputs are not a part of the format, so another version's program is of no use.
        let target = &json["towers"][tower.kind().name()];
        if fuse && target["key"] == TARGET_KEY {
            tower.program = read_target(target).map_err(|fault| damaged(plan, fault))?;
        }
    }
    Ok(Some(projector))
}
