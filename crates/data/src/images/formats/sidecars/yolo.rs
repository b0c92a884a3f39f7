//! YOLO's text: a line for each object, with its class's number and shares of the image's sides.

use std::collections::{HashMap, HashSet};
use std::path::Path;

use indexmap::IndexSet;
use isotrain_comm::wording::shown;

use super::super::labels::{class_name, composed};
use super::super::walk::{self, has_ending};
use super::super::{ReadContext, SourceOptions};
use super::{Annotation, BoxSet, Pair};
use crate::images::decode::size_of_file;
use crate::images::{BoundingBox, DecodeOptions};
use crate::parallel::map_indices;
use crate::text::TextFile;
use crate::{Error, Result};

/// Without names, every number up to the highest is a class.
const MOST_UNNAMED_CLASSES: usize = 100_000;
/// A box that overruns its image is cut. Far beyond that, the numbers are pixels.
const LARGEST_SHARE: f64 = 1.5;

fn numbers(line: &str) -> Option<Vec<f64>> {
    let words = line
        .split(|letter: char| letter.is_whitespace() || letter == ',')
        .filter(|word| !word.is_empty());
    words.map(|word| word.parse().ok().filter(|number: &f64| number.is_finite())).collect()
}

pub(super) fn is_annotation(file: &Path) -> bool {
    let text = TextFile::lossy(file).read().unwrap_or_default();
    text.lines().any(|line| numbers(line).is_some_and(|numbers| numbers.len() >= 5))
}

struct Object {
    class: usize,
    /// As shares of the image's sides. A polygon gives the box around it.
    edges: [f64; 4],
    is_polygon: bool,
}

fn parse(line: &str, has_key_points: bool) -> std::result::Result<Object, String> {
    let form = "a line must be a class's number, and a box's centre, width and height";
    let numbers = numbers(line).ok_or(form)?;
    let (&class, shares) = numbers
        .split_first()
        .filter(|(class, _)| **class >= 0.0 && class.fract() == 0.0)
        .ok_or(form)?;
    // A fifth number is a detector's score.
    let is_box = has_key_points || shares.len() <= 5;
    let shares = if is_box { &shares[..shares.len().min(4)] } else { shares };
    if let Some(share) = shares.iter().find(|share| share.abs() > LARGEST_SHARE) {
        return Err(format!(
            "{share} is no share of the image's side: YOLO's numbers are from 0 to 1"
        ));
    }
    let edges = match (shares, shares.as_chunks::<2>()) {
        (&[x, y, width, height], _) => {
            [x - width / 2.0, y - height / 2.0, x + width / 2.0, y + height / 2.0]
        }
        (_, (points @ [_, _, _, ..], [])) => {
            let extreme = |axis: usize, pick: fn(f64, f64) -> f64| {
                points.iter().map(|point| point[axis]).fold(f64::NAN, pick)
            };
            [extreme(0, f64::min), extreme(1, f64::min), extreme(0, f64::max), extreme(1, f64::max)]
        }
        _ => return Err(form.into()),
    };
    Ok(Object { class: class as usize, edges, is_polygon: !is_box })
}

/// The names in labelImg's, Darknet's or Roboflow's file, in `folder` or above it.
fn names_near(folder: &Path, root: &Path, options: &SourceOptions) -> Result<Option<Vec<String>>> {
    let lists_names = |name: &Path, is_folder: bool| {
        !is_folder
            && (has_ending(name, &["names", "labels"])
                || name.as_os_str().eq_ignore_ascii_case("classes.txt"))
    };
    let read = |file: &Path| -> Result<Vec<_>> {
        let text = options.text_file(file).read()?;
        Ok(text.trim().lines().map(|name| composed(&class_name(name))).collect())
    };
    for place in folder.ancestors().take_while(|place| *place == folder || place.starts_with(root))
    {
        let files = walk::entries(place, lists_names)?;
        let Some((first, others)) = files.split_first() else { continue };
        let names = read(first)?;
        for other in others {
            if read(other)? != names {
                let problem =
                    format!("{} has other class names\nhint: remove the wrong one", shown(other));
                return Err(Error::file(first, problem));
            }
        }
        return Ok(Some(names));
    }
    Ok(None)
}

