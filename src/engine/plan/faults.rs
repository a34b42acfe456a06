//! Why a plan cannot be opened.

use std::path::Path;

use kiln_base::Error;

pub fn needs_newer(path: &Path) -> Error {
    let path = path.display();
    Error::Plan(format!(
        "the plan {path} needs a newer Kiln; update, or run `kiln compile` again"
    ))
}

pub fn damaged(path: &Path, fault: impl std::fmt::Display) -> Error {
    let path = path.display();
    Error::Plan(format!(
        "the plan {path} is damaged ({fault}); make it again from its GGUF with `kiln compile`"
    ))
}
