//! The entries of `data.train_transforms` and `data.val_transforms`.

use isotrain_data::images::transforms::{
    CenterCrop, ColorJitter, Flip, KeepRatioResize, LineScale, Pad, RandAugment, RandomCrop,
    RandomErasing, RandomResizedCrop, Resize, Stretch, TextLine, Transform, VerticalFlip,
};
use isotrain_data::images::{Filter, Mix};
use serde::{Deserialize, Serialize};

use super::DataKeys;

const LONGEST_SIDE: usize = 16_384;

type Checked<T> = Result<T, String>;

/// Declares each type of entry, with each option's default beside it.
macro_rules! transforms {
    ($($name:ident $options:ident { $($key:ident: $ty:ty = $default:expr,)* })*) => {
        #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
        #[serde(
            tag = "type",
            rename_all = "snake_case",
            expecting = "a table such as { type = \"flip\" }"
        )]
        pub enum TransformSpec {
            $($name($options),)*
        }

        $(
            #[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
            #[serde(default, deny_unknown_fields)]
            pub struct $options {
                $($key: $ty,)*
            }

            impl Default for $options {
                fn default() -> Self {
                    Self { $($key: $default,)* }
                }
            }
        )*
    };
}

transforms! {
    Resize ResizeKeys {
        crop_ratio: f64 = 1.0,
        antialias: bool = true,
    }
    Stretch StretchKeys {
        size: Option<[usize; 2]> = None,
        antialias: bool = true,
    }
    KeepRatioResize KeepRatioKeys {
        scales: Vec<[usize; 2]> = Vec::new(),
        per_sample: bool = false,
        antialias: bool = false,
    }
    TextLine TextLineKeys {
        height: Sides = Sides::One(32),
        min_width: Option<Sides> = None,
        max_width: Option<Sides> = None,
        keep_aspect_ratio: bool = true,
        width_divisor: usize = 16,
        pad_value: u8 = 0,
    }
    Pad PadKeys {
        size: Option<[usize; 2]> = None,
        multiple: usize = 1,
        fill: [u8; 3] = [0; 3],
    }
    CenterCrop CenterCropKeys {}
    RandomCrop RandomCropKeys {
        padding: usize = 0,
    }
    RandomResizedCrop RandomResizedCropKeys {
        scale: [f64; 2] = RandomResizedCrop::new(1).scale,
        ratio: [f64; 2] = RandomResizedCrop::new(1).ratio,
        antialias: bool = true,
    }
    Flip FlipKeys {
        probability: f64 = 0.5,
        vertical: bool = false,
    }
    ColorJitter ColorJitterKeys {
        brightness: f64 = 0.0,
        contrast: f64 = 0.0,
        saturation: f64 = 0.0,
        hue: f64 = 0.0,
    }
    RandAugment RandAugmentKeys {
        operations: usize = RandAugment::default().operations,
        magnitude: f64 = RandAugment::default().magnitude,
    }
    RandomErasing RandomErasingKeys {
        probability: f64 = RandomErasing::default().probability,
        scale: [f64; 2] = RandomErasing::default().scale,
        ratio: [f64; 2] = RandomErasing::default().ratio,
        noise: bool = false,
    }
    Mixup MixupKeys {
        alpha: f64 = 0.2,
        probability: f64 = 1.0,
    }
    Cutmix CutmixKeys {
        alpha: f64 = 1.0,
        probability: f64 = 1.0,
    }
}

/// One length for all scales, or one for each.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(untagged, expecting = "expected a whole number, or a list of them")]
enum Sides {
    One(usize),
    Each(Vec<usize>),
}

/// What an entry stands for.
pub enum Step {
    Sample(Box<dyn Transform>),
    Mix(Mix),
}

/// The ways of bringing an image to the model's size that other libraries can be told of.
pub enum Fitting {
    /// The crop's share of the shorter side.
    CenterCrop(f64),
    Stretch,
}

impl Fitting {
    pub fn of(transforms: &[TransformSpec]) -> Option<Self> {
        match transforms {
            [TransformSpec::Resize(keys), TransformSpec::CenterCrop(_)] => {
                Some(Self::CenterCrop(keys.crop_ratio))
            }
            [] | [TransformSpec::Stretch(_)] => Some(Self::Stretch),
            _ => None,
        }
    }
}

fn step(transform: impl Transform) -> Step {
    Step::Sample(Box::new(transform))
}

fn filter(antialias: bool) -> Filter {
    if antialias { Filter::Antialiased } else { Filter::Plain }
}

fn require(holds: bool, rule: impl Into<String>) -> Checked<()> {
    if holds { Ok(()) } else { Err(rule.into()) }
}

