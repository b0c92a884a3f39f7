//! Lists of paths and labels, as people save and type them.

use isotrain_data::images::*;
use isotrain_testkit::test_data;
use proptest::prelude::*;
use tempfile::TempDir;

use crate::common::{open, options, photos, problem, seeded, train, val, write};

const CLEAN: [&str; 3] = ["0 tabby cat", "1 dog", "2 tabby cat"];

fn with_list(name: &str, text: impl AsRef<[u8]>) -> TempDir {
    let root = photos(&["pics/a.jpg", "pics/b b.PNG", "pics/é.jpg"]);
    write(root.path().join(name), text);
    root
}

fn utf16(text: &str, bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(bytes).collect()
}

#[test]
fn every_way_of_saving_a_list_gives_the_same_samples() {
    let plain = "pics/a.jpg,tabby cat\npics/b b.PNG,dog\npics/é.jpg,tabby cat\n";
    let mut texts = vec![
        plain.to_owned(),
        plain.trim_end().into(),
        format!("\u{FEFF}{plain}"),
        format!("sep=;\n{}", plain.replace(',', ";")),
        format!("My photos, 2nd try\n\nFile Name,Label\n{plain},\n,\n"),
        format!("Labels of my photos\n{plain}"),
        format!("# a note about x.jpg\npath label\n{}", plain.replace(',', " ")),
        format!("0,1\n{plain}"),
        format!("mask,path,label\nm.png,{}", plain.trim_end().replace('\n', "\nm.png,")),
        format!("Datei;Tier\n{}", plain.replace(',', ";")),
        format!("path,label\n{}", plain.replace("dog\n", "dog\n\u{FEFF}path,label\n")),
        "label,path\ntabby cat,pics/a.jpg\ndog,pics/b b.PNG\ntabby cat,pics/é.jpg".into(),
        ",image,size,class\n0,pics/a.jpg,3,tabby cat\n1,pics/b b.PNG,,dog\n2,pics/é.jpg,4,tabby cat".into(),
        "\"pics/a.jpg\", \"tabby cat\"\n\"pics/b b.PNG\",\"dog\"\npics/é.jpg,\"tabby cat\"".into(),
        "path,note,label\npics/a.jpg,\"two\nlines\",tabby cat\npics/b b.PNG,\"a, \"\"b\"\"\",dog\npics/é.jpg,,tabby cat".into(),
        "pics/a.jpg\t\ttabby cat\npics/b b.PNG\tdog\npics/é.jpg    tabby cat".into(),
        "id,breed\na,tabby cat\nb b.PNG,dog\né,tabby cat".into(),
    ];
    for (old, new) in [
        ("\n", "\r\n"),
        ("\n", "\r"),
        ("\n", "\r\r\n"),
        ("\n", "\n\n \n"),
        ("\n", ",,\n"),
        ("\n", " \u{A0}\n  "),
        (",", ";"),
        (",", "\t"),
        (",", " | "),
        (",", " , "),
        (",", " "),
        (",", "   "),
        ("pics/", "pics\\"),
        ("pics/", ".\\Pics\\"),
        ("pics/", ""),
        ("pics/", "C:\\Users\\me\\pics\\"),
        ("pics/", "/home/me/set/pics/"),
        ("y c", "y\u{A0} c"),
        ("b.PNG", "B.png"),
        ("é", "e\u{301}"),
    ] {
        texts.push(plain.replace(old, new));
    }
    let mut files: Vec<_> = texts.into_iter().map(String::into_bytes).collect();
    let marked = format!("\u{FEFF}{plain}");
    files.extend([
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        utf16(plain, u16::to_le_bytes),
    ]);
    for file in files {
        let root = with_list("labels.csv", &file);
        let splits = Splits::open(root.path(), &options(|_| ())).map_err(|error| error.to_string());
        let shown = String::from_utf8_lossy(&file);
        assert_eq!(splits.as_ref().map(train), Ok(CLEAN.map(String::from).into()), "{shown}");
        assert_eq!(splits.unwrap().classes, ["dog", "tabby cat"]);
    }
}

