//! No reader panics, whatever has happened to a file.

use std::fs;
use std::path::Path;

use isotrain_data::Error;
use isotrain_data::images::*;
use isotrain_testkit::oracle;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::TestRunner;

use crate::coco::instances;
use crate::common::{photos, seeded, write};
use crate::packed::packed_sets;

/// Arbitrary bytes, or `whole` with some bytes replaced, inserted or cut off.
fn damaged(whole: Vec<u8>) -> impl Strategy<Value = Vec<u8>> {
    let byte =
        prop_oneof![any::<u8>(), prop::sample::select(&b"\0\xFF\x7F\n\r\t \",;.#/\\{}[]:-09e"[..])];
    let edits = prop::collection::vec((any::<Index>(), 0..8, byte), 1..6);
    let edited = edits.prop_map(move |edits| {
        let mut bytes = whole.clone();
        for (at, kind, byte) in edits {
            match (at.index(bytes.len()), kind) {
                (at, 0) => bytes.truncate(at + 1),
                (at, 1) => bytes.insert(at, byte),
                (at, _) => bytes[at] = byte,
            }
        }
        bytes
    });
    prop_oneof![1 => prop::collection::vec(any::<u8>(), 0..200), 9 => edited]
}

/// Either every image can be asked for, or the error names the file.
fn survives(path: &Path, whole: Vec<u8>, cases: u32) {
    let opened = std::cell::Cell::new(0);
    let test = |bytes: Vec<u8>| {
        write(path, bytes);
        match Splits::open(path, &SourceOptions::default()) {
            Ok(splits) => {
                check(&splits, DecodeOptions::default(), 1, || ());
                opened.set(opened.get() + 1);
            }
            Err(Error::File { path: named, .. } | Error::Line { path: named, .. }) => {
                prop_assert_eq!(named, path)
            }
            Err(other) => prop_assert!(
                other.to_string().contains("is not one of those in training"),
                "{other}"
            ),
        }
        Ok(())
    };
    TestRunner::new(seeded(cases)).run(&damaged(whole), test).unwrap();
    assert!(
        opened.get() > 0,
        "no damage to {path:?} was slight enough to test what follows opening"
    );
}

#[test]
fn lists_and_coco_files() {
    let root = photos(&["a.jpg", "b.jpg", "c.jpg"]);
    let csv = "title\npath,label,split\na.jpg,\"x, \"\"y\"\"\",train\nb.jpg,é,train\nc.jpg,é,val\n";
    for (name, text) in [
        ("a.csv", csv.as_bytes().to_vec()),
        ("wide.csv", csv.encode_utf16().flat_map(u16::to_le_bytes).collect()),
        ("a.txt", "a.jpg some words\n\"b.jpg\" \"é\"\nc.jpg\t猫\n".into()),
        ("a.jsonl", "{\"path\": \"a.jpg\", \"label\": 1.0}\n{\"path\": \"b.jpg\", \"label\": \"some words\"}".into()),
        ("a.json", r#"{"data_list": [{"img_path": "a.jpg", "instances": [{"text": "some words"}]}]}"#.into()),
        ("coco.json", instances().to_string().into()),
    ] {
        survives(&root.path().join(name), text, 1500);
    }
}

#[test]
fn tar_and_parquet_files() {
    let root = packed_sets();
    for name in [
        "shards/train-0.tar",
        "captions.tar",
        "words.parquet",
        "hub/data/train-00000-of-00002.parquet",
    ] {
        let path = root.path().join(name);
        survives(&path, fs::read(&path).unwrap(), 300);
    }
}

#[test]
fn image_files() {
    let out = tempfile::tempdir().unwrap();
    oracle("pillow_images.py", &[&out.path()]);
    for path in find_images(out.path()).unwrap() {
        let test = |bytes: Vec<u8>| {
            let image = decode(&bytes, DecodeOptions::default());
            // A panic is caught, and shows in the message.
            prop_assert!(
                !image.is_err_and(|error| error.to_string().contains("panicked at crates/"))
            );
            Ok(())
        };
        TestRunner::new(seeded(40)).run(&damaged(fs::read(path).unwrap()), test).unwrap();
    }
}
