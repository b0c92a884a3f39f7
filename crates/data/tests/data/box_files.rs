//! Pascal VOC's and YOLO's files, against the same boxes in COCO's form.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use isotrain_data::images::*;
use isotrain_testkit::test_data;
use serde_json::json;

use crate::common::{open, options, photos, png, problem, write};

/// By each image's name, its boxes' classes and edges.
type Boxes = BTreeMap<String, Vec<(String, [f32; 4])>>;

fn boxes_of(splits: &Splits, source: &dyn Source) -> Boxes {
    let of = |index| {
        let name =
            Path::new(&source.describe(index)).file_name().unwrap().to_str().unwrap().to_owned();
        let named =
            |found: &BoundingBox| (splits.classes[found.class as usize].clone(), found.edges);
        (name, source.target(index).boxes().iter().map(named).collect())
    };
    (0..source.len()).map(of).collect()
}

fn as_voc([width, height]: [usize; 2], boxes: &[(String, [f32; 4])]) -> String {
    let object = |(name, [left, top, right, bottom]): &(String, [f32; 4])| {
        let edges = format!(
            "<xmin>{}</xmin><ymin>{}</ymin><xmax>{right}</xmax><ymax>\n{bottom}</ymax>",
            left + 1.0,
            top + 1.0
        );
        let part = "<part><name>head</name><bndbox><xmin>1</xmin></bndbox></part>";
        format!("<object><name>{name}</name>{part}<bndbox>{edges}</bndbox></object><note/>")
    };
    let size = format!("<size><width>{width}</width><height>{height}</height></size>");
    format!(
        "<?xml version=\"1.0\"?>\r\n<annotation verified=\"no\">{size}{}</annotation>",
        String::from_iter(boxes.iter().map(object))
    )
}

fn as_yolo(size: [usize; 2], boxes: &[(String, [f32; 4])], classes: &[String]) -> String {
    let [width, height] = size.map(|side| side as f32);
    let line = |(name, [left, top, right, bottom]): &(String, [f32; 4])| {
        let class = classes.iter().position(|own| own == name).unwrap();
        let (x, y) = ((left + right) / 2.0 / width, (top + bottom) / 2.0 / height);
        format!(
            "{class} {x:.6} {y:.6} {:.6} {:.6}\r\n",
            (right - left) / width,
            (bottom - top) / height
        )
    };
    boxes.iter().map(line).collect()
}

/// Writes the COCO set in each usual layout, with one image for validation, and reads it back.
fn check_layouts(coco: &Splits) {
    let (expected, source) = (boxes_of(coco, &*coco.train), &coco.train);
    let list = format!("names: {}\n", json!(coco.classes));
    let table = String::from_iter(
        coco.classes.iter().enumerate().map(|(class, name)| format!("  {class}: {name}\n")),
    );
    // Each has the images' folder, a file of boxes, a file with a line for each image, and another file.
    for (images, boxes, lines, (other, text)) in [
        (
            "VOC2007/JPEGImages",
            "VOC2007/Annotations/STEM.xml",
            "VOC2007/ImageSets/Main/SPLIT.txt:STEM",
            ("notes", String::new()),
        ),
        ("SPLIT", "SPLIT/STEM.xml", "", ("README.txt", "Exported".into())),
        ("images/SPLIT", "annotations/STEM.xml", "", ("notes", String::new())),
        (
            "images/SPLIT",
            "labels/SPLIT/STEM.txt",
            "",
            (
                "data.yaml",
                format!("path: /gone/set\ntrain: images/train\nval: [images/val]\nnames:\n{table}"),
            ),
        ),
        (
            "SPLIT/images",
            "SPLIT/labels/STEM.txt",
            "",
            (
                "data.yaml",
                format!("train: ../train/images\nval: ../val/images\ntest: ../test/images\n{list}"),
            ),
        ),
        (
            "images",
            "labels/STEM.txt",
            "SPLIT.txt:./images/NAME",
            ("coco.yml", format!("train: train.txt\nval: val.txt\n{list}")),
        ),
        ("obj", "obj/STEM.txt", "SPLIT.txt:data/obj/NAME", ("obj.names", coco.classes.join("\n"))),
        (
            "images/SPLIT",
            "labels/SPLIT/STEM.txt",
            "",
            ("labels/classes.txt", coco.classes.join("\r\n")),
        ),
    ] {
        let root = tempfile::tempdir().unwrap();
        write(root.path().join(other), text);
        let is_val = |index: usize| index == 1;
        for index in 0..source.len() {
            let path = std::path::PathBuf::from(source.describe(index));
            let (name, stem) = (
                path.file_name().unwrap().to_str().unwrap(),
                path.file_stem().unwrap().to_str().unwrap(),
            );
            let fill = |pattern: &str| {
                pattern
                    .replace("SPLIT", if is_val(index) { "val" } else { "train" })
                    .replace("STEM", stem)
                    .replace("NAME", name)
            };
            write(root.path().join(fill(images)).join(name), fs::read(&path).unwrap());
            let (size, own) = (source.size(index).unwrap(), &expected[name]);
            write(
                root.path().join(fill(boxes)),
                if boxes.ends_with("xml") {
                    as_voc(size, own)
                } else {
                    as_yolo(size, own, &coco.classes)
                },
            );
            if let Some((file, line)) = fill(lines).split_once(':') {
                write(
                    root.path().join(file),
                    fs::read_to_string(root.path().join(file)).unwrap_or_default() + line + "\n",
                );
            }
        }
        let yaml = other.contains(".y").then(|| root.path().join(other));
        for (place, prefers_boxes) in
            [(root.path().into(), true), (yaml.unwrap_or(root.path().into()), false)]
        {
            let set = |options: &mut SourceOptions| {
                (options.prefers_boxes, options.classes) =
                    (prefers_boxes, Some(coco.classes.clone()))
            };
            let splits = Splits::open(&place, &options(set))
                .unwrap_or_else(|error| panic!("{boxes}: {error}"));
            let mut read = boxes_of(&splits, &**splits.val.as_ref().unwrap());
            assert_eq!((read.len(), &splits.notices), (1, &Vec::new()), "{boxes}");
            read.append(&mut boxes_of(&splits, &*splits.train));
            assert!(
                read.keys().eq(expected.keys())
                    && read.values().map(Vec::len).eq(expected.values().map(Vec::len)),
                "{boxes}"
            );
            for ((class, edges), (true_class, true_edges)) in
                read.values().flatten().zip(expected.values().flatten())
            {
                let is_close =
                    edges.iter().zip(true_edges).all(|(own, other)| (own - other).abs() < 0.01);
                assert!(
                    class == true_class && is_close,
                    "{boxes}: {class} {edges:?}, and not {true_class} {true_edges:?}"
                );
            }
        }
    }
}

