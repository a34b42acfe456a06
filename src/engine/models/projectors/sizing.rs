//! The size that a picture is given, and the tiles that it is cut into.
//!
//! A pixel more or less moves every patch, and with them a model's bounding boxes. So these rules
//! repeat the arithmetic of transformers' processors, in f64 and with Python's rounding.

/// A width and a height.
pub type Size = [usize; 2];

/// Idefics3 scales no picture past this.
const MAX_TILED_EDGE: usize = 4096;

/// The user's bounds on the tokens of one picture.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TokenLimits {
    pub least: Option<usize>,
    pub most: Option<usize>,
}

/// Lengths and areas are in pixels. The *unit* is the side of the square that becomes one token.
#[derive(Clone, Copy, Debug)]
pub enum Sizing {
    /// Stretches the picture to a square with this side.
    Square(usize),
    /// Rounds its sides to units, and scales it if its area is then out of range.
    Area(Area),
    /// Scales it up or down to fill this area.
    Fill(usize),
    /// Shrinks it to this longest edge, and stretches it to whole units.
    Shrink(usize),
    /// Scales it to the longest `edge`, stretches it to whole tiles, and adds an overview of one tile.
    Tiles { side: usize, edge: usize },
    /// Like `Area`. A picture of more than `tolerance` times the largest area is also cut into the grid
    /// that has the nearest shape, of `count[0]` to `count[1]` tiles.
    Grid {
        area: Area,
        side: usize,
        count: [usize; 2],
        tolerance: f64,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Area {
    pub least: usize,
    pub most: usize,
}

/// How one picture is resized and cut.
#[derive(Debug, PartialEq)]
pub struct Cut {
    /// A size that it gets first. Each later view is then made from the one before.
    pub first: Option<Size>,
    /// The columns and the rows of tiles, which may be none, and the side of one.
    pub grid: [usize; 2],
    pub side: usize,
    /// The view of the whole picture.
    pub whole: Size,
}

impl Cut {
    fn whole(whole: Size) -> Self {
        Self {
            first: None,
            grid: [0, 0],
            side: 0,
            whole,
        }
    }

    pub fn tokens(&self, unit: usize) -> usize {
        let tiles = self.grid[0] * self.grid[1] * self.side.pow(2);
        (tiles + self.whole[0] * self.whole[1]) / unit.pow(2)
    }
}

impl Sizing {
    /// Applies the user's limits where a rule has such a number. Others shrink in [`Self::cut_within`].
    pub fn with_limits(mut self, limits: TokenLimits, unit: usize) -> Self {
        let [least, most] = [limits.least, limits.most].map(|it| it.map(|it| it * unit * unit));
        match &mut self {
            Self::Area(area) | Self::Grid { area, .. } => {
                area.most = most.map_or(area.most.max(least.unwrap_or(0)), |it| it.min(area.most));
                area.least = least.unwrap_or(area.least).min(area.most);
            }
            Self::Fill(area) => {
                *area = (*area)
                    .max(least.unwrap_or(0))
                    .min(most.unwrap_or(usize::MAX))
            }
            Self::Square(_) | Self::Shrink(_) | Self::Tiles { .. } => {}
        }
        self
    }

    /// The most tokens of one view.
    pub fn largest_view(self, unit: usize) -> usize {
        let area = match self {
            Self::Square(side) | Self::Tiles { side, .. } => side * side,
            Self::Area(Area { most, .. }) | Self::Fill(most) => most,
            Self::Shrink(edge) => edge.next_multiple_of(unit).pow(2),
            Self::Grid { area, side, .. } => area.most.max(side * side),
        };
        (area / unit.pow(2)).max(1)
    }

    /// Cuts a picture by this rule, or by the largest smaller one that gives at most `most` tokens.
    /// If none does, it uses the smallest.
    pub fn cut_within(mut self, size: Size, unit: usize, most: usize) -> Cut {
        let largest_view = self.largest_view(unit) * unit * unit;
        loop {
            let cut = self.cut(size, unit);
            if cut.tokens(unit) <= most && cut.whole[0] * cut.whole[1] <= largest_view {
                return cut;
            }
            self = match self.smaller(unit) {
                Some(smaller) => smaller,
                None if self.has_fixed_views() => return cut,
                None => return Cut::whole([unit; 2]),
            };
        }
    }

    fn has_fixed_views(self) -> bool {
        matches!(self, Self::Square(_) | Self::Tiles { .. })
    }

    fn smaller(mut self, unit: usize) -> Option<Self> {
        match &mut self {
            Self::Square(_) => return None,
            Self::Area(area) => {
                area.most = (area.most * 15 / 16).checked_sub(1)?;
                area.least = area.least.min(area.most);
            }
            Self::Fill(area) => *area = (*area * 15 / 16).checked_sub(1)?,
            Self::Shrink(edge) => *edge = edge.checked_sub(unit).filter(|&it| it > 0)?,
            Self::Tiles { side, edge } => {
                *edge = (*edge > *side).then(|| (*edge - 1) / *side * *side)?
            }
            Self::Grid { area, count, .. } if count[1] <= count[0] => {
                return Some(Self::Area(*area));
            }
            Self::Grid { count, .. } => count[1] -= 1,
        }
        Some(self)
    }

    fn cut(self, size: Size, unit: usize) -> Cut {
        let sides = size.map(|side| side as f64);
        let longest = sides[0].max(sides[1]);
        match self {
            Self::Square(side) => Cut::whole([side; 2]),
            Self::Area(area) => Cut::whole(area.fit(size, unit, 0)),
            Self::Fill(area) => Cut::whole(fill(sides, area, unit)),
            Self::Shrink(edge) => {
                let ratio = (longest / edge as f64).max(1.0);
                Cut::whole(sides.map(|it| ((it / ratio) as usize).max(1).next_multiple_of(unit)))
            }
            Self::Tiles { side, edge } => {
                let edge = edge.min(MAX_TILED_EDGE);
                let first = with_edge(size, edge, 2);
                let edge = edge.next_multiple_of(side);
                let grid = with_edge(first, edge, 1).map(|it| it.div_ceil(side));
                Cut {
                    first: Some(first),
                    grid: if grid == [1, 1] { [0, 0] } else { grid },
                    side,
                    whole: [side; 2],
                }
            }
            Self::Grid {
                area,
                side,
                count,
                tolerance,
            } => {
                let [width, height] = size.map(|it| round(it, unit).max(unit / 2));
                let is_large = (width * height) as f64 > area.most as f64 * tolerance;
                Cut {
                    grid: match is_large && count[1] > 1 {
                        true => nearest_grid(size, side, count),
                        false => [0, 0],
                    },
                    side,
                    ..Cut::whole(area.fit(size, unit, unit))
                }
            }
        }
    }
}

impl Area {
    /// Qwen2-VL's `smart_resize`. A side counts as at least `shortest` when the area is judged.
    fn fit(self, size: Size, unit: usize, shortest: usize) -> Size {
        let rounded = size.map(|side| round(side, unit).max(shortest));
        let (area, step) = ((size[0] * size[1]) as f64, unit as f64);
        let units = if rounded[0] * rounded[1] > self.most {
            let beta = (area / self.most as f64).sqrt();
            size.map(|side| (side as f64 / beta / step).floor() as usize)
        } else if rounded[0] * rounded[1] < self.least {
            let beta = (self.least as f64 / area).sqrt();
            size.map(|side| (side as f64 * beta / step).ceil() as usize)
        } else {
            rounded.map(|side| side / unit)
        };
        units.map(|count| count.max(1) * unit)
    }
}

/// Rounds to the nearest multiple of `unit`, and a tie to the even one.
fn round(side: usize, unit: usize) -> usize {
    (side as f64 / unit as f64).round_ties_even() as usize * unit
}

fn fill(sides: [f64; 2], area: usize, unit: usize) -> Size {
    let factor = (area as f64 / (sides[0] * sides[1])).sqrt();
    let strip = |long: f64, short: f64| ((long / short) as usize).min(area / unit.pow(2));
    let units = match sides.map(|side| (factor * side / unit as f64) as usize) {
        [_, 0] => [strip(sides[0], sides[1]), 1],
        [0, _] => [1, strip(sides[1], sides[0])],
        units => units,
    };
    units.map(|count| count.max(1) * unit)
}

/// Scales a size to this longest edge. The other is truncated, and then raised to a multiple of `step`.
fn with_edge([width, height]: Size, edge: usize, step: usize) -> Size {
    let aspect = width as f64 / height as f64;
    let other = |exact: f64| (exact as usize).next_multiple_of(step).max(1);
    match width >= height {
        true => [edge, other(edge as f64 / aspect)],
        false => [other(edge as f64 * aspect), edge],
    }
}

/// InternVL's choice of a grid. Of two with the same shape, the larger is taken if the picture would
/// fill over half of it.
fn nearest_grid([width, height]: Size, side: usize, [least, most]: [usize; 2]) -> [usize; 2] {
    let (mut best, mut best_error) = ([1, 1], f64::INFINITY);
    for tiles in least..=most {
        for columns in (1..=tiles).filter(|&columns| tiles.is_multiple_of(columns)) {
            let rows = tiles / columns;
            let error = (width as f64 / height as f64 - columns as f64 / rows as f64).abs();
            let is_filled = 2 * width * height > side * side * tiles;
            if error < best_error || error == best_error && is_filled {
                (best, best_error) = ([columns, rows], error);
            }
        }
    }
    best
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The rules of `scripts/make_picture_sizes.py`, each with its unit.
    fn published() -> [(Sizing, usize); 5] {
        let area = |least: usize, most: usize, unit: usize| Area {
            least: least * unit * unit,
            most: most * unit * unit,
        };
        let grid = Sizing::Grid {
            area: area(64, 256, 32),
            side: 512,
            count: [2, 10],
            tolerance: 2.0,
        };
        let (side, edge) = (512, 2048);
        [
            (Sizing::Area(area(4, 16_384, 28)), 28),
            (Sizing::Fill(280 * 48 * 48), 48),
            (Sizing::Shrink(1540), 28),
            (Sizing::Tiles { side, edge }, 64),
            (grid, 32),
        ]
    }

    #[test]
    fn every_rule_gives_the_sizes_of_transformers() {
        let table = include_str!("../../../../tests/data/media-files/sizes.json");
        let table: Vec<Vec<Vec<usize>>> = serde_json::from_str(table).unwrap();
        assert!(table.len() > 100);
        for row in table {
            for ((rule, unit), expected) in published().into_iter().zip(&row[1..]) {
                let cut = rule.cut_within([row[0][0], row[0][1]], unit, usize::MAX);
                let actual = [cut.first.unwrap_or(cut.whole), cut.grid].concat();
                assert_eq!(actual, *expected, "{rule:?} of {:?}", row[0]);
            }
        }
    }

    #[test]
    fn no_shape_of_picture_gets_past_a_limit() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let size = [(); 2].map(|()| 1 + rng.usize(..65_535) / (1 << rng.usize(..16)));
            let most = rng.usize(64..700);
            for (rule, unit) in published() {
                let limits = TokenLimits {
                    least: rng.bool().then(|| rng.usize(1..=most)),
                    most: Some(most),
                };
                let rule = rule.with_limits(limits, unit);
                let cut = rule.cut_within(size, unit, most);
                let is_whole = cut.whole.iter().all(|side| side.is_multiple_of(unit));
                let view = cut.whole[0] * cut.whole[1] / unit.pow(2);
                let fits =
                    (1..=most).contains(&cut.tokens(unit)) && view <= rule.largest_view(unit);
                assert!(is_whole && fits, "{rule:?} of {size:?}: {cut:?}");
            }
        }
    }
}
