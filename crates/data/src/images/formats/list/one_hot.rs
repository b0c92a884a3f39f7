//! Tables with a column for each class, of which each row has a 1 in one.

/// `None` unless the cell says yes or no.
fn flag(cell: &str) -> Option<bool> {
    match &*cell.to_lowercase() {
        "true" => Some(true),
        "false" | "" => Some(false),
        number => match number.replace(',', ".").parse::<f64>() {
            Ok(1.0) => Some(true),
            Ok(0.0) => Some(false),
            _ => None,
        },
    }
}

/// Each class's column and name.
pub(super) struct OneHot(Vec<(usize, String)>);

fn cell(cells: &[String], column: usize) -> &str {
    cells.get(column).map_or("", String::as_str)
}

impl OneHot {
    /// If all of these `columns` say yes or no in most `rows`. Without `names`, classes count from 0.
    pub fn of(
        columns: &[usize],
        names: Option<&Vec<String>>,
        rows: &[Vec<String>],
    ) -> Option<Self> {
        let rows = rows.iter().filter(|&cells| Some(cells) != names);
        let is_flags = |&at: &usize| {
            let filled = rows.clone().map(|cells| cell(cells, at)).filter(|cell| !cell.is_empty());
            2 * filled.clone().filter_map(flag).count() >= filled.count()
        };
        let class = |(number, &at): (usize, &usize)| {
            (at, names.map_or(number.to_string(), |names| names[at].clone()))
        };
        (columns.len() > 1 && columns.iter().all(is_flags))
            .then(|| Self(columns.iter().enumerate().map(class).collect()))
    }

    /// Those of the `columns` that are one-hot without a fault in all `rows`.
    pub fn among(columns: &[usize], names: &[String], rows: &[Vec<String>]) -> Option<Self> {
        let is_flags = |&at: &usize| rows.iter().all(|cells| flag(cell(cells, at)).is_some());
        let some = columns.iter().copied().filter(is_flags).map(|at| (at, names[at].clone()));
        let some = Self(some.collect());
        (some.classes() > 1 && rows.iter().all(|cells| some.class(cells).is_ok())).then_some(some)
    }

    pub fn classes(&self) -> usize {
        self.0.len()
    }

    /// For a table that has other columns too, any of which could be the label.
    pub fn hint(&self) -> String {
        let (first, last) = (&self.0[0].1, &self.0[self.classes() - 1].1);
        format!(
            "hint: if `{first}` to `{last}` are one-hot classes, remove the other columns instead"
        )
    }

    /// The name of a row's class.
    pub fn class(&self, cells: &[String]) -> Result<&str, String> {
        let mut set = Vec::new();
        for (at, name) in &self.0 {
            let cell = cell(cells, *at);
            set.extend(
                flag(cell)
                    .ok_or_else(|| format!("`{name}` is `{cell}`, and not 0 or 1\nhint: if the columns are not one-hot classes, name the label's in `data.label_column`"))?
                    .then_some(name),
            );
        }
        match set[..] {
            [only] => Ok(only),
            [] => Err("this row has a 1 in no class's column".into()),
            [first, second, ..] => Err(format!(
                "this row has both `{first}` and `{second}`, and multi-label data is not read"
            )),
        }
    }
}
