//! IDX files and class folders, whole and broken, and the images that are held out.

use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::symlink;

use isotrain_data::images::*;
use isotrain_testkit::repository;

use crate::common::{open, options, photos, png, problem, train, val, write};

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes: Vec<_> = shape.iter().flat_map(|size| size.to_be_bytes()).collect();
    [&[0, 0, 8, shape.len() as u8], &sizes[..], values].concat()
}

#[test]
fn the_bundled_sample_has_300_and_100_images_of_each_class() {
    let splits = open(&repository("data/fashion-mnist-sample"));
    let report = check(&splits, DecodeOptions::default(), 2, || ());
    assert_eq!(
        Vec::from_iter(report.classes.iter().map(|class| (class.train, class.val))),
        [(300, 100); 10]
    );
    let last = splits.train.image(2999, DecodeOptions::default()).unwrap();
    assert_eq!((splits.format, last.size(), last.channels()), (Format::Idx, [28, 28], 1));
}

#[test]
fn plain_idx_files_open_and_broken_ones_are_named() {
    let root = tempfile::tempdir().unwrap();
    let [images, labels] =
        ["train-images.idx3-ubyte", "train-labels.idx1-ubyte"].map(|name| root.path().join(name));
    write(&images, idx(&[2, 1, 3], &[1, 2, 3, 4, 5, 6]));
    assert_eq!(
        problem(&root, ""),
        "ROOT/train-images.idx3-ubyte: there is no IDX file of labels beside it"
    );

    write(&labels, idx(&[2], &[0, 2]));
    assert_eq!(open(&root).classes, ["0", "1", "2"]);
    assert_eq!(train(&open(&root)), ["1 0", "4 2"]);

    write(&labels, idx(&[1], &[0]));
    assert!(
        problem(&root, "")
            .ends_with("it has 2 images, and ROOT/train-labels.idx1-ubyte has 1 labels")
    );
    write(&images, idx(&[u32::MAX; 3], &[1]));
    assert_eq!(problem(&root, ""), "ROOT/train-images.idx3-ubyte: the file is truncated");
    let packed =
        fs::read(repository("data/fashion-mnist-sample/train-images-idx3-ubyte.gz")).unwrap();
    write(&images, &packed[..packed.len() / 2]);
    assert_eq!(problem(&root, ""), "ROOT/train-images.idx3-ubyte: the file is truncated");
    write(&images, "<html>");
    assert!(problem(&root, "").contains("not an IDX file"));
}

#[test]
fn a_list_is_not_taken_for_an_idx_file_by_some_letters_of_its_name() {
    let root = photos(&["cat/a.png", "dog/b.png"]);
    write(root.path().join("rubytest.csv"), "cat/a.png,cat\ndog/b.png,dog\n");
    assert_eq!(open(&root.path().join("rubytest.csv")).classes, ["cat", "dog"]);
}

#[test]
fn class_folders_are_sorted_and_litter_is_passed_over() {
    let root = photos(&[
        "Train/dog/b.JPG",
        "Train/dog/deep/a.png",
        "Train/cat/z z.JPEG",
        "Train/cat/no ending",
        "Train/猫/写真.webp",
        "valid/dog/c.png",
        "Train/cat/._z.jpeg",
        "Train/cat/thumbs.db",
        "Train/cat/@eaDir/x.jpg",
        "Train/.ipynb_checkpoints/x.png",
        "__MACOSX/Train/cat/x.png",
        ".elsewhere/linked.png",
    ]);
    write(root.path().join("Train/.DS_Store"), "");
    write(root.path().join("Train/cat/notes.md"), "of no use");
    symlink(root.path().join(".elsewhere"), root.path().join("Train/dog/more")).unwrap();
    symlink(root.path().join(".elsewhere/linked.png"), root.path().join("valid/dog/d.png"))
        .unwrap();
    let splits = open(&root);
    assert_eq!(train(&splits), ["3 cat", "2 cat", "0 dog", "1 dog", "11 dog", "4 猫"]);
    assert_eq!(val(&splits), ["5 dog", "11 dog"]);
    assert_eq!(
        splits.val.unwrap().target(0),
        Target::Class(1),
        "a class that val lacks keeps its number"
    );
    let [notice] = &splits.notices[..] else { panic!("{:?}", splits.notices) };
    assert!(notice.starts_with("skipped 1 file,") && notice.contains("notes.md: only images"));
}

