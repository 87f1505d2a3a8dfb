//! Aligns the columns of a table of text.

/// The space between two columns.
pub(crate) const GAP: &str = "  ";

/// The lines of a table whose columns are each as wide as their widest cell.
///
/// `rows` is called twice, to measure and to print, so a long table need not be kept in memory.
///
/// ```
/// let rows = [["0", "0-3"], ["1", "4-7"]];
/// let lines = pinfold::picture::table_lines(&["RANK", "CPUS"], || &rows);
/// assert_eq!(Vec::from_iter(lines), ["RANK  CPUS", "0     0-3", "1     4-7"]);
/// ```
pub fn table_lines<Cell: AsRef<str>, Rows: IntoIterator<Item: AsRef<[Cell]>>>(
    headings: &[&str],
    rows: impl Fn() -> Rows,
) -> impl Iterator<Item = String> {
    let mut widths = Vec::from_iter(headings.iter().map(|heading| heading.chars().count()));
    for row in rows() {
        for (cell, width) in row.as_ref().iter().zip(&mut widths) {
            *width = cell.as_ref().chars().count().max(*width);
        }
    }
    let first = line(headings, &widths);
    let rest = (rows().into_iter()).map(move |row| line(row.as_ref(), &widths));
    std::iter::once(first).chain(rest)
}

/// One line of a table, with each cell but the last padded to its width.
pub(crate) fn line(cells: impl IntoIterator<Item: AsRef<str>>, widths: &[usize]) -> String {
    let (mut line, mut padding) = (String::new(), 0);
    for (cell, width) in cells.into_iter().zip(widths) {
        // `format!` would panic on a width above 65,535.
        line.extend(std::iter::repeat_n(' ', padding));
        line.push_str(cell.as_ref());
        padding = width.saturating_sub(cell.as_ref().chars().count()) + GAP.len();
    }
    line.truncate(line.trim_end().len());
    line
}