/// A name that comes again is another class, and gets its number.
fn told_apart(names: Vec<String>) -> Vec<String> {
    let mut seen = HashSet::new();
    let distinct = |(class, name): (usize, String)| {
        if seen.insert(name.clone()) { name } else { format!("{name} ({class})") }
    };
    names.into_iter().enumerate().map(distinct).collect()
}

/// The names for the files in `folder`. labelImg may have left them with the training's files alone.
fn names_for(folder: &Path, set: &BoxSet, options: &SourceOptions) -> Result<Option<Vec<String>>> {
    if let Some(yaml) = &set.yaml {
        return Ok(Some(yaml.names.clone()));
    }
    let training = set.splits[0].iter().find_map(|pair| pair.boxes.as_deref()?.parent());
    let near = [folder].into_iter().chain(training).map(|own| names_near(own, &set.root, options));
    near.filter_map(Result::transpose).next().transpose()
}

/// An unreadable image has no size, and is left for the loader to report or to skip.
fn sizes(pairs: &[&Pair], options: &SourceOptions) -> Result<Vec<[u32; 2]>> {
    let decoding = DecodeOptions { exif_rotation: options.exif_rotation };
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let size = |index: usize| match size_of_file(&pairs[index].image, decoding) {
        Err(Error::Unreadable { .. }) => Ok([0; 2]),
        size => Ok(size?.map(|side| side as u32)),
    };
    map_indices(pairs.len(), threads, size).into_iter().collect()
}

/// The classes in the order of their numbers, and each image's annotation.
pub(super) fn read(
    pairs: &[&Pair],
    set: &BoxSet,
    context: &mut ReadContext,
) -> Result<(IndexSet<String>, Vec<Annotation>)> {
    let (options, yaml) = (context.options, set.yaml.as_ref());
    let has_key_points = yaml.is_some_and(|yaml| yaml.has_key_points);
    let (mut classes, mut annotations, mut names_in) =
        (IndexSet::new(), Vec::new(), HashMap::new());
    let (mut unnamed, mut has_polygons) = (0, false);
    for (pair, size) in pairs.iter().zip(sizes(pairs, options)?) {
        let mut annotation = Annotation { size, boxes: Vec::new() };
        if let Some((file, folder)) =
            pair.boxes.as_deref().and_then(|file| Some((file, file.parent()?)))
        {
            if !names_in.contains_key(folder) {
                let names = names_for(folder, set, options)?.map(told_apart);
                classes.extend(names.iter().flatten().cloned());
                names_in.insert(folder, names);
            }
            for line in options.text_file(file).lines()? {
                let (number, line) = line?;
                if line.trim().is_empty() {
                    continue;
                }
                let wrong = |problem: String| Error::line(file, number, problem);
                let Object { class, edges: shares, is_polygon } =
                    parse(&line, has_key_points).map_err(wrong)?;
                has_polygons |= yaml.is_none() && is_polygon;
                let name = match &names_in[folder] {
                    Some(names) => names.get(class).cloned().ok_or_else(|| {
                        wrong(format!(
                            "the class is {class}, and the {} names count from 0",
                            names.len()
                        ))
                    })?,
                    None if class < MOST_UNNAMED_CLASSES => {
                        unnamed = unnamed.max(class + 1);
                        class.to_string()
                    }
                    None => {
                        return Err(wrong(format!(
                            "a class without a name must be below {MOST_UNNAMED_CLASSES}"
                        )));
                    }
                };
                let edges = std::array::from_fn(|at| (shares[at] * f64::from(size[at % 2])) as f32);
                annotation.boxes.push((name, BoundingBox::new(edges, 0)));
            }
        }
        annotations.push(annotation);
    }
    let notice = format!(
        "the classes are numbers, since {} has no data.yaml and no classes.txt",
        shown(&set.root)
    );
    let polygons = "lines of more than 6 numbers are taken for polygons: key points need a data.yaml with `kpt_shape`";
    for (holds, notice) in [(unnamed > 0, notice), (has_polygons, polygons.into())] {
        context.notices.extend((holds && !context.notices.contains(&notice)).then_some(notice));
    }
    classes.extend((0..unnamed).map(|class| class.to_string()));
    Ok((classes, annotations))
}
