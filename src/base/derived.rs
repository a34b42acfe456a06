//! Folders for files that are derived from another, and last as long as that stays as it is.
//!
//! Each has a note of its source's length, times and path, and is named by a hash of that. Whatever
//! is in them can be made again.

use std::fs::{self, DirEntry, File};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::files::{self, Mapping, TEMPORARY_SUFFIX};
use crate::mapping::Stamp;
use crate::progress::Progress;
use crate::{Error, Result};

const NOTE: &str = "source.txt";

/// A folder that no other process writes to while this lasts.
pub struct DerivedFolder {
    pub path: PathBuf,
    _lock: File,
}

impl DerivedFolder {
    /// Makes or finds the folder under `root` for the file that `mapping` has, which is at `source`.
    /// It deletes what a writer that was killed has left there.
    pub fn open(
        root: &Path,
        (source, mapping): (&Path, &Mapping),
        progress: &dyn Progress,
    ) -> Result<Self> {
        let (shown, real) = (source.display(), source.canonicalize());
        let real = real.map_err(Error::io("open", source))?;
        let note = (mapping.stamp().zip(real.to_str())).and_then(|(stamp, real)| note(stamp, real));
        let note = note.ok_or_else(|| {
            Error::Input(format!(
                "{shown} has no time, or a name that is not text; copy it"
            ))
        })?;
        let path = root.join(name(&note));
        fs::create_dir_all(&path).map_err(Error::io("create", &path))?;
        let notice = format!("waiting for another Kiln that is preparing {shown}");
        let _lock = files::lock_file(&path.join("lock"), || progress.notice(&notice))?;
        let is_unfinished =
            |it: &DirEntry| it.file_name().to_string_lossy().ends_with(TEMPORARY_SUFFIX);
        for entry in entries(&path).filter(is_unfinished) {
            let _ = fs::remove_file(entry.path());
        }
        if fs::read_to_string(path.join(NOTE)).ok().as_ref() != Some(&note) {
            files::write(&path.join(NOTE), note.as_bytes())?;
        }
        Ok(Self { path, _lock })
    }
}

/// Deletes the folders whose sources have changed or gone. A source that is only out of reach, as on
/// a drive that is not mounted, keeps its folder.
pub fn sweep(root: &Path) {
    for entry in entries(root) {
        let then = fs::read_to_string(entry.path().join(NOTE)).unwrap_or_default();
        let Some((_, source)) = then
            .split_once('\n')
            .filter(|_| entry.file_name() == *name(&then))
        else {
            continue;
        };
        let is_stale = match fs::metadata(source) {
            Ok(now) => note(&Stamp::from(now), source).as_ref() != Some(&then),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                // The store removes a model's folders with it.
                let source = Path::new(source);
                entries(files::folder_of(source)).next().is_some()
                    || (files::folder_of(root).canonicalize())
                        .is_ok_and(|it| source.starts_with(it))
            }
            Err(_) => false,
        };
        if is_stale {
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = DirEntry> + use<> {
    folder.read_dir().into_iter().flatten().flatten()
}

fn note(stamp: &Stamp, source: &str) -> Option<String> {
    Some(format!("{}\n{source}", stamp.to_line()?))
}

/// FNV-1a, since the standard library's hash may change between its versions.
fn name(note: &str) -> String {
    let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    format!("{:016x}", note.bytes().fold(0xcbf2_9ce4_8422_2325, step))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::progress::Silent;

    fn open(root: &Path, source: &Path) -> PathBuf {
        let mapping = files::map(source).unwrap();
        (DerivedFolder::open(root, (source, &mapping), &Silent).unwrap()).path
    }

    #[test]
    fn a_folder_lasts_until_its_source_changes_or_goes() {
        let home = tempfile::tempdir().unwrap();
        let [root, drive, away] = ["store/root", "drive", "away"].map(|it| home.path().join(it));
        let source = drive.join("source");
        fs::create_dir(&drive).unwrap();
        let [first, second] = ["old", "newer"].map(|content| {
            fs::write(&source, content).unwrap();
            open(&root, &source)
        });
        let (killed, foreign) = (second.join("a.part"), root.join("foreign"));
        fs::write(&killed, "").unwrap();
        fs::create_dir(&foreign).unwrap();
        fs::copy(first.join(NOTE), foreign.join(NOTE)).unwrap();
        assert!(open(&root, &source) == second && !killed.exists());
        sweep(&root);
        assert!(!first.exists() && second.exists() && foreign.exists());

        fs::rename(&drive, away).unwrap();
        fs::create_dir(&drive).unwrap();
        sweep(&root);
        assert!(second.exists(), "an empty folder may be a mount point");
        fs::write(drive.join("other"), "").unwrap();
        sweep(&root);
        assert!(!second.exists());
    }

    #[cfg(unix)]
    #[test]
    fn a_source_that_was_written_with_its_time_kept_gets_another_folder() {
        let home = tempfile::tempdir().unwrap();
        let source = home.path().join("source");
        let [first, second] = ["old", "new"].map(|content| {
            // File times are as coarse as the kernel's tick.
            std::thread::sleep(std::time::Duration::from_millis(20));
            fs::write(&source, content).unwrap();
            (File::open(&source)
                .unwrap()
                .set_modified(std::time::UNIX_EPOCH))
            .unwrap();
            open(home.path(), &source)
        });
        assert_ne!(first, second);
    }
}
