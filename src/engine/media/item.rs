//! One picture or sound, from when it has been decoded until its rows are no longer wanted.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};

use kiln_base::media::MediaKind;
use kiln_base::{Result, lock};
use kiln_text::MediaPiece;
use sha2::{Digest, Sha256};

use crate::models::projectors::{Pass, Piece, Processed};

/// This bit marks a pseudo-token.
const MEDIA_BIT: u32 = 1 << 31;

/// For each of a tower's outputs, its name and its rows.
pub type Rows = Vec<(String, Vec<f32>)>;

pub struct MediaItem {
    pub kind: MediaKind,
    /// A hash of all that its rows depend on.
    pub digest: [u8; 32],
    pub len: usize,
    pub grid_columns: Option<usize>,
    pub is_span: bool,
    layout: Arc<[Piece]>,
    /// The passes that have yet to run, unless they were shed, and the rows of those that have.
    progress: Mutex<(Option<VecDeque<Pass>>, Rows)>,
    /// What the passes hold. The lock above is held for a whole pass, which is too long to wait.
    input_bytes: AtomicUsize,
    pub rows: OnceLock<Rows>,
}

/// A prompt's file. It keeps the bytes, so that the item may shed what it made of them.
#[derive(Clone)]
pub struct PromptFile {
    pub item: Arc<MediaItem>,
    pub bytes: Arc<[u8]>,
}

/// Whether an id in a prompt stands for a row of a picture or a sound.
pub fn is_media(token: u32) -> bool {
    token & MEDIA_BIT != 0
}

impl MediaItem {
    pub fn new(kind: MediaKind, digest: [u8; 32], processed: Processed) -> Self {
        let rows = |piece: &Piece| match *piece {
            Piece::Rows(count) => count,
            Piece::Marker(_) => 0,
        };
        Self {
            kind,
            digest,
            len: processed.layout.iter().map(rows).sum(),
            grid_columns: processed.grid_columns,
            is_span: processed.is_span,
            layout: processed.layout.into(),
            progress: Mutex::new((Some(processed.passes.into()), Rows::new())),
            input_bytes: processed.bytes.into(),
            rows: OnceLock::new(),
        }
    }

    /// The size of its rows, or else of its passes.
    pub fn bytes(&self) -> usize {
        match self.rows.get() {
            Some(rows) => rows.iter().map(|it| size_of_val(&it.1[..])).sum(),
            None => self.input_bytes.load(Relaxed),
        }
    }

    /// Gives up its passes if none has run. Returns an item that has only the layout, which is all
    /// that a prompt needs where the prefix cache has the rest.
    pub fn shed(self: &Arc<Self>) -> Arc<Self> {
        if let Ok(mut progress) = self.progress.try_lock()
            && progress.1.is_empty()
            && self.rows.get().is_none()
        {
            progress.0 = None;
            self.input_bytes.store(0, Relaxed);
            return self.clone();
        }
        Arc::new(Self {
            layout: self.layout.clone(),
            progress: Mutex::default(),
            input_bytes: 0.into(),
            rows: OnceLock::new(),
            ..**self
        })
    }

    pub fn pieces(&self) -> Vec<MediaPiece> {
        let block = |index: u64| {
            let hash = Sha256::new()
                .chain_update(self.digest)
                .chain_update(index.to_le_bytes());
            let bytes: [u8; 32] = hash.finalize().into();
            bytemuck::cast::<_, [[u8; 4]; 8]>(bytes).map(|id| u32::from_le_bytes(id) | MEDIA_BIT)
        };
        let mut ids = (0..).flat_map(block);
        let piece = |piece: &Piece| match piece {
            Piece::Marker(text) => MediaPiece::Marker(text.clone()),
            &Piece::Rows(count) => MediaPiece::Rows(ids.by_ref().take(count).collect()),
        };
        self.layout.iter().map(piece).collect()
    }

    /// Gives the next pass to `run`, and keeps its rows. After an error the pass is still to come.
    /// `decode` is for passes that were shed.
    pub fn advance(
        &self,
        decode: impl FnOnce() -> Result<Processed>,
        run: impl FnOnce(&Pass) -> Result<Rows>,
    ) -> Result<()> {
        let (passes, done) = &mut *lock(&self.progress);
        let passes = match passes {
            Some(passes) => passes,
            None => {
                let processed = decode()?;
                self.input_bytes.store(processed.bytes, Relaxed);
                passes.insert(processed.passes.into())
            }
        };
        if let Some(pass) = passes.front() {
            let rows = run(pass)?;
            match done.is_empty() {
                true => *done = rows,
                false => (done.iter_mut().zip(rows)).for_each(|(all, new)| all.1.extend(new.1)),
            }
            passes.pop_front();
        }
        if passes.is_empty() {
            self.rows.get_or_init(|| std::mem::take(done));
        }
        Ok(())
    }
}
