//! Reading recipes, and what a mistake in one is told.

use std::path::Path;

use isotrain_recipe_core::Recipe;
use isotrain_testkit::repository;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const SOUND: &str = "[model]\nname = \"lenet\"\n[data]\nroot = \"/\"\n[train]\nepochs = 1\n";

fn parse(text: &str, overrides: &[&str]) -> Result<Recipe, String> {
    let overrides: Vec<_> = overrides.iter().map(|&text| text.to_owned()).collect();
    Recipe::from_toml(text, Path::new("r.toml"), &overrides).map_err(|error| error.to_string())
}

fn resolved(recipe: &Recipe) -> toml::Table {
    recipe.to_toml().unwrap().parse().unwrap()
}

#[test]
fn an_unknown_key_names_its_line_and_the_nearest_key() {
    for (line, key, nearest) in [
        ("batchsize = 8", "train.batchsize", "train.batch_size"),
        ("lr = 0.1", "train.lr", "optimizer.lr"),
        ("learning_rate = 0.1", "train.learning_rate", "optimizer.lr"),
        ("max_epochs = 3", "train.max_epochs", "train.epochs"),
        ("Shards = 3", "train.Shards", "train.shards"),
    ] {
        let expected =
            format!("r.toml:7: unknown key `{key}`\nhint: the nearest valid key is `{nearest}`");
        assert_eq!(parse(&format!("{SOUND}{line}"), &[]).unwrap_err(), expected);
    }
    let error = parse(&format!("{SOUND}[optimiser]\nmomentum = 0.9"), &[]).unwrap_err();
    assert!(
        error.starts_with("r.toml:8: unknown key `optimiser.momentum`")
            && error.ends_with("`optimizer.momentum`"),
        "{error}"
    );
}

#[test]
fn a_bad_override_names_the_file_the_argument_and_the_rule() {
    for (argument, problem) in [
        ("epochs=3", "unknown key `epochs`\nhint: the nearest valid key is `train.epochs`"),
        ("train.epochs", "expected KEY=VALUE, such as train.epochs=10"),
        ("train.epochs=0", "`train.epochs` must be at least 1"),
        (
            "train.epochs=ten",
            "`train.epochs`: found string \"ten\", expected a whole number, 0 or more",
        ),
        (
            "train.batch_size=-1",
            "`train.batch_size`: found integer `-1`, expected a whole number, 0 or more",
        ),
        ("train.threads=0", "`train.threads` must be from 1 to 1024, not 0"),
        ("train=3", "`train`: found integer `3`, expected a [train] section"),
        ("optimizer.lr=nan", "`optimizer.lr` must be a finite number, 0 or more, not NaN"),
        ("optimizer.nesterov=true", "`optimizer.nesterov` needs an `optimizer.momentum` above 0"),
        (
            "train.time_limit=soon",
            "`train.time_limit` must be a time with units, such as \"90s\" or \"3h 30m\"",
        ),
        (
            "schedule.lr={type='step', every=0, gamma=0.1}",
            "`schedule.lr`: `every` must be at least 1",
        ),
        (
            "val.metric=top5",
            "`val.metric` must name one of accuracy, loss, precision, recall, not `top5`",
        ),
        ("gan.r1_gamma=2", "`gan.r1_gamma` does not apply to classification"),
        (
            "data.root=generated:words",
            "`data.root`: the generated sets are lines and shapes, not `words`",
        ),
        ("data.std=[0]", "`data.std` must be above 0"),
        (
            "data.cache=512",
            "`data.cache` must be true, false or a size with its unit, such as \"4 GB\"",
        ),
        ("data.val_share=1", "`data.val_share` must be from 0 to below 1"),
        (
            "data.train_transforms=[{type='mixup'}, {type='flip'}]",
            "`data.train_transforms[1]`: mixup and cutmix must come last",
        ),
        (
            "data.val_transforms=[{type='cutmix'}]",
            "`data.val_transforms[0]`: mixup and cutmix are for training",
        ),
        (
            "data.val_transforms=[{type='text_line', keep_aspect_ratio=false}]",
            "`data.val_transforms[0]`: without `keep_aspect_ratio`, `max_width` must be set",
        ),
        ("data.root=/no/such", "`data.root` is /no/such, which does not exist"),
        (
            "data.size=64",
            "`data.size` has no effect, since `data.train_transforms` has no resize or crop",
        ),
        (
            "model.name=resnet-18",
            "`model.name`: unknown value `resnet-18`\nhint: the nearest valid value is `resnet18` (of lenet, resnet18, resnet34, resnet50, \
             vit_tiny_patch16_224, vit_small_patch16_224, vit_base_patch16_224, crnn, centernet, gan)",
        ),
        (
            "data.val_transforms=[{type='center_crop'}]",
            "`data.val_transforms[0]`: this transform needs `data.size`",
        ),
        (
            "data.val_transforms=[{type='flip', prob=1}]",
            "`data.val_transforms[0]`: unknown key `prob`\nhint: the nearest valid key is `probability` (of probability, vertical)",
        ),
    ] {
        assert_eq!(
            parse(SOUND, &[argument]).unwrap_err(),
            format!("r.toml, --set {argument}: {problem}")
        );
    }
}

