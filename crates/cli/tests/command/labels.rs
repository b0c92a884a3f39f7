//! Labels are right or the cause is named, and users' names stay text.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Output;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::job::{isotrain, json_lines, only_error, stderr};

const RECIPE: &str = "[model]\nname = 'lenet'\n[data]\nroot = 'data'\nval_share = 0.2\n\
    [train]\nsteps = 30\nbatch_size = 6\nshards = 1\n[optimizer]\nname = 'adam'\nlr = 0.003\n";

/// Five images in each class, whose colour is the class's number's channel.
fn colours(root: &Path, classes: &[&[u8]]) {
    for (channel, class) in classes.iter().enumerate() {
        let folder = root.join("data").join(OsStr::from_bytes(class));
        fs::create_dir_all(&folder).unwrap();
        for index in 0..5 {
            let colour =
                image::Rgb(std::array::from_fn(|at| if at == channel { 250 - index } else { 0 }));
            image::RgbImage::from_pixel(16, 16, colour)
                .save(folder.join(format!("{index}.png")))
                .unwrap();
        }
    }
    fs::write(root.join("r.toml"), RECIPE).unwrap();
}

fn red_green_blue() -> TempDir {
    let root = tempfile::tempdir().unwrap();
    colours(root.path(), &[b"red", b"green", b"blue"]);
    root
}

fn run(root: impl AsRef<Path>, line: &str) -> Output {
    isotrain().current_dir(root).args(line.split(' ')).output().unwrap()
}

fn json_of(root: impl AsRef<Path>, line: &str) -> Vec<Value> {
    let output = run(root, &format!("{line} --json"));
    assert!(!output.stdout.is_empty(), "{}", stderr(&output));
    json_lines(&output.stdout)
}

#[test]
fn the_datas_own_names_in_another_order_number_the_classes() {
    let root = red_green_blue();
    let trained = run(&root, "train r.toml --out run --set data.classes=['Red','Green','Blue']");
    assert!(trained.status.success(), "{}", stderr(&trained));
    let guesses = json_of(&root, "predict run data/red/0.png data/blue/0.png");
    assert_eq!([&guesses[0]["label"], &guesses[1]["label"]], ["Red", "Blue"]);
    assert_eq!(json_of(&root, "eval run")[0]["classes"][0]["name"], "Red");

    let shifted = run(&root, "train r.toml --out other --set data.classes=['red','green','azure']");
    assert!(only_error(&shifted).contains("would rename the data's `blue` to `red`"));
}

#[test]
fn a_run_of_version_0_1_with_swapped_names_predicts_rightly() {
    let root = red_green_blue();
    assert!(run(&root, "train r.toml --out run --set data.classes=['x','y','z']").status.success());
    // That version took any names by their place, and refused none.
    let saved = root.path().join("run");
    fs::remove_dir_all(saved.join("checkpoints")).unwrap();
    for file in ["recipe.toml", "classes.json"] {
        let text = fs::read_to_string(saved.join(file)).unwrap();
        let text = text
            .replace("\"x\"", "\"red\"")
            .replace("\"y\"", "\"green\"")
            .replace("\"z\"", "\"blue\"");
        fs::write(saved.join(file), text).unwrap();
    }
    assert_eq!(json_of(&root, "predict run data/red/0.png")[0]["label"], "red");
    let scored = &json_of(&root, "eval run")[0];
    assert_eq!((&scored["classes"][0]["name"], &scored["accuracy"]), (&json!("blue"), &json!(1.0)));
}

#[test]
fn a_check_refuses_what_training_refuses_in_the_same_words() {
    let root = red_green_blue();
    for keys in [
        "model.name=centernet",
        "model.name=crnn",
        "train.batch_size=100",
        "loss.class_weights=[1,2]",
        "val.patience=1 --set data.val_share=0",
        "data.size=8 --set data.train_transforms=[{type='stretch'}] --set data.val_transforms=[{type='stretch'}]",
        "data.size=20 --set data.train_transforms=[{type='stretch'}]",
    ] {
        let refusal = only_error(&run(&root, &format!("train r.toml --out run --set {keys}")));
        let checked = run(&root, &format!("data check r.toml --set {keys}"));
        let cause = refusal.strip_prefix("r.toml: ").unwrap_or(&refusal);
        assert_eq!(only_error(&checked), format!("training would be refused: {cause}"));
        assert!(
            checked.status.code() == Some(1)
                && !String::from_utf8_lossy(&checked.stdout).contains("no problems")
        );
    }
}

