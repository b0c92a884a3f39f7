//! The recipes that come inside the program, and so work in any folder.

use super::Recipe;
use crate::data::SAMPLE_ROOT;

macro_rules! shipped {
    ($($name:literal),*) => {
        [$(($name, include_str!(concat!("../../../../recipes/", $name, ".toml")))),*]
    };
}

const RECIPES: [(&str, &str); 6] =
    shipped!("fashion-mnist", "image-folder", "finetune", "text-recognition", "detection", "gan");

impl Recipe {
    /// The names that [`load`](Self::load) and `extends` take in place of a file.
    pub fn shipped_names() -> impl Iterator<Item = &'static str> {
        RECIPES.iter().map(|(name, _)| *name)
    }

    /// The text of a shipped recipe, which names no file beside it.
    pub fn shipped(name: &str) -> Option<String> {
        let (_, text) = RECIPES.iter().find(|(own, _)| *own == name)?;
        let text = text.replace("../data/fashion-mnist-sample", SAMPLE_ROOT);
        Some(Self::shipped_names().fold(text, |text, name| {
            let file = format!("{name}.toml");
            text.replace(&format!("recipes/{file}"), &file)
                .replace(&format!("{file:?}"), &format!("{name:?}"))
        }))
    }
}