#[test]
fn json_lists_give_the_same_samples() {
    let records = [("a.jpg", "tabby cat"), ("b b.PNG", "dog"), ("é.jpg", "tabby cat")];
    let each = |record: fn(&str, &str) -> String| records.map(|(path, label)| record(path, label));
    let plain =
        each(|path, label| format!(r#"{{"id": 7, "label": "{label}", "file": "pics\\{path}"}}"#));
    let pretrain =
        each(|path, label| format!(r#"{{"img_path": "{path}", "gt_label": "{label}"}}"#));
    for (name, text) in [
        ("labels.jsonl", format!("\u{FEFF}{}\r\n\r\n", plain.join("\r\n"))),
        ("labels.json", plain.join("\n")),
        ("labels.json", format!("[\n{}\n]", plain.join(",\n"))),
        ("labels.json", format!(r#"{{"metainfo": {{}}, "data_list": [{}]}}"#, pretrain.join(","))),
    ] {
        assert_eq!(train(&open(&with_list(name, &text))), CLEAN, "{text}");
    }
}

#[test]
fn text_labels_keep_their_commas_quotes_and_spaces() {
    let expected = [r#"0 "Hello,  world""#, r#"1 "\"5""#, r#"2 "007""#];
    let as_text = options(|options| options.labels = Some(LabelKind::Text));
    for text in [
        "pics/a.jpg Hello,  world\npics/b b.PNG \"5\npics/é.jpg 007",
        "pics/a.jpg\tHello,  world\npics/b b.PNG\t\"5\npics/é.jpg\t007",
        "pics/a.jpg,\"Hello,  world\"\npics/b b.PNG,\"\"\"5\"\npics/é.jpg,007",
    ] {
        assert_eq!(
            train(&Splits::open(with_list("gt.txt", text).path(), &as_text).unwrap()),
            expected
        );
    }
    let mmocr = r#"{"data_list": [{"instances": [{"text": " x"}], "img_path": "a.jpg"}]}"#;
    assert_eq!(train(&open(&with_list("labels.json", mmocr))), [r#"0 " x""#]);
}

#[test]
fn what_is_wrong_or_ambiguous_is_named_with_its_line() {
    for (text, expected) in [
        (&b"pics/a.jpg,cat\n\npics/b b.PNG\n"[..], "3: the label is missing"),
        (
            b"pics/a.jpg,cat\r\npics/b b.PNG,big, dog\r\n",
            "2: this row has 3 cells, and the list has 2",
        ),
        (b"pics/a.jgp,cat\npics/a.jpg,cat\n", "1: there is no file ROOT/pics/a.jgp (1 of the 2"),
        (b"pics/a.jpg,cat\rpics/c.jpg,dog\r", "2: there is no file ROOT/pics/c.jpg"),
        (
            b"title\npath,age,colour\npics/a.jpg,3,red\n",
            "2: any of `age`, `colour` could be the label",
        ),
        (b"pics/a.jpg,3,red\n", "1: any of `2`, `3` could be the label"),
        (b"pics/a.jpg,cat\npics/a.jpg,\"cat\npics/a.jpg,dog\"\n", "2: a quote is never closed"),
        (b"pics/a.jpg,cat\npics/\xE9.jpg,dog\n", "2: this is neither UTF-8 nor UTF-16"),
        (
            b"path,label,split\npics/a.jpg,cat,train\npics/a.jpg,cat,tarin\n",
            "3: the split is `tarin`",
        ),
        (b"{\"path\": \"pics/a.jpg\", \"label\": 1}\n{\"path\": ", "2: the JSON ends too early"),
        (
            b"{\"path\": \"pics/a.jpg\", \"label\": [1, 2]}",
            "1: `label` is [1,2], not a string or a number",
        ),
        (b"pics/a.jpg,cat\npics/a.jpg,dog\n", "2: pics/a.jpg has another class in line 1"),
        (b"file,class,xmin,ymin\npics/a.jpg,cat,1,1\n", "1: these are boxes"),
        (b"id,path\n1,pics/a.jpg\n", "1: there is no column or key for the label, only `id`"),
        (
            b"{\"path\": \"pics/a.jpg\", \"label\": 1}\n{\"path\": \"pics/a.jpg\", \"by\": 1}",
            "2: `label` is missing",
        ),
        (b"path,label\n", " this lists no image"),
        (b"PK\x03\x04", " this is a spreadsheet"),
    ] {
        let found = problem(&with_list("list.txt", text), "list.txt");
        assert!(found.starts_with(&format!("ROOT/list.txt:{expected}")), "{found}");
    }
}

#[test]
fn a_column_can_be_named_and_numbers_sort_as_numbers() {
    let root = with_list("labels.csv", "path,age,colour\npics/a.jpg,10,red\npics/é.jpg,9,Red\n");
    let with = |column: &str| {
        Splits::open(root.path(), &options(|o| o.label_column = Some(column.into())))
    };
    assert_eq!(with("Age").unwrap().classes, ["9", "10"]);
    assert_eq!(with("3").unwrap().notices, ["`Red` and `red` count as two classes"]);
    assert!(with("size").err().unwrap().to_string().contains("there is no column `size`"));
}

#[test]
fn each_split_finds_its_own_list_and_its_own_images() {
    let root = photos(&["train/1.jpg", "train/2.jpg", "val/1.jpg"]);
    write(root.path().join("meta/train.txt"), "1.jpg 0\n2.jpg 1\n");
    write(root.path().join("meta/val.txt"), "1.jpg 1\n");
    write(root.path().join("classes.txt"), "cat\ndog\n");
    let splits = open(&root);
    assert_eq!([train(&splits), val(&splits)].concat(), ["0 0", "1 1", "2 1"]);

    std::fs::remove_dir_all(root.path().join("meta")).unwrap();
    write(
        root.path().join("all.csv"),
        "file,kind,split\n1.jpg,b,valid\n1.jpg,a,train\n2.jpg,b,Train\n9.jpg,,test",
    );
    let splits = open(&root);
    assert_eq!([train(&splits), val(&splits)].concat(), ["0 a", "1 b", "2 b"]);
}

#[test]
fn a_missing_validation_image_is_not_taken_from_training() {
    let root = photos(&["train/1.jpg", "train/2.jpg", "val/1.jpg"]);
    ["train.txt", "val.txt"]
        .iter()
        .for_each(|name| write(root.path().join(name), "1.jpg a\n2.jpg b"));
    assert!(problem(&root, "").starts_with("ROOT/val.txt:2: there is no file ROOT/val/2.jpg"));
}

#[test]
fn headers_are_told_from_ids_without_endings() {
    let root = photos(&["images/default/0a.png", "images/default/1b.png", "images/default/2c.png"]);
    for text in
        ["id_code,diagnosis\n0a,12.0\n1b,3\n2c,12", "0a,12\n1b,3\n2c,12", "0a,12\n1b,3\n2c.png,12"]
    {
        write(root.path().join("annotations/train.csv"), text);
        assert_eq!(train(&open(&root)), ["0 12", "1 3", "2 12"], "{text}");
    }
}

#[test]
fn split_columns_are_obeyed_and_a_repeated_image_stays_on_one_side() {
    for (name, [val_cell, train_cell]) in
        [("data set", ["dev", "train"]), ("is_valid", ["True", "False"])]
    {
        let root = with_list(
            "a.csv",
            format!("path,label,{name}\na.jpg,x,{val_cell}\né.jpg,x,{train_cell}"),
        );
        assert_eq!([train(&open(&root)), val(&open(&root))].concat(), ["2 x", "0 x"]);
    }
    let root = with_list("a.csv", "a.jpg,x\né.jpg,x\n".repeat(5));
    let splits = Splits::open(root.path(), &SourceOptions::default()).unwrap();
    assert!(val(&splits).len() == 5 && !train(&splits).contains(&val(&splits)[0]));
}

#[test]
fn rival_lists_and_rival_folders_are_not_guessed_between() {
    let root = photos(&["day/1.jpg", "night/1.jpg"]);
    write(root.path().join("labels.csv"), "1.jpg,a");
    assert!(problem(&root, "").contains("the image could be ROOT/day/1.jpg or ROOT/night/1.jpg"));
    let night = options(|options| options.images = Some(root.path().join("night")));
    assert_eq!(train(&Splits::open(root.path(), &night).unwrap()), ["1 a"]);
    let folders = options(|options| options.format = Some(Format::Folders));
    assert_eq!(train(&Splits::open(root.path(), &folders).unwrap()), ["0 day", "1 night"]);

    write(root.path().join("labels.csv"), "day/1.jpg,a");
    write(root.path().join("labels_new.csv"), "day/1.jpg,b");
    assert!(
        problem(&root, "").starts_with("both ROOT/labels.csv and ROOT/labels_new.csv list images")
    );
}

#[test]
fn notes_beside_class_folders_are_not_taken_for_lists() {
    let root = photos(&["cat/1.jpg", "dog/1.jpg"]);
    write(root.path().join("labels.txt"), "0 cat\n1 dog\n");
    write(root.path().join("sources.txt"), "cat/1.jpg by someone\n");
    write(root.path().join("train.txt"), "cat/1.jpg\ndog/1.jpg\n");
    assert_eq!(train(&open(&root)), ["0 cat", "1 dog"]);
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn mmocrs_three_formats_agree_with_test_data() {
    let as_text = options(|options| options.labels = Some(LabelKind::Text));
    let read = |name: &str| train(&Splits::open(&test_data(name), &as_text).unwrap());
    let words = train(&open(&test_data("words")));
    assert!(words.len() == 10 && words[4].ends_with("\"03/09/2009\""));
    for name in ["labels.json", "old_label.jsonl", "old_label.txt"] {
        assert_eq!(read(&format!("words/{name}")), words);
    }
}

proptest! {
    #![proptest_config(seeded(150))]

    #[test]
    fn any_labels_survive_a_quoted_table(
        labels in prop::array::uniform3("[a-z,;\"'|é猫]([a-z ,;\"'|\t]{0,6}[a-z,;\"'|])?"),
        mark in prop::sample::select(vec![",", ";", "\t"]),
        ending in prop::sample::select(vec!["\n", "\r\n", "\r"]),
        has_header: bool,
    ) {
        let quoted = |label: &String| match label.contains(['"', '\t']) || label.contains(mark) {
            true => format!("\"{}\"", label.replace('"', "\"\"")),
            false => label.clone(),
        };
        let rows = ["a.jpg", "b b.PNG", "é.jpg"].iter().zip(&labels).map(|(path, label)| format!("{path}{mark}{}", quoted(label)));
        let lines: Vec<_> = has_header.then(|| format!("path{mark}label")).into_iter().chain(rows).collect();
        let expected = (0..).zip(&labels).map(|(shade, label)| format!("{shade} {}", Vec::from_iter(label.split_whitespace()).join(" ")));
        prop_assert_eq!(train(&open(&with_list("list.csv", lines.join(ending)))), Vec::from_iter(expected));
    }
}
