//! The built-in models and tasks, and what a recipe may ask of each.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The built-in models.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs)]
pub enum ModelName {
    LeNet,
    ResNet18,
    ResNet34,
    ResNet50,
    #[serde(rename = "vit_tiny_patch16_224")]
    ViTTiny,
    #[serde(rename = "vit_small_patch16_224")]
    ViTSmall,
    #[serde(rename = "vit_base_patch16_224")]
    ViTBase,
    Crnn,
    CenterNet,
    Gan,
}

/// What a model is trained for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum TaskName {
    Classification,
    TextRecognition,
    Detection,
    Generation,
}

impl ModelName {
    /// The one task that the model is for.
    pub fn task(self) -> TaskName {
        match self {
            Self::Crnn => TaskName::TextRecognition,
            Self::CenterNet => TaskName::Detection,
            Self::Gan => TaskName::Generation,
            _ => TaskName::Classification,
        }
    }

    /// Fails unless the model can be built for images of this size.
    pub fn check_sides(self, width: i64, height: i64) -> isotrain_core::Result<()> {
        let are_multiples = |of: i64| width % of == 0 && height % of == 0;
        let (rule, hint) = match self {
            Self::LeNet if width.min(height) < 12 => {
                ("LeNet needs images of at least 12 × 12", "raise data.size")
            }
            Self::ViTTiny | Self::ViTSmall | Self::ViTBase if !are_multiples(16) => {
                ("a ViT needs sides that are multiples of 16", "change data.size")
            }
            Self::Gan if !are_multiples(4) => (
                "the GAN needs sides that are multiples of 4",
                "give `data.train_transforms` a resize and a center_crop, and set `data.size`",
            ),
            _ => return Ok(()),
        };
        Err(isotrain_core::Error::Setting(format!("{rule}, not {width} × {height}\nhint: {hint}")))
    }

    pub fn takes_any_size(self) -> bool {
        self.is_resnet() || matches!(self, Self::Crnn | Self::CenterNet)
    }

    pub fn is_resnet(self) -> bool {
        matches!(self, Self::ResNet18 | Self::ResNet34 | Self::ResNet50)
    }

    pub fn has_batch_norm(self) -> bool {
        !matches!(self, Self::LeNet | Self::ViTTiny | Self::ViTSmall | Self::ViTBase)
    }
}

impl TaskName {
    /// What validation logs. The first decides the best weights by default.
    pub(super) fn metrics(self) -> &'static [&'static str] {
        match self {
            Self::Classification => &["accuracy", "loss", "precision", "recall"],
            Self::TextRecognition => &["accuracy", "loss", "char_error_rate"],
            Self::Detection => &["map", "loss", "ap50", "ap75"],
            Self::Generation => &["loss"],
        }
    }

    /// The starts of the keys that mean nothing to the task.
    pub(super) fn ignored_keys(self) -> &'static [&'static str] {
        const FREEZE: &str = "model.freeze_statistics";
        const PROBE: &str = "model.probe_head";
        match self {
            Self::Classification => &["gan."],
            Self::TextRecognition => &["gan.", "loss.", "val.top_k", "data.classes", FREEZE, PROBE],
            Self::Detection => &["gan.", "loss.", "val.top_k", FREEZE, PROBE],
            Self::Generation => &["loss.", "val.", "data.val_", "data.drop_last", FREEZE, PROBE],
        }
    }
}

/// As a recipe spells it.
impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl fmt::Display for TaskName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Classification => "classification",
            Self::TextRecognition => "text recognition",
            Self::Detection => "detection",
            Self::Generation => "a GAN",
        })
    }
}
