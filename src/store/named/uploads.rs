//! The files that a client of the server uploads, to create a model from.

use std::fs;
use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use indicatif::DecimalBytes;
use kiln_base::{Error, Result, files};
use sha2::{Digest as _, Sha256};

use super::{Digest, sharing};
use crate::folders;
use crate::layout::Store;

/// An upload that no model has been made of is deleted after this time.
const LIFETIME: Duration = Duration::from_secs(24 * 3600);
const BUFFER_BYTES: usize = 256 << 10;
/// The limits are checked again after this many bytes, since other uploads may be running. The disk
/// has to have room for them twice, so an upload never fills it.
const STRIDE: u64 = 32 << 20;

pub(super) fn path(store: &Store, digest: &Digest) -> PathBuf {
    store.uploads().join(digest.file_name())
}

/// Finds the file with this digest. One that a model already has comes first, so as to be shared.
pub(super) fn find(store: &Store, digest: &Digest) -> Option<PathBuf> {
    let stored = sharing::stored_files(store, digest).into_iter();
    stored.chain([path(store, digest)]).find(|it| it.is_file())
}

pub fn has_upload(digest: &Digest) -> Result<bool> {
    Ok(find(&Store::from_env()?, digest).is_some())
}

/// Keeps the bytes of `body` if they have this digest. All the uploads that wait to become models
/// may take `limit` bytes together.
pub fn receive_upload(digest: &Digest, body: impl Read, limit: u64) -> Result<()> {
    receive(&Store::from_env()?, digest, body, limit)
}

pub(super) fn receive(
    store: &Store,
    digest: &Digest,
    mut body: impl Read,
    limit: u64,
) -> Result<()> {
    let (folder, path) = (store.uploads(), path(store, digest));
    fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
    expire(store);
    files::replace(&path, |out| {
        let (mut hasher, mut buffer) = (Sha256::new(), vec![0; BUFFER_BYTES]);
        let mut allowance = 0;
        loop {
            let len = body.read(&mut buffer).map_err(|error| {
                Error::Input(format!("the upload broke off: {error}; send it again"))
            })?;
            if len == 0 {
                break;
            } else if len as u64 > allowance {
                out.flush().map_err(Error::io("write", &path))?;
                files::require_space(&folder, 2 * STRIDE)?;
                allowance = limit.saturating_sub(folders::size(&folder)).min(STRIDE);
            }
            allowance = allowance.checked_sub(len as u64).ok_or_else(|| {
                Error::Unsupported(format!("uploads may take {} together", DecimalBytes(limit)))
            })?;
            hasher.update(&buffer[..len]);
            out.write_all(&buffer[..len])
                .map_err(Error::io("write", &path))?;
        }
        match Digest::from(hasher) {
            found if found == *digest => Ok(()),
            found => Err(Error::Input(format!(
                "the upload has the digest {found}, and not {digest}; send it again"
            ))),
        }
    })
}

/// Deletes the uploads that no model was made of in time, as after a `create` that failed.
pub fn expire_uploads() {
    if let Ok(store) = Store::from_env() {
        expire(&store);
    }
}

fn expire(store: &Store) {
    let (Ok(folder), Ok(root)) = (store.uploads().canonicalize(), store.root.canonicalize()) else {
        return;
    };
    // Nothing is deleted outside the store, even through a link.
    if !folder.starts_with(root) {
        return;
    }
    for entry in folder.read_dir().into_iter().flatten().flatten() {
        let modified = entry.metadata().and_then(|file| file.modified());
        if modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > LIFETIME)) {
            let _ = fs::remove_file(entry.path());
        }
    }
}
