//! Text recognition.

use std::fs;

use isotrain_testkit::test_data;

use crate::job::{Job, generated, json_lines, only_error, photos};

fn job(overrides: &[&str]) -> Job {
    Job::new("text-recognition", 2, overrides)
}

#[test]
#[ignore = "is for `make test-long`"]
fn the_recipe_reads_held_out_lines_and_every_command_agrees_at_length() {
    let job = job(&[]).succeed();
    assert!(job.last("accuracy") >= 0.9, "{}", job.last("accuracy"));
    let scored = &job.json_of("eval", &["--nproc=1"])[0];
    for key in ["loss", "accuracy", "char_error_rate", "count"] {
        assert_eq!(scored[key].as_f64(), Some(job.last(key)), "{key}");
    }

    // Under labels with a character more, which training never saw, each line has one error more.
    let lines = generated("lines");
    let labels = json_lines(&fs::read(lines.join("val.jsonl")).unwrap());
    let read = job.json_of("predict", &[lines.join("val").to_str().unwrap()]);
    let right = labels.iter().zip(&read).filter(|(label, read)| label["text"] == read["label"]);
    assert_eq!(right.count() as f64 / labels.len() as f64, job.last("accuracy"));
    let word = |line: &serde_json::Value, key: &str| line[key].as_str().unwrap().to_owned();
    let list =
        read[..10].iter().map(|line| format!("{} é{}\n", word(line, "path"), word(line, "label")));
    fs::write(job.path("other.txt"), String::from_iter(list)).unwrap();
    let scored = &job.json_of("eval", &["--set=data.root=other.txt"])[0];
    let characters: usize = read[..10].iter().map(|line| word(line, "label").len() + 1).sum();
    assert_eq!(
        (&scored["accuracy"], &scored["char_error_rate"]),
        (&0.0.into(), &(10.0 / characters as f64).into())
    );
    assert_eq!(scored["mistakes"][3]["prediction"], read[3]["label"]);
    assert!(read.iter().all(|line| (0.0..=1.0).contains(&line["score"].as_f64().unwrap())));

    let refused = job.then("predict", &["other.txt", "--top-k=2"]);
    assert_eq!(
        only_error(&refused),
        "--top-k is for classification, and this is a run of text recognition"
    );
}

#[test]
#[ignore = "is for `make test-long`, and needs ISOTRAIN_TEST_DATA"]
fn real_words_are_learnt_by_heart_at_length() {
    let [root, val] =
        ["root", "val_root"].map(|key| format!("data.{key}={}", test_data("words").display()));
    let job = job(&[
        &root,
        &val,
        "train.batch_size=10",
        "train.steps=500",
        "val.every_steps=500",
        "checkpoint.every_steps=500",
    ])
    .succeed();
    assert_eq!((job.last("accuracy"), job.last("count")), (1.0, 10.0));
}

#[test]
fn narrow_lines_empty_texts_and_empty_shards_are_trained_past() {
    let root = photos();
    let list = root.path().join("lines.csv");
    let texts = ["", "aaaaaaaa", "a b", "e\u{301}", "ab\t"];
    let rows =
        texts.iter().enumerate().map(|(index, text)| format!("train/rose/{index}.png,{text}\n"));
    fs::write(&list, format!("file,text\n{}", String::from_iter(rows))).unwrap();
    let mut job = job(&[
        &format!("data.root={}", list.display()),
        &format!("data.val_root={}", list.display()),
        "data.drop_last=false",
        "model.sync_batch_norm=true",
        "train.batch_size=4",
    ]);
    let messages = job.messages();
    assert!(messages.contains("1.png needs 60 pixels, and has"), "{messages}");
    assert!(job.last("loss") > 0.0 && job.last("too_narrow") == 0.2);
    let padded =
        "--set=data.val_transforms=[{ type = \"text_line\" }, { type = \"pad\", size = [90, 1] }]";
    assert!(
        (job.json_of("eval", &[padded])[0]["loss"].as_f64().unwrap() - job.last("loss")).abs()
            < 1e-5
    );

    // Other data is scored in place of the run's `data.val_root`, and other classes are refused.
    let other = root.path().join("other.txt");
    fs::write(&other, "train/rose/0.png xyz!\ntrain/rose/1.png xy\n").unwrap();
    let other = format!("data.root={}", other.display());
    assert_eq!(job.json_of("eval", &["--set", &other])[0]["count"], 2);
    let foreign = self::job(&[&other, "data.val_share=0", "train.batch_size=2"]).succeed();
    let weights = format!("--weights={}", foreign.runs()[0].display());
    for (command, args) in [("eval", &[][..]), ("export", &["--format=mmcv", "--out=x.pth"])] {
        assert!(
            only_error(&job.then(command, &[args, &[&weights]].concat()))
                .contains("has other classes than this run")
        );
    }
    let narrow = "data.train_transforms=[{ type = \"text_line\", max_width = 4 }]";
    assert!(
        self::job(&[&other, narrow])
            .fail(2)
            .contains("1 of 1 lines that were tried are too narrow")
    );
    assert!(
        self::job(&[&format!("data.root={}", root.path().display())])
            .fail(2)
            .ends_with("such as resnet18")
    );
    let classes: Vec<String> = serde_json::from_slice(&job.read("classes.json")).unwrap();
    assert_eq!(classes, ["<blank>", " ", "a", "b", "é"]);
}
