//! Rectangular pieces of SVG, and their layout in rows, columns and grids.

use std::fmt::Write;

use quick_xml::escape::escape;

pub(super) const TEXT_COLOUR: &str = "#1f2937";
pub(super) const GREY: &str = "#5b6573";
pub(super) const WHITE: &str = "#fff";

/// The colours of a box.
#[derive(Clone, Copy)]
pub(super) struct Paint {
    pub(super) fill: &'static str,
    pub(super) stroke: &'static str,
}

impl Paint {
    pub(super) const fn new(fill: &'static str, stroke: &'static str) -> Self {
        Self { fill, stroke }
    }
}

/// The size, weight and colour of text.
#[derive(Clone, Copy)]
pub(super) struct Font {
    pub(super) size: usize,
    pub(super) bold: bool,
    pub(super) colour: &'static str,
}

impl Font {
    pub(super) const fn plain(size: usize, colour: &'static str) -> Self {
        Self {
            size,
            bold: false,
            colour,
        }
    }

    pub(super) const fn bold(size: usize, colour: &'static str) -> Self {
        Self {
            size,
            bold: true,
            colour,
        }
    }

    /// An estimate of the text's width in pixels. The viewer chooses the typeface, so this is a
    /// little more than the width in DejaVu Sans, the widest of the usual ones.
    pub(super) fn width(self, text: &str) -> usize {
        let hundredths = |letter| match letter {
            'i' | 'j' | 'l' | 'I' | '\'' => 30,
            ' ' | ',' | '.' | ':' | ';' | '/' | '\u{a0}' => 34,
            'f' | 'r' | 't' | '-' | '(' | ')' | '[' | ']' => 41,
            'w' | 'M' => 87,
            '0'..='9' | 'a'..='l' | 'n'..='z' => 64,
            'A'..='V' | 'X'..='Z' => 73,
            _ => 100,
        };
        let weight = if self.bold { 112 } else { 100 };
        (text.chars().map(hundredths).sum::<usize>() * self.size * weight).div_ceil(10_000)
    }

    fn attributes(self) -> String {
        let weight = if self.bold {
            r#" font-weight="bold""#
        } else {
            ""
        };
        format!(
            r#"font-size="{}" fill="{}"{weight}"#,
            self.size, self.colour
        )
    }
}

/// A position and a size, in pixels.
#[derive(Clone, Copy)]
pub(super) struct Area {
    pub(super) x: usize,
    pub(super) y: usize,
    pub(super) width: usize,
    pub(super) height: usize,
}

impl Area {
    pub(super) fn new(x: usize, y: usize, width: usize, height: usize) -> Self {
        Self {
            x,
            y,
            width,
            height,
        }
    }
}

/// A piece of a picture, drawn from its own top left corner.
#[derive(Default)]
pub(super) struct Tile {
    pub(super) width: usize,
    pub(super) height: usize,
    /// The box around it. Only `put` draws it, so until then a grid can stretch the tile.
    frame: Option<Paint>,
    body: String,
}

impl Tile {
    pub(super) fn blank(width: usize, height: usize) -> Self {
        Self {
            width,
            height,
            ..Self::default()
        }
    }

