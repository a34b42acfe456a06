//! From a picture to the steps of a vision transformer.
//!
//! Each *view*, which is a tile or the whole picture, is one step. Its patches are that step's tokens,
//! and each square of `merge` by `merge` patches gives one of its outputs.

use std::sync::Arc;

use kiln_base::{Cause, Error, Result};
use kiln_ir::{Step, Value};
use kiln_media::{Filter, Picture};

use super::file::{ProjectorFile, TowerTensor, bad_tensor};
use super::sizing::{Cut, Sizing, TokenLimits};
use super::{Pass, Piece, Processed, Processor, give};
use crate::models::blocks::GROUPS;
use crate::models::net::Net;

/// The inputs of a patch: its normalised pixels, and its position embedding.
const PIXELS: &str = "pixels";
const PLACES: &str = "places";
const TABLE: &str = "v.position_embd.weight";

/// These bound what a file's keys can make Kiln allocate. Qwen's largest picture has this many patches.
const MAX_PATCHES: usize = 1 << 16;
const MAX_PATCH: usize = 32;
const MAX_MERGE: usize = 8;
const MAX_SIDE: usize = 1 << 14;
/// No tiled picture has more tokens.
const MAX_TOKENS: usize = 1 << 14;

/// A family's preprocessing.
#[derive(Clone)]
pub struct Vision {
    pub patch: usize,
    pub merge: usize,
    /// A channel's value, from 0 to 1, becomes `(value - mean) / std`.
    pub mean: [f32; 3],
    pub std: [f32; 3],
    pub filter: Filter,
    pub sizing: Sizing,
    /// The side, in patches, of the windows that some layers attend within.
    pub window: Option<usize>,
    pub markers: Markers,
    /// Whether the text model's M-RoPE gets each token's row and column.
    pub has_grid_positions: bool,
    /// Whether a picture's tokens attend to each other both ways in the text model.
    pub is_span: bool,
    pub(super) places: Option<(Places, TowerTensor)>,
    pub(super) token_limit: usize,
}

/// The text around a picture's rows.
#[derive(Clone, Copy)]
pub struct Markers {
    /// What the chat template writes for a picture.
    pub placeholder: &'static str,
    pub open: &'static str,
    /// Before each tile, given its row and its column from 1.
    pub tile: fn(usize, usize) -> String,
    pub after_tile_row: &'static str,
    pub after_tiles: &'static str,
    pub before_whole: &'static str,
    /// Between the lines of tokens in the view of the whole picture.
    pub line_break: &'static str,
    pub close: &'static str,
}

/// How a patch's position embedding comes from the learned table.
#[derive(Clone, Copy)]
pub enum Places {
    /// The table is a square grid, which is resampled to the view's, with antialiasing.
    Resampled,
    /// The same, by bilinear interpolation with the corners aligned.
    Interpolated,
    /// The table has a half for columns and a half for rows, whose entries are added.
    Axes,
}

/// For each line of a grid, the first line of the table that it takes from, and the weights from there.
type Taps = Vec<(usize, Vec<f64>)>;

impl Markers {
    pub const fn around(
        placeholder: &'static str,
        open: &'static str,
        close: &'static str,
    ) -> Self {
        Self {
            placeholder,
            open,
            tile: |_, _| String::new(),
            after_tile_row: "",
            after_tiles: "",
            before_whole: "",
            line_break: "",
            close,
        }
    }
}

impl Net<'_> {
    /// A length in pixels, such as the side of a tile.
    pub(super) fn side_or(&self, key: &str, default: usize) -> Result<usize> {
        match self.source.optional_count(key)?.unwrap_or(default) {
            side @ 1..=MAX_SIDE => Ok(side),
            side => Err(self.source.bad_key(key, &format!("is {side}"))),
        }
    }
}

impl Vision {
    /// What the keys say, for a family that stretches a picture to the tower's own size. Its file
    /// overrides the rest.
    pub fn read(net: &Net, merge: usize, markers: Markers) -> Result<Self> {
        let channels = |key, is_valid: fn(f32) -> bool| {
            let numbers: Vec<f32> = net.source.get(key)?.unwrap_or_default();
            let numbers = <[f32; 3]>::try_from(numbers)
                .ok()
                .filter(|it| it.map(is_valid) == [true; 3]);
            numbers.ok_or_else(|| net.source.bad_key(key, "is not three numbers"))
        };
        let patch = net.source.count("patch_size")?;
        if patch > MAX_PATCH || !(1..=MAX_MERGE).contains(&merge) {
            return Err(net
                .source
                .bad_key("patch_size", "or the merging is impossible"));
        }
        Ok(Self {
            patch,
            merge,
            mean: channels("image_mean", f32::is_finite)?,
            std: channels("image_std", f32::is_normal)?,
            filter: Filter::Bicubic,
            sizing: Sizing::Square(net.side_or("image_size", patch * merge)?),
            window: None,
            markers,
            has_grid_positions: false,
            is_span: false,
            places: None,
            token_limit: MAX_TOKENS,
        })
    }

