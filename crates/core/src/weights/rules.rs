use super::{ClassMap, Head};

/// How far loading goes to make weights fit. `LoadOptions` in the crate `isotrain` describes each.
#[derive(Debug, Clone)]
#[allow(missing_docs)]
pub struct LoadRules {
    pub strict: bool,
    pub force_matching: bool,
    pub class_maps: Vec<ClassMap>,
    pub heads: Vec<Head>,
    pub ignore_prefixes: Vec<String>,
    pub ignore_suffixes: Vec<String>,
    pub show_converted: bool,
    pub renames: Vec<(String, String)>,
}

impl LoadRules {
    pub(super) fn ignores(&self, key: &str) -> bool {
        self.ignore_prefixes.iter().any(|prefix| key.starts_with(prefix))
            || self.ignore_suffixes.iter().any(|suffix| key.ends_with(suffix))
    }

    pub(super) fn renamed(&self, key: &str) -> Option<String> {
        let fitting = self.renames.iter().filter(|(from, _)| key.starts_with(from));
        let (from, to) = fitting.max_by_key(|(from, _)| from.len())?;
        Some(format!("{to}{}", &key[from.len()..]))
    }
}
