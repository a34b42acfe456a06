//! Lists and measures folders. One that is missing or unreadable counts as empty.

use std::env;
use std::path::{Path, PathBuf};

/// The folder that an environment variable names.
pub fn from_env(variable: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(variable).filter(|path| !path.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}

/// What lies exactly `depth` levels under `folder`, as sorted relative paths with `/` in them.
pub fn descendants(folder: &Path, depth: usize) -> Vec<String> {
    let entries = folder.read_dir().into_iter().flatten().flatten();
    let mut names: Vec<_> = entries
        .flat_map(|entry| entry.file_name().into_string())
        .collect();
    names.sort();
    if depth == 1 {
        return names;
    }
    let deeper = |name: String| {
        let below = descendants(&folder.join(&name), depth - 1).into_iter();
        below.map(move |rest| format!("{name}/{rest}"))
    };
    names.into_iter().flat_map(deeper).collect()
}

/// The size of the files among `names`.
pub fn size_of(folder: &Path, names: &[String]) -> u64 {
    let found = names.iter().flat_map(|name| folder.join(name).metadata());
    let sizes = found.filter(|kind| kind.is_file()).map(|file| file.len());
    sizes.fold(0, u64::saturating_add)
}

/// The size of the files directly in `folder`.
pub fn size(folder: &Path) -> u64 {
    size_of(folder, &descendants(folder, 1))
}