#[test]
fn a_class_is_the_same_as_macos_and_others_spell_it() {
    let root =
        photos(&["train/cafe\u{301}/a.png", "train/tea/a.png", "validation/caf\u{e9}/a.png"]);
    assert_eq!(val(&open(&root)), ["2 caf\u{e9}"]);
    for name in [b"train/\xEA/a.png", b"train/\xE4/a.png"] {
        write(root.path().join(OsStr::from_bytes(name)), png(1, 1, 0));
    }
    assert_eq!(open(&root).classes, ["\\xe4", "\\xea", "caf\u{e9}", "tea"]);
}

#[test]
fn the_fingerprint_follows_names_lengths_and_classes_but_not_the_place_or_the_listing() {
    let fingerprint = |files: &[(&str, u32)]| {
        let root = tempfile::tempdir().unwrap();
        files.iter().for_each(|(name, side)| write(root.path().join(name), png(*side, *side, 0)));
        open(&root).train.fingerprint()
    };
    let usual = fingerprint(&[("a/1.png", 1), ("a/2.png", 1), ("b/3.png", 1)]);
    assert_eq!(usual, fingerprint(&[("b/3.png", 1), ("a/2.png", 1), ("a/1.png", 1)]));
    assert_ne!(usual, fingerprint(&[("a/1.png", 1), ("b/2.png", 1), ("b/3.png", 1)]));
    assert_ne!(usual, fingerprint(&[("a/1.png", 1), ("a/2.png", 99), ("b/3.png", 1)]));
}

#[test]
fn a_class_named_twice_is_refused_and_unlabelled_data_is_not_split() {
    let root = tempfile::tempdir().unwrap();
    for index in 0..40 {
        let class = ["crane", "dog"][index % 2];
        write(root.path().join(format!("{class}/{index}.png")), png(2, 2, 0));
    }
    let unlabelled = options(|options| (options.ignore_labels, options.val_share) = (true, 0.1));
    let whole = Splits::open(root.path(), &unlabelled).unwrap();
    assert!(whole.train.len() == 40 && whole.val.is_none());

    let twice = Some(["crane", "crane", "dog"].map(String::from).into());
    let error =
        Splits::open(root.path(), &options(|options| options.classes = twice)).err().unwrap();
    assert_eq!(error.to_string(), "the classes have `crane` twice");
}

#[test]
fn folders_that_make_no_sense_are_named() {
    let problem_with = |files: &[&str]| problem(&photos(files), "");
    assert!(problem_with(&["a.png"]).starts_with("ROOT: this folder has no class folders"));
    assert!(problem_with(&["val/a/x.png"]).starts_with("ROOT/val: there are no training images"));
    assert_eq!(problem_with(&["a/x.png", "b/x.txt"]), "ROOT/b: this class has no image");
    assert_eq!(
        problem_with(&["train/a/x.png", "val/b/x.png"]),
        "ROOT/val/b/x.png: its class, `b`, is not one of those in training"
    );

    let root = photos(&["a/x.png", "c/x.png"]);
    symlink("unmounted", root.path().join("b")).unwrap();
    assert_eq!(problem(&root, ""), "ROOT/b: this link leads nowhere");

    let root = photos(&["a/x.png", "b/x.png"]);
    symlink(root.path(), root.path().join("a/again")).unwrap();
    assert_eq!(
        problem(&root, ""),
        "ROOT/a/again: this link leads back to a folder that contains it"
    );
}

