//! Rows of CSV that a spreadsheet opens unchanged.

use isotrain::Failure;

pub fn row(cells: impl IntoIterator<Item = String>) -> Result<String, Failure> {
    let mut row = Vec::new();
    let written = csv::Writer::from_writer(&mut row).write_record(cells);
    written.map_err(|error| Failure::new(error.to_string()))?;
    Ok(String::from_utf8_lossy(&row).trim_end_matches('\n').to_owned())
}

/// Puts an apostrophe before what a spreadsheet would run as a formula, or read as a number or date.
pub fn as_text(name: &str) -> String {
    let trimmed = name.trim();
    let is_formula = trimmed.starts_with(['=', '+', '-', '@']) || name.starts_with(['\t', '\r']);
    let letters = trimmed.replace(|letter: char| !letter.is_alphabetic(), "").to_lowercase();
    let months = [
        "january",
        "february",
        "march",
        "april",
        "may",
        "june",
        "july",
        "august",
        "september",
        "october",
        "november",
        "december",
    ];
    let is_month = letters.len() >= 3 && months.iter().any(|month| month.starts_with(&letters));
    let is_number = trimmed.contains(|letter: char| letter.is_ascii_digit())
        && (is_month || ["", "e"].contains(&&*letters));
    let is_truth = ["true", "false"].iter().any(|word| trimmed.eq_ignore_ascii_case(word));
    if is_formula || is_number || is_truth { format!("'{name}") } else { name.into() }
}

#[cfg(test)]
mod tests {
    use super::as_text;

    #[test]
    fn only_names_that_a_spreadsheet_would_change_are_marked() {
        for name in ["=1+1", " @x", "-ve", "007", "1e5", "3/4", "MARCH1", "sep-2", "TRUE"] {
            assert_eq!(as_text(name), format!("'{name}"));
        }
        for name in ["rose", "T-shirt/top", "may", "7/1.png", "n01440764"] {
            assert_eq!(as_text(name), name);
        }
    }
}