#[test]
fn each_task_refuses_what_it_cannot_use() {
    for (recipe, argument, problem) in [
        ("gan", "val.patience=3", "`val.patience` does not apply to a GAN"),
        (
            "gan",
            "data.mean=[0.3]",
            "`data.mean` must be [0.5] for a GAN, whose pixels go from -1 to 1",
        ),
        ("gan", "gan.r1_every=0", "`gan.r1_every` must be from 1 to 1000, not 0"),
        ("detection", "loss.label_smoothing=0.1", "does not apply to detection"),
        ("detection", "val.metric=accuracy", "one of map, loss, ap50, ap75, not `accuracy`"),
        (
            "text-recognition",
            "data.train_transforms=[{type='mixup'}]",
            "need classes or boxes, not text",
        ),
    ] {
        let path = repository(&format!("recipes/{recipe}.toml"));
        let error = Recipe::load(&path, &[argument.into()]).unwrap_err().to_string();
        assert!(error.contains(argument) && error.ends_with(problem), "{error}");
    }
}

#[test]
fn broken_toml_and_missing_keys_are_explained() {
    let error = parse("seed = 0\n[model]\nname = lenet\n", &[]).unwrap_err();
    assert!(
        error.starts_with("r.toml:3: this is not valid TOML") && error.ends_with("name = lenet"),
        "{error}"
    );
    let error =
        Recipe::load(&repository("recipes/image-folder.toml"), &[]).unwrap_err().to_string();
    assert!(
        error.ends_with(
            "`data.root` is not set\nhint: add it to the recipe, or pass --set data.root=FOLDER"
        ),
        "{error}"
    );
    let error = parse(&format!("{SOUND}steps = 5"), &[]).unwrap_err();
    assert_eq!(error, "r.toml:7: `train.steps` and `train.epochs` are both set: keep one");
}

#[test]
fn overrides_are_typed_and_steps_replace_epochs() {
    let recipe = parse(
        SOUND,
        &["train.steps=7", "optimizer.lr=.5", "optimizer.momentum = 1", "model.name=resnet50"],
    )
    .unwrap();
    let table = resolved(&recipe);
    assert_eq!((table["train"].get("epochs"), &table["train"]["steps"]), (None, &7.into()));
    assert_eq!(
        (&table["optimizer"]["lr"], &table["optimizer"]["momentum"]),
        (&0.5.into(), &1.0.into())
    );
    assert_eq!(table["model"]["name"], "resnet50".into());
}

#[test]
fn shipped_recipes_resolve_to_text_that_reads_back_the_same() {
    let fashion = Recipe::load(&repository("recipes/fashion-mnist.toml"), &[]).unwrap();
    let sample = repository("data/fashion-mnist-sample").canonicalize().unwrap();
    assert_eq!(resolved(&fashion)["data"]["root"].as_str(), sample.to_str());
    let photos =
        Recipe::load(&repository("recipes/image-folder.toml"), &["data.root=.".into()]).unwrap();
    for recipe in [fashion, photos] {
        assert_eq!(parse(&recipe.to_toml().unwrap(), &[]).unwrap(), recipe);
    }
}

#[test]
fn a_recipe_extends_others_and_a_mistake_names_the_file_that_made_it() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::create_dir_all(folder.path().join("bases/data")).unwrap();
    let load = |name: &str, text: &str| {
        std::fs::write(folder.path().join(name), text).unwrap();
        Recipe::load(&folder.path().join(name), &["schedule.lr.end=0.5".into()])
            .map_err(|error| error.to_string())
    };
    let base = SOUND.replace('/', "data") + "batch_size = 7\n[schedule]\nlr = 'cosine'\n";
    load("bases/base.toml", &base).unwrap();
    load("bases/middle.toml", "extends = 'base.toml'\nseed = 1\n[train]\nsteps = 5").unwrap();
    let table = resolved(&load("top.toml", "extends = 'bases/middle.toml'\nseed = 2").unwrap());
    assert_eq!(
        (&table["seed"], &table["train"]["batch_size"], &table["train"]["steps"]),
        (&2.into(), &7.into(), &5.into())
    );
    assert!(
        table["data"]["root"].as_str().unwrap().ends_with("bases/data")
            && table["train"].get("epochs").is_none()
    );
    assert_eq!(table["schedule"]["lr"], toml::toml! { type = "cosine" end = 0.5 }.into());

    assert!(load("bases/base.toml", &base.replace("= 7", "= 0")).is_err());
    assert!(
        load("top.toml", "extends = 'bases/middle.toml'")
            .unwrap_err()
            .contains("bases/base.toml:7: `train.batch_size`")
    );
    assert!(
        load("bases/base.toml", "extends = '../top.toml'")
            .unwrap_err()
            .contains("`extends` leads back to")
    );
    assert!(
        load("top.toml", "extends = 'nowhere.toml'").unwrap_err().contains("top.toml:1: `extends`")
    );
}

