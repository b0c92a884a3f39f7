//! WebDataset's tar files and Parquet files, as Python's `tarfile` and pyarrow write them.

use std::fs;

use isotrain_data::images::*;
use isotrain_testkit::oracle;
use tempfile::TempDir;

use crate::common::{open, options, problem, train, val, write};

pub fn packed_sets() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    oracle("packed_sets.py", &[&root.path()]);
    root
}

#[test]
fn tar_files_open_and_their_faults_are_named() {
    let root = packed_sets();
    let splits = open(&root.path().join("shards"));
    assert_eq!(
        (splits.format, &splits.classes[..]),
        (Format::WebDataset, &["2", "10"].map(String::from)[..])
    );
    assert_eq!([train(&splits), val(&splits)].concat(), ["0 10", "1 2", "2 2", "3 10"]);
    assert!(
        splits.train.describe(2).ends_with(&format!("train-1.tar, {}/c.JPG", "long".repeat(40)))
    );
    assert_eq!(train(&open(&root.path().join("captions.tar"))), [r#"4 "a small dog""#]);
    let by_json = options(|options| options.label_column = Some("kind".into()));
    assert_eq!(
        train(&Splits::open(&root.path().join("captions.tar"), &by_json).unwrap()),
        ["4 dog"]
    );

    assert!(
        problem(&root, "unlabelled.tar")
            .ends_with("sample `a`: it has no label in a .cls, .txt or .json member")
    );
    assert!(problem(&root, "packed.tar.gz").contains("cannot be read in a random order"));
    let whole = fs::read(root.path().join("shards/train-0.tar")).unwrap();
    write(
        root.path().join("joined.tar"),
        [whole.clone(), fs::read(root.path().join("shards/train-1.tar")).unwrap()].concat(),
    );
    assert_eq!(train(&open(&root.path().join("joined.tar"))), train(&splits));
    fs::rename(root.path().join("packed.tar.gz"), root.path().join("shards/train-2.tar.gz"))
        .unwrap();
    assert!(problem(&root, "shards").contains("train-2.tar.gz: a compressed tar file"));
    let end = whole.iter().rposition(|&byte| byte != 0).unwrap();
    for length in (256..end).step_by(256) {
        write(root.path().join("cut.tar"), &whole[..length]);
        assert!(problem(&root, "cut.tar").contains("truncated"), "{length}");
    }
}

#[test]
fn parquet_files_open_and_their_faults_are_named() {
    let root = packed_sets();
    let expected =
        Vec::from_iter((0..25).map(|shade| format!("{shade} {}", ["zebra", "ant"][shade % 2])));
    // The second time reads the copy that the first one unpacked.
    for _ in 0..2 {
        let splits = open(&root.path().join("hub"));
        assert_eq!(splits.classes, ["zebra", "ant", "unseen"]);
        assert_eq!([train(&splits), val(&splits)].concat(), expected);
        assert!(splits.train.describe(12).ends_with("train-00001-of-00002.parquet, row 2"));
    }
    for codec in ["none", "gzip", "zstd", "lz4"] {
        assert_eq!(train(&open(&root.path().join(format!("{codec}.parquet")))), expected);
    }
    let replaced = root.path().join("none.parquet");
    fs::copy(root.path().join("words.parquet"), &replaced).unwrap();
    let report = check(&open(&replaced), DecodeOptions::default(), 1, || ());
    assert_eq!(open(&replaced).train.target(0), Target::Text("EXIT".into()));
    assert_eq!(Vec::from_iter(report.unreadable.iter().map(|image| image.index)), [1]);

    assert!(
        problem(&root, "unlabelled.parquet").ends_with("row 0: the label is -1, which is no class")
    );
    assert!(problem(&root, "paths.parquet").ends_with("the paths of its images, not their bytes"));
    assert!(
        problem(&root, "lists.parquet")
            .ends_with("`labels` must be one whole number or text a row: multi-label data, boxes and masks are not read")
    );
    assert!(problem(&root, "splits.parquet").contains("rows of several splits"));
    fs::remove_file(root.path().join("hub/data/train-00001-of-00002.parquet")).unwrap();
    assert!(problem(&root, "hub").contains("only 1 of its 2 parts are here"));
    write(&replaced, "version https://git-lfs.github.com/spec/v1\n");
    assert!(
        problem(&root, "none.parquet").starts_with("ROOT/none.parquet: this is a Git LFS pointer")
    );
}
