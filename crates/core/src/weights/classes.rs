//! Carries a classifier's rows over to a model whose classes differ.

use std::collections::HashMap;

/// For each of a model's classes, the saved class whose weights it takes, if any.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClassMap(pub Vec<Option<usize>>);

impl ClassMap {
    /// Matches equal names, and else those that differ only in case, spaces, `_` and `-`.
    pub fn by_name(model: &[impl AsRef<str>], saved: &[impl AsRef<str>]) -> Self {
        let plain = |name: &str| name.to_lowercase().replace([' ', '_', '-'], "");
        // `None` stands for a name that several classes share.
        let places = |names: &mut dyn Iterator<Item = String>| {
            let mut places = HashMap::new();
            for (at, name) in names.enumerate() {
                places.entry(name).and_modify(|place| *place = None).or_insert(Some(at));
            }
            places
        };
        let exact = places(&mut saved.iter().map(|name| name.as_ref().to_owned()));
        let loose = places(&mut saved.iter().map(|name| plain(name.as_ref())));
        let own = places(&mut model.iter().map(|name| plain(name.as_ref())));
        let find = |(at, name): (usize, &str)| match exact.get(name) {
            // ImageNet has two classes named `crane`.
            Some(None) => saved.get(at).is_some_and(|same| same.as_ref() == name).then_some(at),
            Some(place) => *place,
            None => own[&plain(name)].and(*loose.get(&plain(name))?),
        };
        Self(model.iter().map(AsRef::as_ref).enumerate().map(find).collect())
    }
}

/// A layer whose weights are indexed by class.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Head {
    name: String,
    has_columns: bool,
}

impl Head {
    /// A layer with a row for each class, such as `fc`. `*.fc` is that name at any depth.
    pub fn rows(name: &str) -> Self {
        Self { name: name.into(), has_columns: false }
    }

    /// An angular head, whose weight has a column for each class.
    pub fn columns(name: &str) -> Self {
        Self { name: name.into(), has_columns: true }
    }

    /// Those of torchvision's and timm's classifiers, LeNet, MMClassification and MMAction2.
    pub fn usual() -> Vec<Self> {
        let rows = ["fc", "fc3", "head", "head.fc", "*.fc_cls_out"].map(Self::rows);
        rows.into_iter().chain([Self::columns("*.fc_angular")]).collect()
    }

    /// The dimension of classes, if `key` is one of this layer's tensors.
    pub(super) fn class_dim(&self, key: &str, dims: usize) -> Option<usize> {
        let (layer, _) = key.rsplit_once('.').filter(|_| dims > 0)?;
        let is_own = match self.name.strip_prefix('*') {
            Some(end) => format!(".{layer}").ends_with(end),
            None => layer == self.name,
        };
        is_own.then_some(usize::from(self.has_columns && dims > 1))
    }
}

/// Which of a model's heads `key` belongs to.
pub(super) fn head_number(key: &str) -> usize {
    let mut after = key.split('.').skip_while(|part| *part != "cls_head").skip(1);
    after.next().and_then(|number| number.parse().ok()).unwrap_or(0)
}
