//! What all formats of boxes do to them once they are read.

use indexmap::IndexSet;

use super::labels::Labels;
use crate::images::{BoundingBox, Window};

/// Cuts each box to its image, and leaves out those with no area. Returns notices about odd ones too.
///
/// `boxes` come with their image's number. `form` asks if they are in the form that was assumed.
pub(super) fn tidy(
    names: IndexSet<String>,
    mut boxes: Vec<(u32, BoundingBox)>,
    sizes: &[[u32; 2]],
    form: &str,
) -> (Labels, Vec<String>) {
    let mut overrunning = 0;
    for (image, found) in &mut boxes {
        let known_or_any = |side: u32| if side == 0 { u32::MAX } else { side } as usize;
        let whole = found.area();
        *found = found.within(Window::of(sizes[*image as usize].map(known_or_any)));
        overrunning += usize::from(found.area() > 0.0 && found.area() < 0.8 * whole);
    }
    let all = boxes.len();
    boxes.retain(|(_, found)| found.area() > 0.0);
    let specks = boxes.iter().filter(|(_, found)| found.area() <= 1.0).count();
    let empty = all - boxes.len();
    let notices = [
        (empty > 0).then(|| format!("left out {empty} box(es) with no area inside their image")),
        (4 * specks > all).then(|| format!("{specks} of {all} boxes are under a pixel: {form}")),
        (4 * overrunning > all)
            .then(|| format!("{overrunning} of {all} boxes overrun their image: {form}")),
    ];
    boxes.sort_by_key(|(image, _)| *image);
    let end = |image: usize| boxes.partition_point(|(of, _)| *of as usize <= image);
    let ends = (0..sizes.len()).map(end).collect();
    let boxes = boxes.into_iter().map(|(_, found)| found).collect();
    (Labels::of_boxes(names, boxes, ends), notices.into_iter().flatten().collect())
}