fn between(name: &str, value: f64, low: f64, high: f64) -> Checked<f64> {
    let rule = format!("`{name}` must be from {low} to {high}");
    require((low..=high).contains(&value), rule).map(|()| value)
}

fn side(name: &str, side: usize) -> Checked<usize> {
    between(name, side as f64, 1.0, LONGEST_SIDE as f64).map(|_| side)
}

fn sides(name: &str, [width, height]: [usize; 2]) -> Checked<[usize; 2]> {
    Ok([side(name, width)?, side(name, height)?])
}

fn check_window(scale: [f64; 2], ratio: [f64; 2]) -> Checked<()> {
    let is_range = |[low, high]: [f64; 2]| 0.0 < low && low <= high && high.is_finite();
    let rule = "`scale` must be [low, high] with 0 < low ≤ high ≤ 1";
    require(is_range(scale) && scale[1] <= 1.0, rule)?;
    require(is_range(ratio), "`ratio` must be [low, high] with 0 < low ≤ high")
}

fn mix_numbers(alpha: f64, probability: f64) -> Checked<(f64, f64)> {
    Ok((between("alpha", alpha, 0.001, 1000.0)?, between("probability", probability, 0.0, 1.0)?))
}

impl TextLineKeys {
    fn scales(&self) -> Checked<Vec<LineScale>> {
        let all = [Some(&self.height), self.min_width.as_ref(), self.max_width.as_ref()];
        let mut lengths = all.iter().flatten().filter_map(|sides| match sides {
            Sides::Each(list) => Some(list.len()),
            Sides::One(_) => None,
        });
        let count = lengths.next().unwrap_or(1);
        let rule = "lists in `height`, `min_width` and `max_width` must have one length, above 0";
        require(count > 0 && lengths.all(|length| length == count), rule)?;
        let scale = |at: usize| {
            let pick = |name, sides: &Sides| match sides {
                Sides::One(one) => side(name, *one),
                Sides::Each(list) => side(name, list[at]),
            };
            let width = |name, sides: &Option<Sides>| {
                sides.as_ref().map(|sides| pick(name, sides)).transpose()
            };
            let min_width = width("min_width", &self.min_width)?;
            let max_width = width("max_width", &self.max_width)?;
            require(
                max_width.is_none() || min_width <= max_width,
                "`min_width` is above `max_width`",
            )?;
            Ok(LineScale { height: pick("height", &self.height)?, min_width, max_width })
        };
        (0..count).map(scale).collect()
    }

    fn build(&self) -> Checked<TextLine> {
        let Self { keep_aspect_ratio, pad_value, .. } = *self;
        let rule = "without `keep_aspect_ratio`, `max_width` must be set";
        require(keep_aspect_ratio || self.max_width.is_some(), rule)?;
        let width_divisor = side("width_divisor", self.width_divisor)?;
        let line = TextLine::new(self.scales()?).keep_aspect_ratio(keep_aspect_ratio);
        Ok(line.width_divisor(width_divisor).pad_value(pad_value))
    }
}