#[test]
fn files_as_windows_saves_them_read_the_same() {
    let folder = tempfile::tempdir().unwrap();
    let text = format!("\u{feff}{}", SOUND.replace('\n', "\r\n"));
    let utf16 = |unit: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(unit).collect();
    for bytes in [text.as_bytes().to_vec(), utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)] {
        std::fs::write(folder.path().join("r.toml"), bytes).unwrap();
        assert_eq!(
            Recipe::load(&folder.path().join("r.toml"), &[]).unwrap(),
            parse(SOUND, &[]).unwrap()
        );
    }
}

#[test]
fn the_rank_count_follows_cores_threads_and_shards() {
    let settle = |overrides: &[&str], requested, cores| {
        let mut recipe = parse(SOUND, overrides).unwrap();
        let ranks =
            recipe.settle_ranks(requested, None, cores).map_err(|error| error.to_string())?;
        Ok::<_, String>((ranks, resolved(&recipe)["train"]["shards"].as_integer().unwrap()))
    };
    assert_eq!(settle(&[], None, 6), Ok((6, 6)));
    assert_eq!(settle(&[], Some(3), 64), Ok((3, 3)));
    assert_eq!(settle(&[], None, 64), Ok((16, 16)), "two samples a shard");
    assert_eq!(settle(&["train.shards=4"], None, 64), Ok((4, 4)));
    assert_eq!(settle(&["train.shards=4", "train.threads=3"], None, 7), Ok((2, 4)));
    assert_eq!(settle(&["train.shards=4", "train.threads=3"], None, 2), Ok((1, 4)));
    assert!(
        settle(&["train.shards=4"], Some(5), 8).unwrap_err().contains("use --nproc 4 or fewer")
    );
}

#[test]
fn the_reference_page_describes_every_key() {
    let page = std::fs::read_to_string(repository("docs/recipes.md")).unwrap();
    for (name, section) in serde_json::to_value(Recipe::default()).unwrap().as_object().unwrap() {
        let keys = section
            .as_object()
            .map(|keys| keys.keys().map(|key| format!("{name}.{key}")).collect());
        for key in keys.unwrap_or(vec![name.clone()]) {
            assert!(page.contains(&format!("| `{key}` |")), "{key}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

    #[test]
    fn any_edit_is_read_or_refused_by_file_name(
        at in 0..SOUND.len(),
        inserted in "[\\[\\]=.\"#\n a-z0-9é-]{0,6}",
        argument in "(seed|train|data\\.[a-z]{3,4}|[.a-z]{0,3})=[\\[\\]{}\",.0-9a-z-]{0,5}",
    ) {
        let text = format!("{}{inserted}{}", &SOUND[..at], &SOUND[at..]);
        for outcome in [parse(&text, &[]), parse(SOUND, &[&argument])] {
            match outcome {
                Ok(recipe) => prop_assert_eq!(parse(&recipe.to_toml()?, &[]), Ok(recipe)),
                Err(error) => prop_assert!(error.starts_with("r.toml"), "{}", error),
            }
        }
    }
}

#[test]
fn a_resumed_run_reads_its_classes_as_at_its_start() {
    let root = tempfile::tempdir().unwrap();
    for class in ["part_1", "part_2"] {
        std::fs::create_dir(root.path().join(class)).unwrap();
        std::fs::write(root.path().join(class).join("a.png"), "").unwrap();
    }
    let stored = ["part_1", "part_2"].map(String::from);
    for trust_labels in [true, false] {
        let keys = serde_json::json!({"root": root.path(), "classes": ["part_2", "part_1"], "trust_labels": trust_labels});
        let recipe = Recipe::of_data(&keys, "").unwrap();
        let new = isotrain_recipe_core::Data::open(&recipe).ok().map(|data| data.splits.classes);
        assert_eq!(new, trust_labels.then(|| vec!["part_2".into(), "part_1".into()]));
        let resumed = isotrain_recipe_core::Data::to_resume(&recipe, &stored).unwrap();
        assert_eq!(
            (resumed.class_names().unwrap(), resumed.splits.classes),
            (stored.to_vec(), stored.to_vec())
        );
    }
}
