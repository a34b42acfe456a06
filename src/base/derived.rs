//! Folders for files that are derived from another, and last as long as that stays as it is.
//!
//! Each has a note of its source's length, time and path. Whatever is in them can be made again.

use std::fs;
use std::hash::{DefaultHasher, Hasher};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::files::{self, Mapping, TEMPORARY_SUFFIX};
use crate::{Error, Result};

const NOTE: &str = "source.txt";
/// A temporary file that has not been written to for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(600);

/// Makes or finds the folder under `root` for the file that `mapping` has, which is at `path`.
pub fn folder(root: &Path, path: &Path, mapping: &Mapping) -> Result<PathBuf> {
    let real = path.canonicalize().map_err(Error::io("open", path))?;
    let note = (mapping.stamp().zip(real.to_str())).and_then(|(stamp, path)| note(stamp, path));
    let note = note.ok_or_else(|| {
        let path = path.display();
        Error::Input(format!(
            "{path} has no time, or a name that is not text; copy it"
        ))
    })?;
    let mut hasher = DefaultHasher::new();
    hasher.write(note.as_bytes());
    let folder = root.join(format!("{:016x}", hasher.finish()));
    if fs::read_to_string(folder.join(NOTE)).ok().as_ref() != Some(&note) {
        fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        files::write(&folder.join(NOTE), note.as_bytes())?;
    }
    Ok(folder)
}

/// Deletes the folders whose sources have changed or gone, and abandoned temporary files.
pub fn sweep(root: &Path) {
    let entries = |folder: &Path| folder.read_dir().into_iter().flatten().flatten();
    for folder in entries(root).map(|entry| entry.path()) {
        let Ok(then) = fs::read_to_string(folder.join(NOTE)) else {
            continue;
        };
        let now = then.split_once('\n').and_then(|(_, path)| {
            let file = fs::metadata(path).ok()?;
            note((file.len(), file.modified().ok()), path)
        });
        if now != Some(then) {
            let _ = fs::remove_dir_all(&folder);
        }
        for entry in entries(&folder) {
            let age = entry
                .metadata()
                .and_then(|it| it.modified())
                .map(|it| it.elapsed());
            if entry
                .file_name()
                .to_string_lossy()
                .ends_with(TEMPORARY_SUFFIX)
                && matches!(age, Ok(Ok(age)) if age > ABANDONED)
            {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

fn note((len, written): (u64, Option<SystemTime>), path: &str) -> Option<String> {
    let nanoseconds = written?.duration_since(UNIX_EPOCH).ok()?.as_nanos();
    Some(format!("{len} {nanoseconds}\n{path}"))
}

#[test]
fn a_folder_lasts_until_its_source_changes_or_goes() {
    let home = tempfile::tempdir().unwrap();
    let [root, source] = ["root", "source"].map(|name| home.path().join(name));
    let open = |content: &str| {
        files::write(&source, content.as_bytes()).unwrap();
        files::map(&source).unwrap()
    };
    let (old, new) = (open("old"), open("newer"));
    let [first, second, again] = [&old, &new, &new].map(|it| folder(&root, &source, it).unwrap());
    let [killed, busy] = ["a.part", "b.part"].map(|name| second.join(name));
    let file = fs::File::create(&killed).unwrap();
    file.set_modified(SystemTime::now() - 2 * ABANDONED)
        .unwrap();
    fs::write(&busy, "").unwrap();
    drop((file, old, new));
    sweep(&root);
    assert!(second == again && !first.exists() && !killed.exists() && busy.exists());
    fs::remove_file(&source).unwrap();
    sweep(&root);
    assert!(!second.exists());
}
