//! Layouts and labels that are easily taken for something else.

use std::fs;
use std::path::Path;

use isotrain_data::images::*;
use tempfile::TempDir;

use crate::common::{open, options, photos, png, problem, train, val, write};

/// Images named `0.png`, `1.png` and so on, each with its label in a list.
fn listed(name: &str, header: &str, separator: &str, labels: &[&str]) -> TempDir {
    let names = Vec::from_iter((0..labels.len()).map(|number| format!("{number}.png")));
    let root = photos(&Vec::from_iter(names.iter().map(String::as_str)));
    let rows = names.iter().zip(labels).map(|(name, label)| format!("{name}{separator}{label}\n"));
    write(root.path().join(name), String::from_iter([header.into()].into_iter().chain(rows)));
    root
}

fn open_with(
    root: impl AsRef<Path>,
    change: impl FnOnce(&mut SourceOptions),
) -> Result<Splits, String> {
    Splits::open(root.as_ref(), &options(change)).map_err(|error| error.to_string())
}

fn as_text(options: &mut SourceOptions) {
    options.labels = Some(LabelKind::Text);
}

#[test]
fn folders_that_are_plainly_not_classes_are_refused_unless_trusted() {
    for (files, expected) in [
        (&["train_images/a.png", "test_images/a.png"][..], "look like splits"),
        (&["trainA/a.png", "trainB/a.png", "testA/a.png"], "look like splits"),
        (&["val/a.png", "test/a.png"], "look like splits"),
        (&["images/a.png", "masks/a.png"], "`images` and `masks` look like images and their masks"),
        (&["JPEGImages/a.png", "SegmentationClass/a.png"], "masks are not read"),
        (&["train/image/a.png", "train/label/a.png"], "masks are not read"),
        (
            &["ill/images/a.png", "ill/masks/a.png", "well/images/a.png"],
            "ROOT/ill: `images` and `masks`",
        ),
        (&["part_1/a.png", "part_2/b.png"], "look like parts of one set"),
    ] {
        let root = photos(files);
        assert!(problem(&root, "").contains(expected), "{files:?}: {}", problem(&root, ""));
        assert!(open_with(&root, |options| options.trust_labels = true).is_ok(), "{files:?}");
    }
    for classes in
        [["mask", "no_mask"], ["class_1", "class_2"], ["image", "text"], ["label", "box"]]
    {
        let files = classes.map(|class| format!("{class}/a.png"));
        assert_eq!(open(&photos(&files.each_ref().map(String::as_str))).classes.len(), 2);
    }
}

#[test]
fn a_list_that_labels_every_image_otherwise_wins_or_is_named() {
    let with = |above: &str, list: &str, header: &str, labels: [&str; 4]| {
        let files = ["day/a.png", "day/b.png", "night/c.png", "night/d.png"]
            .map(|file| format!("{above}{file}"));
        let root = photos(&files.each_ref().map(String::as_str));
        let rows = files.iter().zip(labels).map(|(file, label)| format!("{file},{label}\n"));
        write(root.path().join(list), format!("{header}{}", String::from_iter(rows)));
        root
    };
    let animals = ["fox", "owl", "fox", "owl"];
    for (above, list) in [("", "data.csv"), ("train/", "train.csv")] {
        let root = with(above, list, "path,label\n", animals);
        let splits = open(&root);
        assert_eq!(train(&splits), ["0 fox", "1 owl", "2 fox", "3 owl"]);
        assert!(splits.notices[0].contains("gives the classes"), "{:?}", splits.notices);
        let as_stored = |classes: [&str; 2]| {
            open_with(&root, |options| options.classes = Some(classes.map(String::from).into()))
                .unwrap()
                .format
        };
        assert_eq!(
            [as_stored(["fox", "owl"]), as_stored(["day", "night"])],
            [Format::List, Format::Folders]
        );
    }
    let root = with("", "data.csv", "path,spotted_by\n", animals);
    assert!(
        open(&root).classes == ["day", "night"]
            && open(&root).notices[0].contains("data.csv has others")
    );
    let by_column = open_with(&root, |options| options.label_column = Some("spotted_by".into()));
    assert_eq!(by_column.unwrap().classes, ["fox", "owl"]);
    let agreeing = open(&with("", "data.csv", "path,label\n", ["0", "0", "1", "1"]));
    assert!(agreeing.format == Format::Folders && agreeing.notices.is_empty());
}