    /// The side of the square of pixels that becomes one token.
    pub fn unit(&self) -> usize {
        self.patch * self.merge
    }

    /// Starts the graph: each patch's pixels, through the convolution that has the patch as its stride.
    pub fn embed(&self, net: &mut Net) -> Result<Value> {
        let pixels = net.input(PIXELS, 3 * self.patch.pow(2))?;
        net.kernel(pixels, "v.patch_embd")
    }

    /// Adds the learned position embeddings. They depend on a view's size, so the host looks them up.
    pub fn add_places(
        &mut self,
        net: &mut Net,
        file: &ProjectorFile,
        x: Value,
        how: Places,
    ) -> Result<Value> {
        net.source.tensor(TABLE)?;
        let table = file.tensor(TABLE)?;
        let (width, rows) = table.shape();
        let fits = match how {
            Places::Resampled | Places::Interpolated => rows.isqrt().pow(2) == rows,
            Places::Axes => rows.is_multiple_of(2),
        };
        if !fits {
            return Err(bad_tensor(TABLE, "has the wrong shape"));
        }
        self.places = Some((how, table));
        let places = net.input(PLACES, width)?;
        net.add(x, places)
    }

    pub(super) fn done(self) -> Result<Processor> {
        Ok(Processor::Vision(self.into()))
    }

    /// Applies the user's limits, and checks the sizes that came from the file.
    pub(super) fn within(&self, limits: TokenLimits) -> Result<Self> {
        let (unit, view_limit) = (self.unit(), MAX_PATCHES / self.merge.pow(2));
        let [least, most] = [limits.least, limits.most].map(|it| it.map(|it| it.min(view_limit)));
        let sizing = self.sizing.with_limits(TokenLimits { least, most }, unit);
        let is_whole = match sizing {
            Sizing::Square(side) | Sizing::Tiles { side, .. } | Sizing::Grid { side, .. } => {
                side.is_multiple_of(unit)
            }
            _ => true,
        };
        if !is_whole || sizing.largest_view(unit) > view_limit {
            let fault = "the projector's sizes of pictures and of patches do not fit together";
            return Err(Error::Corrupt(fault.into()));
        }
        let token_limit = limits.most.unwrap_or(MAX_TOKENS).min(MAX_TOKENS);
        match sizing.cut_within([unit; 2], unit, token_limit).tokens(unit) {
            least if least > token_limit => Err(Cause::TooFewImageTokens { least }.into()),
            _ => Ok(Self {
                sizing,
                token_limit,
                ..self.clone()
            }),
        }
    }

    /// The most tokens of one view.
    pub(super) fn most_tokens(&self) -> usize {
        self.sizing.largest_view(self.unit()).min(self.token_limit)
    }

    pub(super) fn largest_pass(&self) -> usize {
        self.most_tokens() * self.merge.pow(2)
    }

    pub(super) fn process(
        self: &Arc<Self>,
        bytes: &[u8],
        admit: &dyn Fn(usize) -> Result<()>,
    ) -> Result<Processed> {
        let (picture, unit) = (Picture::decode(bytes)?, self.unit());
        let cut = (self.sizing).cut_within([picture.width, picture.height], unit, self.token_limit);
        admit(cut.tokens(unit))?;
        let pass = |view: Picture| -> Pass {
            let vision = self.clone();
            Box::new(move |blank| vision.step(&view, blank))
        };
        let views = self.views(picture, &cut);
        Ok(Processed {
            layout: self.layout(&cut),
            bytes: views.iter().map(|view| view.rgb.len()).sum(),
            passes: views.into_iter().map(pass).collect(),
            grid_columns: self.has_grid_positions.then(|| cut.whole[0] / unit),
            is_span: self.is_span,
        })
    }

    /// The tiles line by line, and then the whole picture.
    fn views(&self, mut picture: Picture, cut: &Cut) -> Vec<Picture> {
        let resize = |picture: &Picture, [width, height]: [usize; 2]| {
            picture.resize(width, height, self.filter)
        };
        if let Some(size) = cut.first {
            picture = resize(&picture, size);
        }
        let ([columns, rows], side, mut views) = (cut.grid, cut.side, Vec::new());
        if rows > 0 {
            let canvas = resize(&picture, [columns * side, rows * side]);
            let tile = |at| canvas.crop(at % columns * side, at / columns * side, side, side);
            views.extend((0..columns * rows).map(tile));
            if cut.first.is_some() {
                picture = canvas;
            }
        }
        views.push(resize(&picture, cut.whole));
        views
    }