#[test]
fn every_usual_layout_gives_cocos_boxes() {
    let root = photos(&["a.png", "b b.png", "empty.png"]);
    write(root.path().join("a.png"), png(12, 40, 0));
    let image = |id, name, width, height| json!({"id": id, "file_name": name, "width": width, "height": height});
    let object = |image, class, bbox: [f32; 4]| json!({"image_id": image, "category_id": class, "bbox": bbox});
    let coco = json!({
        "images": [image(1, "a.png", 12, 40), image(2, "b b.png", 30, 20), image(3, "empty.png", 30, 20)],
        "categories": [{"id": 1, "name": "red fox"}, {"id": 2, "name": "elk"}],
        "annotations": [object(1, 2, [0.0, 0.0, 12.0, 40.0]), object(1, 1, [2.5, 3.0, 4.0, 30.0]), object(2, 1, [20.0, 5.0, 9.0, 6.0])],
    });
    write(root.path().join("instances.json"), coco.to_string());
    check_layouts(&open(&root));
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_boxes_are_the_same_in_every_layout_with_test_data() {
    check_layouts(&open(&test_data("coco")));
}

#[test]
fn polygons_difficult_objects_and_images_without_files_are_dealt_with() {
    let root = photos(&["images/a.png", "images/b.png"]);
    write(root.path().join("labels/a.txt"), "1 0.1 0.5 0.5 0.25 0.9 0.75\n0 0.5 0.5 0.2 0.5 0.99");
    let yolo = open(&root);
    let expected = [("1".into(), [3.0, 5.0, 27.0, 15.0]), ("0".into(), [12.0, 5.0, 18.0, 15.0])];
    assert_eq!(
        boxes_of(&yolo, &*yolo.train),
        [("a.png".into(), expected.into()), ("b.png".into(), vec![])].into()
    );
    assert!(
        yolo.notices[0].contains("count as having no object")
            && yolo.notices[1].contains("the classes are numbers")
            && yolo.notices[2].contains("are taken for polygons")
    );

    let root = photos(&["a.png", "b.png"]);
    write(
        root.path().join("a.xml"),
        as_voc([30, 20], &[("elk".into(), [1.0, 1.0, 9.0, 9.0])])
            .replace("<bndbox><xmin>2", "<difficult>1</difficult><bndbox><xmin>2"),
    );
    let voc = open(&root);
    assert!(
        voc.train.len() == 1
            && voc.train.target(0).boxes()[0].crowd
            && voc.notices[0].contains("are left out")
    );
}

#[test]
fn faults_are_named_with_their_file() {
    let names = "train: images\nnames: [fox]";
    for (yaml, line, expected) in [
        (names, "0 15 10 6 8", "labels/a.txt:2: 15 is no share of the image's side"),
        (
            names,
            "1 0.5 0.5 0.1 0.1",
            "labels/a.txt:2: the class is 1, and the 1 names count from 0",
        ),
        (names, "fox 0.5 0.5 0.1 0.1", "labels/a.txt:2: a line must be a class's number"),
        ("train: images\nnc: 2\nnames: [fox]", "", "data.yaml: `nc` is 2, but there are 1 `names`"),
        ("train: photos\nnames: [fox]", "", "data.yaml: `train` is photos, which does not exist"),
        ("names: [fox", "", "data.yaml: this is not valid YAML"),
        (&"[".repeat(100_000), "", "data.yaml: this is not valid YAML"),
    ] {
        let root = photos(&["images/a.png"]);
        write(root.path().join("labels/a.txt"), format!("0 0.5 0.5 0.1 0.1\n{line}"));
        write(root.path().join("data.yaml"), yaml);
        assert!(
            problem(&root, "data.yaml").starts_with(&format!("ROOT/{expected}")),
            "{}",
            problem(&root, "data.yaml")
        );
    }
    let nested = format!("<annotation>{}", "<a>".repeat(100_000));
    for text in [
        "<annotation><object><name>fox</name></object></annotation>",
        "<annotation><object>",
        &nested,
    ] {
        let root = photos(&["a.png"]);
        write(root.path().join("a.xml"), text);
        assert!(
            problem(&root, "").starts_with("ROOT/a.xml: this is not Pascal VOC's XML"),
            "{}",
            problem(&root, "")
        );
    }
}

/// Each image with one box of class 0 in a file beside it, and other files.
fn with_boxes(images: &[&str], files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = photos(images);
    for image in images {
        write(root.path().join(image).with_extension("txt"), "0 0.5 0.5 0.2 0.2");
    }
    files.iter().for_each(|(name, text)| write(root.path().join(name), text));
    root
}

fn open_boxes(root: &Path) -> isotrain_data::Result<Splits> {
    Splits::open(root, &options(|options| options.prefers_boxes = true))
}

#[test]
fn lists_deal_the_images_by_their_paths_whatever_the_folders_are_called() {
    for (images, lists) in [
        (
            ["a/0.png", "a/1.png", "b/0.png"],
            [("train.txt", "a/0.png\na/1.png"), ("val.txt", "x\\b\\0.png")],
        ),
        (["train/0.png", "train/1.png", "val/0.png"], [("train.txt", "0\n1"), ("val.txt", "0")]),
        (
            ["obj_train_data/0.png", "obj_train_data/1.png", "obj_train_data/2.png"],
            [("Train.txt", "data/0.png\ndata/1.png"), ("Validation.txt", "data/2.png 2.txt")],
        ),
        (
            ["set/obj/0.png", "set/obj/1.png", "set/obj/2.png"],
            [("set/ImageSets/trainval.txt", "0\n1\n2"), ("set/ImageSets/val.txt", "2")],
        ),
    ] {
        let root = with_boxes(
            &images,
            &[&lists[..], &[("obj.names", "fox"), ("set/obj.names", "fox")]].concat(),
        );
        let splits = open_boxes(root.path()).unwrap();
        let val = splits.val.unwrap();
        assert_eq!((splits.train.len(), val.len(), splits.notices), (2, 1, vec![]), "{lists:?}");
        assert!(val.describe(0).ends_with(images[2]));
    }
    let twice = with_boxes(&["a/0.png", "b/0.png"], &[("train.txt", "0.png")]);
    assert!(
        open_boxes(twice.path()).err().unwrap().to_string().contains("train.txt:1: this could be")
    );
    let lists = [("train.txt", "0.png\ngone.png"), ("test.txt", "1.png")];
    let notices = open_boxes(with_boxes(&["a/0.png", "a/1.png"], &lists).path()).unwrap().notices;
    for expected in ["could not find 1 image, such as gone", "test.txt is not used"] {
        assert!(notices.iter().any(|notice| notice.contains(expected)), "{notices:?}");
    }
}

#[test]
fn class_names_are_neither_merged_nor_taken_from_the_wrong_file() {
    let images = ["train/a.png", "val/b.png"];
    let repeated = with_boxes(&images, &[("train/classes.txt", "crane\ncrane\nfox")]);
    assert_eq!(open_boxes(repeated.path()).unwrap().classes, ["crane", "crane (1)", "fox"]);
    let rivals = with_boxes(&images, &[("classes.txt", "fox"), ("coco.names", "person")]);
    assert!(open_boxes(rivals.path()).err().unwrap().to_string().contains("has other class names"));

    let voc = photos(&["a.png"]);
    write(voc.path().join("a.xml"), as_voc([30, 20], &[("elk".into(), [1.0, 1.0, 9.0, 9.0])]));
    write(voc.path().join("data.yaml"), "names: [fox, elk]");
    assert_eq!(open_boxes(voc.path()).unwrap().classes, ["elk"]);
}
