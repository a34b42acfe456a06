//! Recognises the placeholders of Git LFS.

use std::path::Path;

use kiln_base::{Error, Result};

/// Refuses a Git LFS pointer, which a clone made without Git LFS has in place of each large file.
pub fn refuse_pointer(bytes: &[u8], path: &Path) -> Result<()> {
    if bytes.starts_with(b"version https://git-lfs") {
        let path = path.display();
        let fault = format!("{path} is a Git LFS pointer, not the file; run `git lfs pull`");
        return Err(Error::Input(fault));
    }
    Ok(())
}