    fn layout(&self, cut: &Cut) -> Vec<Piece> {
        let (markers, unit) = (self.markers, self.unit());
        let marker = |text: &str| Piece::Marker(text.into());
        let mut layout = vec![marker(markers.open)];
        for row in 1..=cut.grid[1] {
            for column in 1..=cut.grid[0] {
                layout.push(Piece::Marker((markers.tile)(row, column)));
                layout.push(Piece::Rows((cut.side / unit).pow(2)));
            }
            layout.push(marker(markers.after_tile_row));
        }
        if cut.grid[1] > 0 {
            layout.push(marker(markers.after_tiles));
        }
        for line in 0..cut.whole[1] / unit {
            layout.push(marker(match line {
                0 => markers.before_whole,
                _ => markers.line_break,
            }));
            layout.push(Piece::Rows(cut.whole[0] / unit));
        }
        layout.push(marker(markers.close));
        layout
    }

    fn step(&self, view: &Picture, blank: &dyn Fn(usize) -> Step) -> Step {
        let (columns, rows) = (view.width / self.patch, view.height / self.patch);
        let mut step = blank(columns * rows);

        // The patches go window by window, so that each window is a span.
        let window = self.window.unwrap_or(columns.max(rows));
        let mut order = Vec::new();
        for top in (0..rows).step_by(window) {
            for left in (0..columns).step_by(window) {
                let (first, lines) = (order.len(), top..rows.min(top + window));
                order.extend(
                    lines.flat_map(|y| (left..columns.min(left + window)).map(move |x| [x, y])),
                );
                step.spans.push(first..order.len());
            }
        }
        step.positions = order
            .iter()
            .map(|&[x, y]| [0, y as u32, x as u32])
            .collect();

        let mut token_at = vec![0.0; order.len()];
        for (token, [x, y]) in order.iter().enumerate() {
            token_at[y * columns + x] = token as f32;
        }
        let (merge, per_line) = (self.merge, columns / self.merge);
        let member = |at: usize| {
            let (group, member) = (at / merge.pow(2), at % merge.pow(2));
            let [x, y] = [
                group % per_line * merge + member % merge,
                group / per_line * merge + member / merge,
            ];
            token_at[y * columns + x]
        };
        let groups = order.len() / merge.pow(2);
        step.outputs = (0..groups as u32).collect();

        give(
            &mut step,
            GROUPS,
            groups,
            (0..order.len()).map(member).collect(),
        );
        give(&mut step, PIXELS, order.len(), self.pixels(view, &order));
        if let Some((how, table)) = &self.places {
            give(
                &mut step,
                PLACES,
                order.len(),
                how.look_up(table, [columns, rows], &order),
            );
        }
        step
    }

    /// Each patch channel by channel, as the convolution's kernel is.
    fn pixels(&self, view: &Picture, order: &[[usize; 2]]) -> Vec<f32> {
        let patch = self.patch;
        let mut numbers = Vec::with_capacity(view.rgb.len());
        for &[x, y] in order {
            for channel in 0..3 {
                let normalise = |pixel: &[u8; 3]| {
                    (f32::from(pixel[channel]) / 255.0 - self.mean[channel]) / self.std[channel]
                };
                for line in y * patch..(y + 1) * patch {
                    let pixels = &view.rgb.as_chunks().0[line * view.width + x * patch..][..patch];
                    numbers.extend(pixels.iter().map(normalise));
                }
            }
        }
        numbers
    }
}

impl Places {
    fn look_up(self, table: &TowerTensor, grid: [usize; 2], order: &[[usize; 2]]) -> Vec<f32> {
        let (width, entries) = table.shape();
        let (side, half) = (entries.isqrt(), entries / 2);
        let [across, down] = grid.map(|len| match self {
            Self::Resampled => Filter::Bilinear.weights(side, len),
            Self::Interpolated => corner_taps(side, len),
            Self::Axes => Taps::new(),
        });
        let mut numbers = vec![0.0; order.len() * width];
        for (sum, &[x, y]) in numbers.chunks_exact_mut(width).zip(order) {
            if let Self::Axes = self {
                table.add_row(x.min(half - 1), 1.0, sum);
                table.add_row(half + y.min(half - 1), 1.0, sum);
                continue;
            }
            for (row, a) in (down[y].0..).zip(&down[y].1) {
                for (column, b) in (across[x].0..)
                    .zip(&across[x].1)
                    .filter(|it| a * it.1 != 0.0)
                {
                    table.add_row(row * side + column, (a * b) as f32, sum);
                }
            }
        }
        numbers
    }
}

/// Linear interpolation in which the first and the last samples keep their places.
fn corner_taps(from: usize, to: usize) -> Taps {
    let taps = |index: usize| {
        let at = (index * (from - 1)) as f64 / (to - 1).max(1) as f64;
        (at as usize, vec![1.0 - at.fract(), at.fract()])
    };
    (0..to).map(taps).collect()
}
