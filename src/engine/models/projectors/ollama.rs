//! Ollama's towers.

use kiln_base::Result;

use super::file::ProjectorFile;

pub fn has_towers(_: &std::path::Path) -> bool {
    false
}

pub fn translate(_: &mut ProjectorFile) -> Result<()> {
    Ok(())
}