#[test]
fn a_split_is_told_from_a_class_and_what_is_unused_is_named() {
    assert_eq!(open(&photos(&["bus/a.png", "train/a.png"])).classes, ["bus", "train"]);
    assert_eq!(open(&photos(&["test tube/a.png", "pen/a.png"])).classes, ["pen", "test tube"]);
    let root = photos(&[
        "seg_train/a/x.png",
        "seg_train/b/x.png",
        "seg_train/loose.png",
        "seg_test/b/x.png",
    ]);
    let splits = open(&root);
    assert_eq!(train(&splits), ["0 a", "1 b"]);
    assert!(
        splits.notices[0].contains("loose.png: only images")
            && splits.notices[1].contains("seg_test is not used")
    );
    let on_test = Splits::open(root.path(), &options(|options| options.val_split = Split::Test));
    assert_eq!(val(&on_test.unwrap()), ["3 b"]);
    for files in [
        &["unzipped/data/train/a/x.png", "unzipped/data/train/b/x.png"][..],
        &[
            "seg_train/seg_train/a/x.png",
            "seg_train/seg_train/b/x.png",
            "seg_test/seg_test/a/x.png",
            "seg_pred/x.png",
        ],
        &["trainset/a/x.png", "trainset/b/x.png", "testset/a/x.png"],
    ] {
        assert_eq!(train(&open(&photos(files))), ["0 a", "1 b"], "{files:?}");
    }
    assert_eq!(open(&photos(&["valid/x.png", "invalid/x.png"])).classes, ["invalid", "valid"]);
    assert!(
        open(&photos(&["a/train/x.png", "a/val/x.png", "b/x.png"])).notices[0]
            .contains("a/val counts as train")
    );
}

#[test]
fn held_out_images_are_stratified_seeded_and_stay_put() {
    let names = [("a", 50), ("b", 20), ("c", 2), ("d", 1)].map(|(class, count)| {
        Vec::from_iter((0..count).map(|number| format!("{class}/{number}.png")))
    });
    let root = photos(&Vec::from_iter(names.iter().flatten().map(String::as_str)));
    let split = |seed| {
        let options = options(|options| (options.val_share, options.split_seed) = (0.2, seed));
        let splits = Splits::open(root.path(), &options).unwrap();
        [train(&splits), val(&splits)].map(BTreeSet::from_iter)
    };
    let [trained, held] = split(0);
    assert!(trained.is_disjoint(&held) && trained.len() + held.len() == 73);
    let count = |class| held.iter().filter(|entry| entry.ends_with(class)).count();
    assert_eq!(["a", "b", "c", "d"].map(count), [10, 4, 1, 0]);
    assert_ne!(held, split(1)[1]);
    fs::remove_file(root.path().join("a/0.png")).unwrap();
    assert!(split(0)[1].difference(&held).count() <= 1);
}

#[test]
fn a_check_names_broken_files_and_pixels_that_are_in_both_splits() {
    let root = photos(&["train/a/0.png", "train/b/1.png", "val/a/2.png"]);
    let copy = image::open(root.path().join("train/b/1.png")).unwrap();
    copy.save(root.path().join("val/a/copy.bmp")).unwrap();
    write(root.path().join("train/a/empty.jpg"), "");
    symlink("nowhere", root.path().join("val/a/gone.jpg")).unwrap();
    let report = check(&open(&root), DecodeOptions::default(), 3, || ());
    let short = |path: &String| path.replace(&format!("{}/", root.path().display()), "");
    let unreadable =
        report.unreadable.iter().map(|image| format!("{}: {}", short(&image.path), image.reason));
    assert_eq!(
        Vec::from_iter(unreadable),
        ["train/a/empty.jpg: the file is empty", "val/a/gone.jpg: there is no such file"]
    );
    let duplicates = report.duplicates.iter().map(|pair| [&pair.train, &pair.val].map(short));
    assert_eq!(Vec::from_iter(duplicates), [["train/b/1.png", "val/a/copy.bmp"]]);
    assert_eq!(
        Vec::from_iter(report.classes.iter().map(|class| (class.train, class.val))),
        [(2, 3), (1, 0)]
    );
}

#[test]
fn well_known_layouts_of_other_kinds_get_a_hint() {
    let ends = |files: &[&str], hint: &str| {
        assert!(problem(&photos(files), "").ends_with(hint), "{files:?}")
    };
    ends(
        &["images/a/x.png", "images/b/x.png", "meta/x.txt"],
        "are in ROOT/images, make that the root",
    );
    ends(&["train/a/x.png", "train/b/x.png", "val/A/x.png"], "in training, which has `a`");
}
