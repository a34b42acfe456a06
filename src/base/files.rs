//! Reading and replacing files.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard};

use tempfile::NamedTempFile;

use crate::progress::Progress;
use crate::{Error, Result, lock};

pub use crate::mapping::{Mapping, map, read_ahead, survive_truncation};

/// How the name of a temporary file ends.
pub const TEMPORARY_SUFFIX: &str = ".part";

/// The temporary files that this process is writing.
static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

/// What kind of file [`replace_as`] writes.
#[derive(Clone, Copy, PartialEq)]
pub enum FileKind {
    Ordinary,
    /// Only its owner may read it. On Windows it inherits its folder's permissions.
    Private,
    /// A private file with a checksum that can be made again, so nothing waits for the disk.
    PrivateCache,
}

/// Writes `path` whole or not at all: `fill` writes a temporary file, which is then renamed.
pub fn replace(path: &Path, fill: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
    replace_as(FileKind::Ordinary, path, fill)
}

pub fn replace_as(
    kind: FileKind,
    path: &Path,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let failed = || Error::io("write", path);
    if path.metadata().is_ok_and(|kind| !kind.is_file()) {
        return Err(failed()(io::Error::other("not a regular file")));
    }
    let (_listed, temporary) = temporary_in(folder_of(path), kind).map_err(failed())?;
    let mut writer = BufWriter::new(temporary.as_file());
    fill(&mut writer)?;
    writer.flush().map_err(failed())?;
    drop(writer);
    if kind != FileKind::PrivateCache {
        temporary.as_file().sync_all().map_err(failed())?;
    }
    temporary.persist(path).map_err(|e| failed()(e.error))?;
    Ok(())
}

/// Locks `path` until the result is dropped. If another process has it, this calls `on_wait` and
/// waits. The file must outlive its users: a waiter and a newcomer would else lock different ones.
pub fn lock_file(path: &Path, on_wait: impl FnOnce()) -> Result<File> {
    let file = File::create(path).map_err(Error::io("write", path))?;
    let locked = file.try_lock().or_else(|error| match error {
        std::fs::TryLockError::Error(error) => Err(error),
        std::fs::TryLockError::WouldBlock => {
            on_wait();
            file.lock()
        }
    });
    locked.map(|()| file).map_err(Error::io("lock", path))
}

/// A temporary file's entry in [`UNFINISHED`].
struct Listed(PathBuf);

impl Drop for Listed {
    fn drop(&mut self) {
        unfinished().retain(|path| *path != self.0);
    }
}

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    lock(&UNFINISHED)
}

fn temporary_in(folder: &Path, kind: FileKind) -> io::Result<(Listed, NamedTempFile)> {
    let (mut list, mut builder) = (unfinished(), tempfile::Builder::new());
    builder.prefix(".kiln-").suffix(TEMPORARY_SUFFIX);
    let temporary = match kind {
        FileKind::Ordinary => builder.make_in(folder, |name| File::create_new(name))?,
        FileKind::Private | FileKind::PrivateCache => builder.tempfile_in(folder)?,
    };
    list.push(temporary.path().into());
    Ok((Listed(temporary.path().into()), temporary))
}

/// Deletes the temporary files of the writes in progress, and blocks any later write. Call it just
/// before the process ends.
pub fn abandon_writes() {
    let list = unfinished();
    for path in list.iter() {
        let _ = std::fs::remove_file(path);
    }
    std::mem::forget(list);
}

/// Creates a folder that only its owner can enter, or makes an existing one so.
pub fn create_private_folder(path: &Path) -> Result<()> {
    std::fs::create_dir_all(path).map_err(Error::io("create", path))?;
    #[cfg(unix)]
    {
        let owner_only = std::os::unix::fs::PermissionsExt::from_mode(0o700);
        std::fs::set_permissions(path, owner_only).map_err(Error::io("protect", path))?;
    }
    Ok(())
}

/// Calls [`replace`] with content that is already in memory.
pub fn write(path: &Path, bytes: &[u8]) -> Result<()> {
    replace(path, |out| {
        out.write_all(bytes).map_err(Error::io("write", path))
    })
}

