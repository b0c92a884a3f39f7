//! Sees to it that ranks which have each read a recipe have read the same.

use isotrain_comm::Group;
use isotrain_core::{Error, Result};
use serde_json::Value;

use super::Recipe;

/// These may differ from host to host. The runner compares the data itself.
const HOSTS_OWN_KEYS: [&str; 4] = ["data.root", "data.images", "data.val_root", "data.workers"];

impl Recipe {
    /// This recipe with what rank 0 alone settles, or else an error that gives the first difference.
    pub fn agreed(&self, group: &Group) -> Result<Self> {
        let first = group.settle("recipe", self.values())?;
        let of_first = |key: &str| first.get(key).unwrap_or(&Value::Null);

        let mut recipe = self.clone();
        recipe.train.shards =
            recipe.train.shards.or(of_first("train.shards").as_u64().map(|shards| shards as usize));
        // Only rank 0 reads them, so others need not have them. But they must not expect any in vain.
        recipe.model.weights =
            of_first("model.weights").as_str().map(Into::into).or(recipe.model.weights);
        let differs = |(key, own): &(String, Value)| {
            !HOSTS_OWN_KEYS.contains(&key.as_str()) && of_first(key) != own
        };
        let Some((key, own)) = recipe.values().into_iter().find(differs) else { return Ok(recipe) };
        let shown =
            |value: &Value| if value.is_null() { "not set".into() } else { value.to_string() };
        Err(Error::Setting(format!(
            "the ranks' recipes differ: `{key}` is {} on rank 0, but {} {}",
            shown(of_first(&key)),
            shown(&own),
            if group.is_joining() { "here".into() } else { format!("on rank {}", group.rank()) }
        )))
    }
}