impl TransformSpec {
    /// Returns what the entry stands for, or says what is wrong with it.
    pub fn build(&self, data: &DataKeys) -> Checked<Step> {
        let size = data.size.ok_or("this transform needs `data.size`");
        Ok(match *self {
            Self::Resize(ResizeKeys { crop_ratio, antialias }) => {
                let shorter = size? as f64 / between("crop_ratio", crop_ratio, 0.1, 1.0)?;
                side("data.size / crop_ratio", shorter as usize)?;
                step(Resize(shorter as usize, filter(antialias)))
            }
            Self::Stretch(StretchKeys { size: own, antialias }) => {
                let size = own.map_or(size.map(|side| [side; 2]), Ok)?;
                step(Stretch(sides("size", size)?, filter(antialias)))
            }
            Self::KeepRatioResize(KeepRatioKeys { ref scales, per_sample, antialias }) => {
                let scales = match &scales[..] {
                    [] => &[[size
                        .map_err(|_| "this needs `data.size`, or `scales` as in [[1333, 800]]")?;
                        2]],
                    scales => scales,
                };
                let scales =
                    scales.iter().map(|scale| sides("scales", *scale)).collect::<Checked<_>>()?;
                step(KeepRatioResize::new(scales).per_sample(per_sample).filter(filter(antialias)))
            }
            Self::TextLine(ref keys) => step(keys.build()?),
            Self::Pad(PadKeys { size, multiple, fill }) => {
                let size = sides("size", size.unwrap_or([1; 2]))?;
                step(Pad::to_multiple(side("multiple", multiple)?).size(size).fill(fill))
            }
            Self::CenterCrop(_) => step(CenterCrop(size?)),
            Self::RandomCrop(RandomCropKeys { padding }) => {
                between("padding", padding as f64, 0.0, size? as f64)?;
                step(RandomCrop::new(size?).padding(padding))
            }
            Self::RandomResizedCrop(RandomResizedCropKeys { scale, ratio, antialias }) => {
                check_window(scale, ratio)?;
                let crop = RandomResizedCrop::new(size?).scale(scale).ratio(ratio);
                step(crop.filter(filter(antialias)))
            }
            Self::Flip(FlipKeys { probability, vertical }) => {
                between("probability", probability, 0.0, 1.0)?;
                if vertical { step(VerticalFlip(probability)) } else { step(Flip(probability)) }
            }
            Self::ColorJitter(ColorJitterKeys { brightness, contrast, saturation, hue }) => {
                let rule = "this needs a `brightness`, `contrast`, `saturation` or `hue`";
                require([brightness, contrast, saturation, hue] != [0.0; 4], rule)?;
                step(
                    ColorJitter::default()
                        .brightness(between("brightness", brightness, 0.0, 10.0)?)
                        .contrast(between("contrast", contrast, 0.0, 10.0)?)
                        .saturation(between("saturation", saturation, 0.0, 10.0)?)
                        .hue(between("hue", hue, 0.0, 0.5)?),
                )
            }
            Self::RandAugment(RandAugmentKeys { operations, magnitude }) => {
                between("operations", operations as f64, 0.0, 100.0)?;
                between("magnitude", magnitude, 0.0, 30.0)?;
                step(RandAugment::default().operations(operations).magnitude(magnitude))
            }
            Self::RandomErasing(RandomErasingKeys { probability, scale, ratio, noise }) => {
                check_window(scale, ratio)?;
                between("probability", probability, 0.0, 1.0)?;
                // The colour that normalising turns into zeros, which is what torchvision writes.
                let mean = |channel| data.mean.iter().cycle().nth(channel).unwrap_or(&0.0) * 255.0;
                let fill = (!noise).then(|| [0, 1, 2].map(|channel| mean(channel).round() as u8));
                let erasing = RandomErasing::default().probability(probability).fill(fill);
                step(erasing.scale(scale).ratio(ratio))
            }
            Self::Mixup(MixupKeys { alpha, probability }) => {
                let (alpha, probability) = mix_numbers(alpha, probability)?;
                Step::Mix(Mix::Mixup { alpha, probability })
            }
            Self::Cutmix(CutmixKeys { alpha, probability }) => {
                let (alpha, probability) = mix_numbers(alpha, probability)?;
                Step::Mix(Mix::CutMix { alpha, probability })
            }
        })
    }

    /// The width and height that it is set to make, if it is set to any.
    pub fn largest_size(&self, data: &DataKeys) -> Option<[usize; 2]> {
        let square = data.size.map(|side| [side; 2]);
        let area = |[width, height]: &[usize; 2]| width * height;
        match self {
            Self::Resize(keys) => {
                square.map(|sides| sides.map(|side| (side as f64 / keys.crop_ratio) as usize))
            }
            Self::Stretch(keys) => keys.size.or(square),
            Self::KeepRatioResize(keys) => keys.scales.iter().copied().max_by_key(area).or(square),
            Self::TextLine(keys) => {
                let size = |scale: LineScale| {
                    [scale.max_width.or(scale.min_width).unwrap_or(scale.height), scale.height]
                };
                keys.scales().ok()?.into_iter().map(size).max_by_key(area)
            }
            Self::Pad(keys) => {
                Some(keys.size.unwrap_or([1; 2]).map(|side| side.next_multiple_of(keys.multiple)))
            }
            Self::RandomCrop(keys) => square.map(|sides| sides.map(|side| side + 2 * keys.padding)),
            Self::CenterCrop(_) | Self::RandomResizedCrop(_) => square,
            _ => None,
        }
    }

    /// Whether it shows that images of several sizes are meant to share a batch.
    pub fn wants_padded_batches(&self) -> bool {
        matches!(self, Self::KeepRatioResize(_) | Self::TextLine(_) | Self::Pad(_))
    }

    /// Whether it resizes, crops or pads.
    pub fn sets_size(&self) -> bool {
        use TransformSpec::{CenterCrop, RandomCrop, RandomResizedCrop, Resize, Stretch};
        self.wants_padded_batches()
            || matches!(
                self,
                Resize(_) | Stretch(_) | CenterCrop(_) | RandomCrop(_) | RandomResizedCrop(_)
            )
    }

    /// How many scales it deals out to the shards.
    pub fn scales_by_shard(&self) -> usize {
        match self {
            Self::KeepRatioResize(keys) if !keys.per_sample => keys.scales.len(),
            Self::TextLine(keys) => keys.scales().map_or(0, |scales| scales.len()),
            _ => 0,
        }
    }
}