/// Gives the content of `source` a new name: by a hard link, or else, as on another disk, by a copy.
pub fn link_or_copy(source: &Path, target: &Path, progress: &dyn Progress) -> Result<()> {
    // A link to a symbolic link would not keep the content.
    let real = source.canonicalize().map_err(Error::io("open", source))?;
    if std::fs::hard_link(&real, target).is_ok() {
        return Ok(());
    }
    let mut file = File::open(&real).map_err(Error::io("open", source))?;
    let size = file.metadata().map_err(Error::io("open", source))?.len();
    require_space(folder_of(target), size)?;
    let (shown, size) = (source.display(), indicatif::DecimalBytes(size));
    progress.notice(&format!(
        "copying {shown}, of {size}, which cannot be linked"
    ));
    replace(target, |out| {
        io::copy(&mut file, out)
            .map(drop)
            .map_err(Error::io("copy", source))
    })
}

/// Refuses work that would fill the disk of `folder`. A disk that does not report its free space is
/// assumed to have room.
pub fn require_space(folder: &Path, bytes: u64) -> Result<()> {
    #[cfg(not(target_family = "wasm"))]
    let free = fs4::available_space(folder).ok();
    #[cfg(target_family = "wasm")]
    let free = None;
    match free {
        Some(free) if free < bytes => Err(Error::Input(format!(
            "this needs {} in {}, and {} is free; free some disk space, or use another disk",
            indicatif::DecimalBytes(bytes),
            folder.display(),
            indicatif::DecimalBytes(free)
        ))),
        _ => Ok(()),
    }
}

pub fn folder_of(path: &Path) -> &Path {
    let parent = path.parent().filter(|p| !p.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}

/// Refuses an output that is one of the inputs, by whatever path or link.
pub fn refuse_to_replace<'a>(
    inputs: impl IntoIterator<Item = &'a Path>,
    output: &Path,
) -> Result<()> {
    #[cfg(unix)]
    let identity = |path: &Path| {
        use std::os::unix::fs::MetadataExt;
        path.metadata().ok().map(|file| (file.dev(), file.ino()))
    };
    // This misses a hard link, but replacing one leaves the file under its other name.
    #[cfg(not(unix))]
    let identity = |path: &Path| path.canonicalize().ok();
    let own = identity(output);
    match inputs
        .into_iter()
        .find(|input| own.is_some() && identity(input) == own)
    {
        Some(input) => Err(Error::Input(format!(
            "the output would replace the input {}; give it another name",
            input.display()
        ))),
        None => Ok(()),
    }
}

/// Whether `name`, joined to a folder, stays directly inside it on every platform.
pub fn is_plain_name(name: &str) -> bool {
    let special = |c: char| c.is_control() || "/\\:".contains(c);
    !name.is_empty() && !name.starts_with('.') && !name.contains(special)
}

/// Reads a prompt or another text of the user's, which may come from a pipe.
pub fn read_text(path: &Path) -> Result<Vec<u8>> {
    read_text_from(File::open(path).map_err(Error::io("read", path))?, path)
}

/// Does what [`read_text`] does for a stream, which error messages call `path`.
pub fn read_text_from(source: impl Read, path: &Path) -> Result<Vec<u8>> {
    const LIMIT: usize = 64 << 20;
    let bytes = take(source, LIMIT + 1, path)?;
    match bytes.len() {
        ..=LIMIT => Ok(bytes),
        _ => Err(Error::Input(format!(
            "{} is over 64 MiB; give a shorter text",
            path.display()
        ))),
    }
}

/// Reads the first `limit` bytes of a file, which may be a pipe.
pub fn read_at_most(path: &Path, limit: usize) -> Result<Vec<u8>> {
    take(
        File::open(path).map_err(Error::io("read", path))?,
        limit,
        path,
    )
}

fn take(source: impl Read, limit: usize, path: &Path) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    let read = source.take(limit as u64).read_to_end(&mut bytes);
    read.map(|_| bytes).map_err(Error::io("read", path))
}

/// Whether `path` is a regular file that starts with `magic`.
pub fn starts_with<const N: usize>(path: &Path, magic: &[u8; N]) -> bool {
    let mut start = [0; N];
    let mut read = || File::open(path)?.read_exact(&mut start);
    path.is_file() && read().is_ok() && start == *magic
}