#[test]
fn a_check_says_what_it_chose_and_what_the_texts_are_like() {
    let root = red_green_blue();
    fs::write(
        root.path().join("data/train.csv"),
        "file,by,text\nred/0.png,me,ab\nred/1.png,me,\nred/2.png,me,b c",
    )
    .unwrap();
    fs::write(root.path().join("data/val.csv"), "file,by,text\nblue/0.png,me,aé").unwrap();
    let line = "data check r.toml --set model.name=crnn --set train.batch_size=2";
    let (shown, data) =
        (String::from_utf8(run(&root, line).stdout).unwrap(), root.path().join("data"));
    for part in [
        &format!("training: {0}/train.csv, label column: text, images in {0}\n", data.display()),
        "alphabet of 4 characters:  abc\n",
        "0 to 3 characters, median 2; 1 empty, such as that of",
        "only in validation, and never read: é\n",
    ] {
        assert!(shown.contains(part), "{shown}");
    }
    let checked = &json_of(&root, line)[0]["train"];
    assert_eq!((&checked["label_column"], &checked["texts"]["empty"]), (&json!("text"), &json!(1)));
}

#[test]
fn odd_names_load_stay_apart_and_never_steer_the_terminal() {
    let outer = tempfile::tempdir().unwrap();
    let root = outer.path().join(OsStr::from_bytes(b"caf\xE9"));
    let steering = "\x1b[2J\n\u{9b}\u{202e}";
    colours(&root, &[b"bad\xFE", b"bad\xFF", steering.as_bytes()]);
    let lines = [
        "train r.toml --out run",
        "train r.toml --out run",
        "eval run",
        "data check r.toml",
        "data preview r.toml --out p.png",
    ];
    for line in lines.into_iter().chain([
        "predict run data",
        "predict run data --json",
        "weights inspect run",
        "report run --out r.html",
    ]) {
        let output = run(&root, line);
        let shown = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(
            output.status.success() && !shown.contains(['\x1b', '\u{9b}', '\u{202e}']),
            "{line}: {shown:?}"
        );
        assert!(
            !shown.contains("2J\n") && !shown.contains("without pictures"),
            "{line}: {shown:?}"
        );
    }
    let guesses = json_of(&root, "predict run data");
    assert_eq!((guesses.len(), &guesses[0]["label"]), (15, &json!(steering)));
    assert_eq!(
        [&guesses[5]["path"], &guesses[10]["path"]],
        [r"data/bad\xfe/0.png", r"data/bad\xff/0.png"]
    );
    let moved = [b"--set=data.root=", root.join("data").as_os_str().as_bytes()].concat();
    assert!(
        isotrain()
            .args(["data", "check"])
            .arg(root.join("r.toml"))
            .arg(OsStr::from_bytes(&moved))
            .output()
            .unwrap()
            .status
            .success()
    );
    assert!(!stderr(&run(&root, "train \x1b[2J.toml")).contains('\x1b'));
}

#[test]
fn predict_and_export_say_which_weights_they_used_and_if_others_were_better() {
    let root = red_green_blue();
    // A rate that rises without bounds spoils the last weights.
    let keys = "--set val.every_steps=10 --set val.metric=loss --set schedule.lr={type='step',every=25,gamma=1000}";
    let trained = run(&root, &format!("train r.toml --out run {keys}"));
    assert!(trained.status.success(), "{}", stderr(&trained));
    for line in ["predict run data/red/0.png", "export run --format mmcv --out m.pth --force"] {
        let (last, best) =
            (stderr(&run(&root, line)), stderr(&run(&root, &format!("{line} --weights best"))));
        assert!(
            last.starts_with(
                "using the last weights, of step 30\nhint: `--weights best` has those of step "
            ),
            "{last}"
        );
        assert!(
            best.starts_with("using the best weights, of step ") && !best.contains("hint"),
            "{best}"
        );
    }
}
