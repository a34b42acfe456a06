//! Models that are split over files named `NAME-00001-of-00003.gguf` and so on.

use std::path::Path;

use kiln_base::{Error, Result};

use super::MAX_ENTRIES;
use super::read::ParsedFile;

/// Opens every part of the model that `given` belongs to, in order. `open` gives `None` for a file
/// that does not exist.
pub(super) fn complete(
    given: ParsedFile,
    open: impl Fn(&Path) -> Option<Result<ParsedFile>>,
) -> Result<Vec<ParsedFile>> {
    let path = &given.part.path;
    let count: usize = given.metadata.get("split.count")?.unwrap_or(1);
    if count <= 1 {
        return Ok(vec![given]);
    }
    let suffix = |index: usize| format!("-{:05}-of-{count:05}.gguf", index.saturating_add(1));
    let own_suffix = suffix(given.metadata.require("split.no")?);
    let name = path.file_name().and_then(|name| name.to_str());
    let Some(stem) = name.and_then(|name| name.strip_suffix(&own_suffix)) else {
        return Err(Error::Input(format!(
            "{} is one of {count} parts; rename it to end in {own_suffix}, beside the others",
            path.display()
        )));
    };

    let (mut files, mut tensors) = (Vec::new(), 0);
    for index in 0..count {
        let path = path.with_file_name(format!("{stem}{}", suffix(index)));
        let shown = path.display();
        let Some(file) = open(&path).transpose()? else {
            return Err(Error::Input(format!(
                "{shown} is missing; download all {count} parts of the model into one folder"
            )));
        };
        tensors += file.tensors.len();
        if file.metadata.get("split.no")? != Some(index) || tensors > MAX_ENTRIES {
            return Err(Error::Corrupt(format!("{shown} is not part of this model")));
        }
        files.push(file);
    }
    Ok(files)
}
