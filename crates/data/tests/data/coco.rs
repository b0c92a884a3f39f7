//! COCO files.

use isotrain_data::images::*;
use isotrain_testkit::test_data;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::{open, photos, problem, train, val, write};

pub fn instances() -> Value {
    let boxed = |image, category, bbox, crowd| json!({"image_id": image, "category_id": category, "bbox": bbox, "iscrowd": crowd});
    json!({
        "annotations": [
            boxed(json!(900), 90, [1.0, 2.0, 3.0, 4.5], json!(0)),
            boxed(json!("7"), 3, [25.0, -2.0, 10.0, 10.0], json!(true)),
            boxed(json!(900), 3, [5.0, 5.0, 0.0, 4.0], json!(0)),
            boxed(json!(900), 3, [31.0, 5.0, 4.0, 4.0], json!(0)),
            boxed(json!(900), 3, [0.0, 0.0, 30.0, 20.0], json!(1)),
        ],
        "categories": [{"id": 90, "name": "ant"}, {"id": 3, "name": "zebra"}, {"id": 17, "name": "yak"}],
        "images": [
            {"id": 900, "file_name": "a.jpg", "width": 30, "height": 20},
            {"id": 12, "file_name": "b.jpg"},
            {"id": 7, "file_name": "c.jpg", "width": 30.0, "height": "20"},
        ],
    })
}

fn with_instances(change: impl FnOnce(&mut Value)) -> TempDir {
    let (root, mut file) = (photos(&["images/a.jpg", "images/b.jpg", "images/c.jpg"]), instances());
    change(&mut file);
    write(root.path().join("x.json"), serde_json::to_string_pretty(&file).unwrap());
    root
}

#[test]
fn gaps_crowds_empty_images_and_empty_boxes_are_dealt_with() {
    let splits = open(&with_instances(|_| ()));
    assert_eq!((splits.format, splits.labels), (Format::Coco, LabelKind::Boxes));
    assert_eq!(splits.classes, ["zebra", "yak", "ant"]);
    let boxes = |index| {
        Vec::from_iter(
            splits
                .train
                .target(index)
                .boxes()
                .iter()
                .map(|bbox| (bbox.edges, bbox.class, bbox.crowd)),
        )
    };
    assert_eq!(boxes(0), [([1.0, 2.0, 4.0, 6.5], 2, false), ([0.0, 0.0, 30.0, 20.0], 0, true)]);
    assert_eq!(splits.train.target(1), Target::Boxes(Vec::new()));
    assert_eq!(boxes(2), [([25.0, 0.0, 30.0, 8.0], 0, true)]);
    assert!(splits.notices[0].ends_with("left out 2 box(es) with no area inside their image"));
}

#[test]
fn the_usual_layout_is_found_and_classes_are_matched_by_name() {
    let names = ["a", "b", "c"]
        .map(|name| ["train2017", "val2017"].map(|split| format!("{split}/{name}.jpg")));
    let root = photos(&Vec::from_iter(names.iter().flatten().map(String::as_str)));
    let mut swapped = instances();
    swapped["categories"] = json!([{"id": 3, "name": "ant"}, {"id": 90, "name": "yak"}]);
    write(root.path().join("annotations/instances_train2017.json"), instances().to_string());
    write(root.path().join("annotations/instances_val2017.json"), swapped.to_string());
    write(root.path().join("annotations/captions_val2017.json"), r#"{"images": []}"#);
    let splits = open(&root);
    assert_eq!(train(&splits), ["0 2 box(es)", "2 0 box(es)", "4 1 box(es)"]);
    assert_eq!(val(&splits), ["1 2 box(es)", "3 0 box(es)", "5 1 box(es)"]);
    assert_eq!(splits.val.unwrap().target(2).boxes()[0].class, 2);
}

#[test]
fn a_size_that_contradicts_the_image_makes_it_unreadable() {
    let root = with_instances(|file| {
        file["images"][0] = json!({"id": 900, "file_name": "a.jpg", "width": 20, "height": 30})
    });
    let report = check(&open(&root), DecodeOptions::default(), 1, || ());
    let [image] = &report.unreadable[..] else { panic!("{report:?}") };
    assert!(image.reason.starts_with("the image is 30 × 20, but its annotation says 20 × 30"));
    assert!(image.path.ends_with("a.jpg") && !image.reason.contains("exif_rotation"));
}

#[test]
fn boxes_in_another_form_get_a_notice() {
    for (bbox, expected) in [
        ([0.1, 0.1, 0.5, 0.5], "are under a pixel"),
        ([20.0, 10.0, 28.0, 18.0], "overrun their image"),
    ] {
        let root = with_instances(|file| {
            file["annotations"] = json!([{"image_id": 7, "category_id": 3, "bbox": bbox}])
        });
        assert!(open(&root).notices[0].contains(expected));
    }
}

#[test]
fn faults_are_named() {
    for (pointer, value, expected) in [
        (
            "/annotations/1/image_id",
            json!(8),
            ": annotation 2 is of the image with id 8, and there is none",
        ),
        ("/annotations/1/category_id", json!(0), ": annotation 2 is of the category with id 0"),
        ("/annotations/0/bbox", json!([1, 2]), ":11: entry 1: `bbox` must have 4 numbers, not 2"),
        ("/images/1/id", json!(900), "two images have the id 900"),
        ("/images/1/file_name", json!("d.jpg"), ": entry 2: there is no file ROOT/images/d.jpg"),
        ("/categories", json!({}), "expected a list"),
    ] {
        let found =
            problem(&with_instances(|file| *file.pointer_mut(pointer).unwrap() = value), "");
        assert!(found.starts_with("ROOT/x.json:") && found.contains(expected), "{found}");
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_annotations_are_read_with_test_data() {
    let splits = open(&test_data("coco"));
    let report = check(&splits, DecodeOptions::default(), 2, || ());
    assert_eq!((splits.train.len(), splits.classes.len(), report.unreadable.len()), (26, 80, 0));
    assert_eq!(report.classes.iter().map(|class| class.train).sum::<usize>(), 134);
    assert_eq!((0..26).filter(|&index| splits.train.target(index).boxes().is_empty()).count(), 2);
}