#[test]
fn several_fields_or_labels_in_a_cell_are_refused() {
    for (labels, is_text, expected) in [
        (&["rust", "mould", "rust mould", "mould rust"][..], false, "multi-label"),
        (&["rust", "mould", "rust|mould"], false, "multi-label"),
        (&["['rust']", "['rust', 'mould']"], false, "multi-label"),
        (&["[3]", "[3, 5]"], false, "multi-label"),
        (&["16 0", "1", "7 1 2"], false, "several fields"),
        (&["1 1 1", "2 1 2"], false, "set `data.label_column` to its number"),
        (&["10,20,30,40,0 5,5,9,9,1", "1,2,3,4,1"], false, "several fields"),
        (&["a_mask.png", "b_mask.png"], false, "masks are not read"),
        (&["ok 154 408 768 27 51 AT A", "ok 154 507 766 213 48 NN MOVE"], true, "several fields"),
        (&[r#"[{"transcription": "a", "points": [[1, 1]]}]"#], true, "JSON"),
    ] {
        let root = listed("labels.txt", "", "\t", labels);
        let kind = is_text.then_some(LabelKind::Text);
        let refusal = open_with(&root, |options| options.labels = kind).err().unwrap_or_default();
        assert!(
            refusal.contains(expected) && refusal.contains("labels.txt"),
            "{labels:?}: {refusal}"
        );
        assert!(
            open_with(&root, |options| (options.labels, options.trust_labels) = (kind, true))
                .is_ok()
        );
    }
    for (labels, notices) in [
        (&["tiger", "cat", "tiger shark", "sea lion", "tiger cat"][..], 0),
        (&["(0, 10]", "(10, 20]"], 0),
        (&["orange", "juice", "orange juice"], 1),
    ] {
        let root = listed("labels.txt", "", "\t", &[labels, labels].concat());
        assert_eq!(open(&root).notices.len(), notices, "{labels:?}");
    }
    assert!(open_with(listed("labels.txt", "", "\t", &["4111 1111 1111 1111"]), as_text).is_ok());
}

#[test]
fn a_field_of_a_text_list_can_be_named_by_its_number() {
    let pets = listed("list.txt", "# Image CLASS SPECIES\n", " ", &["3 1 1", "5 2 1"]);
    for (column, expected) in [("2", ["0 3", "1 5"]), ("3", ["0 1", "1 2"])] {
        assert_eq!(
            train(&open_with(&pets, |options| options.label_column = Some(column.into())).unwrap()),
            expected
        );
    }
    let words = listed(
        "words.txt",
        "#--- words ---#\n#\n",
        " ",
        &["ok 154 1 2 3 4 AT A", "ok 154 5 6 7 8 NN B B C"],
    );
    let ninth = |options: &mut SourceOptions| {
        (options.labels, options.label_column) = (Some(LabelKind::Text), Some("9".into()))
    };
    assert_eq!(train(&open_with(&words, ninth).unwrap()), [r#"0 "A""#, r#"1 "B B C""#]);
}

#[test]
fn quotes_belong_to_a_text_unless_the_list_quotes_its_cells() {
    for (separator, written, texts) in [
        ("\t", [r#""Lamp""#, "shade"], [r#""Lamp""#, "shade"]),
        ("\t", [r#""Hi, you""#, r#"5" nail"#], [r#""Hi, you""#, r#"5" nail"#]),
        ("\t", [r#""5"" nail""#, "shade"], [r#"5" nail"#, "shade"]),
        ("\t", [r#""Lamp""#, r#""shade""#], ["Lamp", "shade"]),
        (" ", [r#""Lamp""#, r#""a shade""#], ["Lamp", "a shade"]),
        (", ", [r#""5\" nail""#, r#""a, \\b""#], [r#"5" nail"#, r"a, \b"]),
        (", ", [r#""\"""#, r#""shade""#], ["\"", "shade"]),
        (", ", [r#""5" nail""#, r#""shade""#], [r#"5" nail"#, "shade"]),
        (",", [r#""C:\""#, r#""a ""b""""#], [r"C:\", r#"a "b""#]),
    ] {
        let splits = open_with(listed("gt.txt", "", separator, &written), as_text);
        let read = splits.map(|splits| [0, 1].map(|index| splits.train.target(index)));
        assert_eq!(read, Ok(texts.map(|text| Target::Text(text.into()))), "{written:?}");
    }
}

#[test]
fn one_hot_columns_are_classes() {
    let header = "filename, owl, elk, fox\n";
    assert_eq!(
        train(&open(&listed("_classes.csv", header, ", ", &["1, 0, 0", "0, 0, 1"]))),
        ["0 owl", "1 fox"]
    );
    assert_eq!(
        train(&open(&listed("labels.csv", "", ",", &["0.0,1.0", "1.0e+00,0.0e+00"]))),
        ["0 1", "1 0"]
    );
    for (row, expected) in [
        ("1,1,0", "3: this row has both `owl` and `elk`, and multi-label"),
        ("0,0,0", "3: this row has a 1 in no"),
        ("0,N/A,1", "3: `elk` is `N/A`, and not 0 or 1"),
    ] {
        assert!(
            problem(&listed("labels.csv", header, ",", &["0,1,0", row]), "").contains(expected)
        );
    }
    let folds = listed("labels.csv", "filename,owl,elk,fold\n", ",", &["1,0,0", "0,1,1", "1,0,2"]);
    assert!(problem(&folds, "").contains("if `owl` to `elk` are one-hot classes, remove"));
    let shops = listed("labels.csv", "image,aldi,target,lidl\n", ",", &["1,0,0", "0,1,0", "0,0,1"]);
    assert_eq!(train(&open(&shops)), ["0 aldi", "1 target", "2 lidl"]);
    let remarked = listed("labels.csv", "filename,owl,elk,remark\n", ",", &["1,0,dark", "0,1,"]);
    assert!(problem(&remarked, "").contains("if `owl` to `elk` are one-hot classes, remove"));
}

#[test]
fn a_flat_validation_folder_is_labelled_by_its_list() {
    for (inner, lists) in [
        (
            "images/",
            &[("val/val_annotations.txt", "x.png\tn2\t0\t1\t9\t9\ny.png\tn1\t0\t1\t9\t9")][..],
        ),
        ("", &[("meta/val.txt", "x.png 1\ny.png 0")]),
        ("", &[("meta/val.txt", "x.png 0\ny.png 1"), ("meta/train.txt", "n1/a.png 1\nn2/b.png 0")]),
        (
            "",
            &[(
                "LOC_val_solution.csv",
                "ImageId,PredictionString\nx,n2 1 2 3 4\ny,n1 1 2 3 4 n1 5 6 7 8",
            )],
        ),
    ] {
        let root = photos(&[
            "train/n1/a.png",
            "train/n2/b.png",
            &format!("val/{inner}x.png"),
            &format!("val/{inner}y.png"),
        ]);
        assert!(problem(&root, "").contains("or a list of its images"));
        lists.iter().for_each(|(name, text)| write(root.path().join(name), text));
        assert_eq!(val(&open(&root)), ["2 n2", "3 n1"], "{lists:?}");
    }
    let root =
        photos(&["train/n1/a.png", "train/n2/b.png", "train/n3/c.png", "val/x.png", "val/y.png"]);
    write(root.path().join("val.txt"), "x.png 1\ny.png 2");
    assert!(
        problem(&root, "")
            .contains("val.txt: its labels, such as `1`, are not all names or numbers")
    );
}

#[test]
fn ids_are_found_in_several_folders_unless_one_could_be_two_images() {
    let root = photos(&["part_1/a.png", "part_2/deep/b.png", "part_2/deep/c.png"]);
    write(root.path().join("metadata.csv"), "image_id,dx\na,fox\nb,owl\nc,fox");
    assert_eq!(train(&open(&root)), ["0 fox", "1 owl", "2 fox"]);
    for other in ["masks/a.png", "test/b.png"] {
        write(root.path().join(other), png(3, 2, 9));
    }
    assert_eq!(train(&open(&root.path().join("metadata.csv"))), ["0 fox", "1 owl", "2 fox"]);
    write(root.path().join("thumbnails/b.png"), png(3, 2, 9));
    let both = "metadata.csv:3: the image could be ROOT/part_2/deep/b.png or ROOT/thumbnails/b.png";
    let problem = problem(&root, "metadata.csv");
    assert!(problem.contains(both), "{problem}");
}

#[test]
fn lists_open_with_any_ending_and_in_a_named_encoding() {
    assert_eq!(train(&open(&listed("train.tags", "", " ", &["fox", "owl"]))), ["0 fox", "1 owl"]);
    let root = photos(&["é.png", "b.png"]);
    write(root.path().join("labels.csv"), b"\xE9.png;cr\xE8me\r\nb.png;5 \x80\r\n");
    assert!(problem(&root, "").contains(
        "labels.csv:1: this is neither UTF-8 nor UTF-16\nhint: name its encoding in `data.encoding`"
    ));
    let named = |name: &str| {
        open_with(&root, |options| options.encoding = Some(name.into()))
            .map(|splits| train(&splits))
    };
    assert_eq!(named("cp1252").unwrap(), ["0 crème", "1 5 €"]);
    assert!(
        named("euc-kr").unwrap_err().contains("not valid EUC-KR")
            && named("excel").unwrap_err().contains("no known encoding")
    );
    write(root.path().join("labels.csv"), "\u{FEFF}é.png;crème\nb.png;5 €");
    assert_eq!(named("cp1252").unwrap(), ["0 crème", "1 5 €"]);
}

fn tar_of(samples: &[(u8, &str)]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (key, (shade, class)) in samples.iter().enumerate() {
        for (ending, bytes) in [("cls", class.as_bytes().to_vec()), ("png", png(3, 2, *shade))] {
            let mut header = tar::Header::new_gnu();
            header.set_size(bytes.len() as u64);
            archive.append_data(&mut header, format!("{key}.{ending}"), &bytes[..]).unwrap();
        }
    }
    archive.into_inner().unwrap()
}

#[test]
fn joined_tar_files_may_repeat_their_keys_and_a_cut_one_is_named() {
    let root = tempfile::tempdir().unwrap();
    let (file, first) = (root.path().join("train.tar"), tar_of(&[(0, "fox"), (1, "owl")]));
    write(&file, [first.clone(), tar_of(&[(2, "elk"), (3, "fox"), (4, "elk")])].concat());
    assert_eq!(train(&open(&root)), ["0 fox", "1 owl", "2 elk", "3 fox", "4 elk"]);
    for length in (0..first.len() - 1024).step_by(97).chain([1024, 2048, 4096]) {
        write(&file, &first[..length]);
        let message = problem(&root, "");
        assert!(
            message.starts_with("ROOT/train.tar: ") && message.contains("truncated"),
            "{length}: {message}"
        );
    }
}

#[test]
fn what_is_not_read_is_refused_under_its_name() {
    for (file, name) in [
        ("train/data.mdb", "an LMDB database"),
        ("cifar-10-batches-py/data_batch_1", "a CIFAR batch"),
        ("cifar-100-python/train", "a CIFAR batch"),
        ("train-00000-of-01024", "a TFRecord file"),
        ("1.0.0/flowers-train.tfrecord-00000-of-00002", "a TFRecord file"),
    ] {
        let root = tempfile::tempdir().unwrap();
        write(root.path().join(file), [0x80, 2, 0, 0xFF]);
        for given in ["", file] {
            assert!(
                problem(&root, given)
                    .starts_with(&format!("ROOT/{file}: this is {name}, which is not read")),
                "{}",
                problem(&root, given)
            );
        }
    }
    assert!(
        problem(&listed("train.csv", "ImageId,ClassId,EncodedPixels\n", ",", &["1,3 4"]), "")
            .contains("these are masks")
    );
    let frame =
        [0xFF, 0xD8, 0xFF, 0xE0, 0, 4, 0, 0, 0xFF, 0xC9, 0, 11, 8, 0, 1, 0, 1, 1, 1, 0x11, 0];
    assert!(
        decode(&frame, DecodeOptions::default())
            .unwrap_err()
            .to_string()
            .contains("arithmetic coding is not read")
    );
}

#[test]
fn nan_does_no_harm_in_a_field_that_is_not_used() {
    let root = photos(&["a.png"]);
    let file = root.path().join("instances.json");
    let text = r#"{"info": {"gap": -Infinity, "quote": "\"\\"}, "images": [{"id": 1, "file_name": "a.png", "lat": NaN}],
        "categories": [{"id": 1, "name": "NaN"}], "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3e-0, 4], "area": NaN}]}"#;
    write(&file, text);
    let splits = open(&root);
    assert_eq!(
        (&splits.classes[0], splits.train.target(0).boxes()[0].edges),
        (&"NaN".to_owned(), [1.0, 2.0, 4.0, 6.0])
    );
    fs::write(&file, text.replace("[1, 2", "[NaN, 2")).unwrap();
    assert!(problem(&root, "").ends_with("instances.json:2: entry 1: null is not a number"));
}

#[test]
fn tags_that_never_come_alone_are_multi_label() {
    let tags = ["haze primary", "clear primary", "clear farm primary water", "cloudy"];
    assert!(
        problem(&listed("labels.csv", "image_name,tags\n", ",", &tags), "").contains("multi-label")
    );
    let sets = ["a b", "a c", "b c", "a b c", "a b c d", "b d"];
    let splits = open(&listed("labels.csv", "image,label\n", ",", &[sets, sets].concat()));
    assert!(splits.notices[0].contains("multi-label"), "{:?}", splits.notices);
}

#[test]
fn a_list_of_ids_is_not_ignored_in_favour_of_folders() {
    let with = |name: &str, text: &str| {
        let root = photos(&["day/a.png", "day/b.png", "night/c.png", "night/d.png"]);
        write(root.path().join(name), text);
        root
    };
    let animals = ["0 fox", "1 owl", "2 fox", "3 owl"];
    let one_hot = with("train.csv", "image,fox,owl\na,1,0\nb,0,1\nc,1,0\nd,0,1");
    assert_eq!(train(&open(&one_hot)), animals);
    let root = with("meta.csv", "image_id,dx\na,fox\nb,owl\nc,fox\nd,owl");
    assert!(open(&root).notices[0].contains("meta.csv has others"));
    let by_column = open_with(&root, |options| options.label_column = Some("dx".into())).unwrap();
    assert!(train(&by_column) == animals && by_column.notices.len() == 1);
    assert!(open(&with("colours.csv", "name,r,g\nday,1,2\nnight,3,4")).notices.is_empty());
}

#[test]
fn folders_named_by_numbers_follow_the_training_lists_numbers() {
    let root =
        photos(&["train/1/a.png", "train/2/b.png", "train/3/c.png", "val/x.png", "val/y.png"]);
    write(root.path().join("val.txt"), "x.png 1\ny.png 2");
    let by_name = open(&root);
    assert!(val(&by_name) == ["3 1", "4 2"] && by_name.notices[0].contains("folders' names"));
    write(root.path().join("train.txt"), "1/a.png 0\n2/b.png 1\n3/c.png 2");
    assert_eq!(val(&open(&root)), ["3 2", "4 3"]);
}
