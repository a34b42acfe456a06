//! One picture or sound, from when it has been decoded until its rows are no longer wanted.

use std::collections::VecDeque;
use std::sync::{Mutex, OnceLock};

use kiln_base::lock;
use kiln_base::media::MediaKind;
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
    layout: Vec<Piece>,
    /// The passes that have yet to run, and the rows of those that have.
    progress: Mutex<(VecDeque<Pass>, Rows)>,
    pub rows: OnceLock<Rows>,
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
            layout: processed.layout,
            progress: Mutex::new((processed.passes.into(), Rows::new())),
            rows: OnceLock::new(),
        }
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
    pub fn advance<E>(&self, run: impl FnOnce(&Pass) -> Result<Rows, E>) -> Result<(), E> {
        let (passes, done) = &mut *lock(&self.progress);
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
