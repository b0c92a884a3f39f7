use isotrain_core::weights::LoadRules;
use tch::Tensor;

use super::{ClassMap, Head};
use crate::Result;

type Adapt = dyn Fn(&str, &Tensor, &[i64]) -> Result<Option<Tensor>>;

/// How far [`load`](super::load) goes to make saved weights fit. By default, it takes what fits.
#[non_exhaustive]
pub struct LoadOptions {
    /// Fails, and changes nothing, if a key is missing, unexpected or mismatched.
    pub strict: bool,
    /// Crops a saved tensor that is at least as large in every dimension to its leading corner.
    pub force_matching: bool,
    /// One for all heads, or one for each, by the number after `cls_head.` in its name.
    pub class_maps: Vec<ClassMap>,
    /// The layers that class maps apply to. The default is [`Head::usual`].
    pub heads: Vec<Head>,
    /// Keys that start so, in the model or in the file, are left alone.
    pub ignore_prefixes: Vec<String>,
    /// The same for keys that end so.
    pub ignore_suffixes: Vec<String>,
    /// Whether the report lists the keys that matched too.
    pub show_converted: bool,
    /// Each replaces the start of saved keys. The longest that fits a key applies.
    pub renames: Vec<(String, String)>,
    /// Gets a key, its saved tensor and the model's other shape, and may return a tensor of that.
    pub adapt: Option<Box<Adapt>>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            strict: false,
            force_matching: false,
            class_maps: Vec::new(),
            heads: Head::usual(),
            ignore_prefixes: Vec::new(),
            ignore_suffixes: Vec::new(),
            show_converted: false,
            renames: Vec::new(),
            adapt: None,
        }
    }
}

impl LoadOptions {
    /// Sets [`strict`](field@Self::strict).
    pub fn strict(self, strict: bool) -> Self {
        Self { strict, ..self }
    }

    /// Sets [`force_matching`](field@Self::force_matching).
    pub fn force_matching(self, force_matching: bool) -> Self {
        Self { force_matching, ..self }
    }

    /// Adds the class map of the next head.
    pub fn class_map(mut self, map: ClassMap) -> Self {
        self.class_maps.push(map);
        self
    }

    /// Adds a start of keys that are left alone.
    pub fn ignore_prefix(mut self, prefix: &str) -> Self {
        self.ignore_prefixes.push(prefix.into());
        self
    }

    /// Adds an end of keys that are left alone.
    pub fn ignore_suffix(mut self, suffix: &str) -> Self {
        self.ignore_suffixes.push(suffix.into());
        self
    }

    /// Has saved keys that start with `from` start with `to` instead.
    pub fn rename(mut self, from: &str, to: &str) -> Self {
        self.renames.push((from.into(), to.into()));
        self
    }

    pub(super) fn rules(&self) -> LoadRules {
        LoadRules {
            strict: self.strict,
            force_matching: self.force_matching,
            class_maps: self.class_maps.clone(),
            heads: self.heads.clone(),
            ignore_prefixes: self.ignore_prefixes.clone(),
            ignore_suffixes: self.ignore_suffixes.clone(),
            show_converted: self.show_converted,
            renames: self.renames.clone(),
        }
    }
}