    /// One line of text in several fonts. Text is escaped here and in [`Self::centre`].
    pub(super) fn line(spans: &[(Font, &str)]) -> Self {
        let spans = || spans.iter().filter(|(_, text)| !text.is_empty());
        let Some(size) = spans().map(|(font, _)| font.size).max() else {
            return Self::default();
        };
        let mut line = Self::blank(0, size * 4 / 3);
        line.body = format!(r#"<text y="{size}">"#);
        for (index, (font, text)) in spans().enumerate() {
            // Some viewers drop an ordinary space at the edge of a span.
            let (space, shift) = if index > 0 {
                ("\u{a0}", size / 3)
            } else {
                ("", 0)
            };
            line.width += font.width(space) + shift + font.width(text);
            let (font, text) = (font.attributes(), escape(*text));
            _ = write!(
                line.body,
                r#"<tspan dx="{shift}" {font}>{space}{text}</tspan>"#
            );
        }
        line.body += "</text>\n";
        line
    }

    pub(super) fn text(font: Font, text: &str) -> Self {
        Self::line(&[(font, text)])
    }

    /// Writes text in the middle of an area.
    pub(super) fn centre(&mut self, area: Area, font: Font, text: &str) {
        let x = area.x as f32 + area.width as f32 / 2.0;
        let y = area.y + (area.height + font.size * 3 / 4).div_ceil(2);
        let (font, text) = (font.attributes(), escape(text));
        _ = writeln!(
            self.body,
            r#"<text x="{x}" y="{y}" text-anchor="middle" {font}>{text}</text>"#
        );
    }

    pub(super) fn rect(
        &mut self,
        Area {
            x,
            y,
            width,
            height,
        }: Area,
        radius: usize,
        Paint { fill, stroke }: Paint,
    ) {
        _ = writeln!(
            self.body,
            r#"<rect x="{x}" y="{y}" width="{width}" height="{height}" rx="{radius}" fill="{fill}" stroke="{stroke}"/>"#
        );
    }

    /// Draws another tile on this one, which grows to hold it.
    pub(super) fn put(&mut self, x: usize, y: usize, tile: Self) {
        self.width = self.width.max(x + tile.width);
        self.height = self.height.max(y + tile.height);
        if let Some(paint) = tile.frame {
            self.rect(Area::new(x, y, tile.width, tile.height), 5, paint);
        }
        if (x, y) == (0, 0) {
            self.body += &tile.body;
        } else if !tile.body.is_empty() {
            _ = writeln!(
                self.body,
                "<g transform=\"translate({x} {y})\">\n{}</g>",
                tile.body
            );
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.height == 0
    }

    pub(super) fn framed(self, paint: Paint, padding: usize) -> Self {
        let mut framed = Self::blank(self.width + 2 * padding, self.height + 2 * padding);
        framed.frame = Some(paint);
        framed.put(padding, padding, self);
        framed
    }

    /// Tiles one below the other.
    pub(super) fn column(tiles: impl IntoIterator<Item = Self>, gap: usize) -> Self {
        let mut column = Self::default();
        for tile in tiles.into_iter().filter(|tile| !tile.is_empty()) {
            let y = if column.is_empty() {
                0
            } else {
                column.height + gap
            };
            column.put(0, y, tile);
        }
        column
    }

    /// Tiles side by side. Like words, they wrap to a new row at the width `limit`.
    pub(super) fn flow(tiles: impl IntoIterator<Item = Self>, limit: usize, gap: usize) -> Self {
        let mut rows: Vec<Self> = Vec::new();
        for tile in tiles.into_iter().filter(|tile| !tile.is_empty()) {
            match rows.last_mut() {
                Some(row) if row.width + gap + tile.width <= limit => {
                    row.put(row.width + gap, 0, tile)
                }
                _ => rows.push(Self::column([tile], 0)),
            }
        }
        Self::column(rows, gap / 4)
    }

    /// The width of each column if `tiles` are set in rows of `columns`.
    pub(super) fn column_widths(tiles: &[Self], columns: usize) -> Vec<usize> {
        let widest = |column| {
            let cells = tiles.iter().skip(column).step_by(columns);
            cells.map(|tile| tile.width).max()
        };
        (0..columns).filter_map(widest).collect()
    }

    /// Tiles in as few even rows as the width `limit` allows, each stretched to fill its cell.
    pub(super) fn grid(tiles: Vec<Self>, limit: usize, gap: usize) -> Self {
        let fits = |&columns: &usize| {
            let widths = Self::column_widths(&tiles, columns);
            widths.iter().map(|width| width + gap).sum::<usize>() <= limit + gap
        };
        let count = tiles.len();
        let even = (1..=count.min(limit / gap))
            .filter(|&columns| count.div_ceil(count.div_ceil(columns)) == columns);
        let columns = even.rev().find(fits).unwrap_or(1);
        let widths = Self::column_widths(&tiles, columns);
        Self::table(tiles, &widths, gap, gap)
    }

    /// Tiles in rows of cells with these widths.
    pub(super) fn table(tiles: Vec<Self>, widths: &[usize], across: usize, down: usize) -> Self {
        let tallest = |row: &[Self]| row.iter().map(|tile| tile.height).max();
        let heights = Vec::from_iter(tiles.chunks(widths.len().max(1)).filter_map(tallest));
        let (mut table, mut tiles, mut y) = (Self::default(), tiles.into_iter(), 0);
        for height in heights {
            let mut x = 0;
            for (&width, tile) in widths.iter().zip(&mut tiles) {
                table.put(
                    x,
                    y,
                    Self {
                        width,
                        height,
                        ..tile
                    },
                );
                x += width + across;
            }
            y += height + down;
        }
        table
    }

    /// A whole file, on white so that it reads on a dark page too.
    pub(super) fn document(self, title: &str, definitions: &str) -> String {
        const MARGIN: usize = 16;
        let (width, height) = (self.width + 2 * MARGIN, self.height + 2 * MARGIN);
        // The offset of half a pixel keeps lines that are one pixel wide sharp.
        format!(
            r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" font-family="-apple-system, 'Segoe UI', Helvetica, Arial, sans-serif" role="img">
<title>{}</title>
<defs>{definitions}</defs>
<rect width="{width}" height="{height}" fill="{WHITE}"/>
<g transform="translate({MARGIN}.5 {MARGIN}.5)">
{}</g>
</svg>
"#,
            escape(title),
            self.body
        )
    }
}
