//! IDX files and class folders, whole and broken.

use std::fs;
use std::path::Path;

use isotrain_data::images::{Splits, decode};
use isotrain_testkit::repository;

fn idx(shape: &[u32], values: &[u8]) -> Vec<u8> {
    let sizes: Vec<_> = shape.iter().flat_map(|size| size.to_be_bytes()).collect();
    [&[0, 0, 8, shape.len() as u8], &sizes[..], values].concat()
}

fn problem(root: &Path) -> String {
    let message = Splits::open(root).err().expect("an error").to_string();
    message.replace(&root.display().to_string(), "ROOT")
}

fn photos(files: &[&str]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (shade, file) in files.iter().enumerate() {
        let path = root.path().join(file);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let pixels = image::RgbImage::from_pixel(3, 2, image::Rgb([shade as u8; 3]));
        pixels.save_with_format(path, image::ImageFormat::Png).unwrap();
    }
    root
}

#[test]
fn the_bundled_sample_has_300_and_100_images_of_each_class() {
    let splits = Splits::open(&repository("data/fashion-mnist-sample")).unwrap();
    assert_eq!(splits.classes.len(), 10);
    for (source, each) in [(splits.train, 300), (splits.val.unwrap(), 100)] {
        assert!(
            (0..10).all(
                |class| source.labels().iter().filter(|&&label| label == class).count() == each
            )
        );
        let last = source.image(10 * each - 1).unwrap();
        assert_eq!((last.width(), last.height(), last.channels()), (28, 28, 1));
    }
}

#[test]
fn plain_idx_files_open_and_broken_ones_are_named() {
    let root = tempfile::tempdir().unwrap();
    let (images, labels) =
        (root.path().join("train-images.idx3-ubyte"), root.path().join("train-labels.idx1-ubyte"));
    fs::write(&images, idx(&[2, 1, 3], &[1, 2, 3, 4, 5, 6])).unwrap();
    assert_eq!(
        problem(root.path()),
        "ROOT/train-images.idx3-ubyte: there is no IDX file of labels beside it"
    );

    fs::write(&labels, idx(&[2], &[0, 2])).unwrap();
    let splits = Splits::open(root.path()).unwrap();
    assert_eq!(splits.classes, ["0", "1", "2"]);
    let second = splits.train.image(1).unwrap();
    assert_eq!((second.width(), second.pixels()), (3, &[4, 5, 6][..]));

    fs::write(&labels, idx(&[1], &[0])).unwrap();
    assert!(
        problem(root.path())
            .ends_with("it has 2 images, and ROOT/train-labels.idx1-ubyte has 1 labels")
    );
    fs::write(&images, idx(&[u32::MAX; 3], &[1])).unwrap();
    assert_eq!(problem(root.path()), "ROOT/train-images.idx3-ubyte: the file is truncated");
    let packed =
        fs::read(repository("data/fashion-mnist-sample/train-images-idx3-ubyte.gz")).unwrap();
    fs::write(&images, &packed[..packed.len() / 2]).unwrap();
    assert_eq!(problem(root.path()), "ROOT/train-images.idx3-ubyte: the file is truncated");
    fs::write(&images, "<html>").unwrap();
    assert!(problem(root.path()).contains("not an IDX file"));
}

#[test]
fn class_folders_are_sorted_and_litter_is_passed_over() {
    let root = photos(&[
        "Train/dog/b.JPG",
        "Train/dog/deep/a.png",
        "Train/cat/z.jpeg",
        "Train/cat/._z.jpeg",
        "Train/.ipynb_checkpoints/x.png",
        "Train/cat/notes.txt",
        "valid/dog/c.png",
    ]);
    let splits = Splits::open(root.path()).unwrap();
    assert_eq!(splits.classes, ["cat", "dog"]);
    assert_eq!(splits.train.labels(), [0, 1, 1]);
    let shades: Vec<_> =
        (0..3).map(|index| splits.train.image(index).unwrap().pixels()[0]).collect();
    assert_eq!(shades, [2, 0, 1]);
    assert_eq!(splits.val.unwrap().labels(), [1], "a class that val lacks keeps its number");
    assert!(
        splits.notices[0].starts_with("passed over 1 file(s)")
            && splits.notices[0].ends_with("notes.txt")
    );
}

#[test]
fn folders_that_make_no_sense_are_named() {
    let problem_with = |files: &[&str]| problem(photos(files).path());
    assert!(problem_with(&["a.png"]).starts_with("ROOT: this folder has no class folders"));
    assert_eq!(problem_with(&["val/a/x.png"]), "ROOT/val: there is no train/ folder beside it");
    assert_eq!(problem_with(&["a/x.png", "b/x.txt"]), "ROOT/b: this class has no JPEG or PNG file");
    assert_eq!(
        problem_with(&["train/a/x.png", "val/b/x.png"]),
        "ROOT/val/b: the training images have no class of this name"
    );

    let root = photos(&["a/x.png"]);
    std::os::unix::fs::symlink(root.path().join("a"), root.path().join("a/again")).unwrap();
    assert_eq!(
        problem(root.path()),
        "ROOT/a/again: this link leads back to a folder that contains it"
    );
}

#[test]
fn a_cut_or_empty_image_is_named() {
    let root = photos(&["a/cut.png", "a/empty.png"]);
    let whole = fs::read(root.path().join("a/cut.png")).unwrap();
    assert!((0..whole.len() - 20).all(|length| decode(&whole[..length]).is_err()));
    fs::write(root.path().join("a/cut.png"), &whole[..45]).unwrap();
    fs::write(root.path().join("a/empty.png"), "").unwrap();
    let train = Splits::open(root.path()).unwrap().train;
    assert!(train.image(0).unwrap_err().to_string().contains("a/cut.png: this PNG is truncated"));
    assert!(train.image(1).unwrap_err().to_string().ends_with("a/empty.png: the file is empty"));
}

#[test]
fn a_split_is_told_from_a_class_and_what_is_unused_is_named() {
    let open = |files: &[&str]| Splits::open(photos(files).path()).unwrap();
    assert_eq!(open(&["bus/a.png", "train/a.png"]).classes, ["bus", "train"]);
    let splits = open(&["Training/cat/a.png", "Training/loose.png", "Testing/cat/a.png"]);
    assert_eq!(splits.classes, ["cat"]);
    assert!(
        splits.notices[0].contains("Testing is not used")
            && splits.notices[1].ends_with("loose.png")
    );
}
