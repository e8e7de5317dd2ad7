//! A drawing in tiles, so that a browser can skip those that are out of sight.

use super::layout::{Point, add};

/// Pages wrap into columns once one is this high, so that a large graph is about as wide as it is high.
const MIN_COLUMN_HEIGHT: f64 = 20_000.0;
const COLUMN_GAP: f64 = 200.0;

pub struct Tile {
    pub at: Point,
    pub size: Point,
    /// SVG elements.
    pub body: String,
}

/// A later tile lies above an earlier one.
#[derive(Default)]
pub struct Sheet {
    pub size: Point,
    pub tiles: Vec<Tile>,
}

impl Sheet {
    pub fn new(size: Point, body: String) -> Self {
        Self { size, tiles: vec![Tile { at: (0.0, 0.0), size, body }] }
    }

    /// Lays another sheet over it, and grows to hold that.
    pub fn put(&mut self, other: Self, at: Point) {
        let corner = add(at, other.size);
        self.size = (self.size.0.max(corner.0), self.size.1.max(corner.1));
        self.tiles.extend(other.tiles.into_iter().map(|tile| Tile { at: add(at, tile.at), ..tile }));
    }

    pub fn in_columns(pages: Vec<Self>) -> Self {
        let area: f64 = pages.iter().map(|page| (page.size.0 + COLUMN_GAP) * page.size.1).sum();
        let full = area.sqrt().max(MIN_COLUMN_HEIGHT);
        let mut columns: Vec<Vec<Self>> = Vec::new();
        for page in pages {
            match columns.last_mut().filter(|column| column.iter().map(|page| page.size.1).sum::<f64>() < full) {
                Some(column) => column.push(page),
                None => columns.push(vec![page]),
            }
        }
        let mut sheet = Self::default();
        let mut left = 0.0;
        for column in columns {
            let width = column.iter().map(|page| page.size.0).fold(0.0, f64::max);
            let mut top = 0.0;
            for page in column {
                let size = page.size;
                sheet.put(page, (left + (width - size.0) / 2.0, top));
                top += size.1;
            }
            left += width + COLUMN_GAP;
        }
        sheet
    }
}
