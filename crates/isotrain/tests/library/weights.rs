//! Fitting saved weights to a model, and reading and writing PyTorch's files.

use std::fs;
use std::path::Path;

use isotrain::tch::{Device, Kind, Tensor};
use isotrain::weights::*;
use isotrain::{NamedTensors, files};
use isotrain_testkit::{launcher, oracle, test_data};
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use serde_json::json;

/// Tensors that count up from 1.
fn saved(shapes: &[(&str, &[i64])]) -> NamedTensors {
    let counting = |shape: &[i64]| {
        Tensor::arange(shape.iter().product::<i64>(), (Kind::Double, Device::Cpu)).view(shape) + 1
    };
    shapes.iter().map(|(name, shape)| (name.to_string(), counting(shape))).collect()
}

/// Variables of zeros.
fn model(shapes: &[(&str, &[i64])]) -> NamedTensors {
    let zeros =
        |shape: &[i64]| Tensor::zeros(shape, (Kind::Float, Device::Cpu)).set_requires_grad(true);
    shapes.iter().map(|(name, shape)| (name.to_string(), zeros(shape))).collect()
}

fn values(tensor: &Tensor) -> Vec<i64> {
    Vec::try_from(tensor.detach().flatten(0, -1).to_kind(Kind::Int64)).unwrap()
}

fn problem(own: &NamedTensors, file: &NamedTensors, options: LoadOptions) -> String {
    let error = load(own, file, &options).unwrap_err().to_string();
    assert!(
        own.values().flat_map(values).all(|value| value == 0),
        "something changed before {error}"
    );
    error
}

#[test]
fn each_key_gets_its_outcome_and_the_report_prints_them() {
    let own = model(&[
        ("same", &[2]),
        ("flat", &[2, 3]),
        ("turned", &[2, 3]),
        ("small", &[1, 2]),
        ("new", &[1]),
        ("aux.w", &[1]),
        ("bn.num_batches_tracked", &[]),
    ]);
    let file = saved(&[
        ("module.same", &[2]),
        ("module.flat", &[2, 3, 1, 1]),
        ("turned", &[3, 1, 2]),
        ("small", &[2, 3]),
        ("old", &[4]),
        ("x.mask", &[1]),
    ]);
    let options = || LoadOptions::default().ignore_prefix("aux.").ignore_suffix(".mask");
    assert!(
        problem(&own, &file, options().strict(true))
            .contains("2 mismatched, 1 unexpected, 1 missing")
    );
    let report = load(&own, &file, &options()).unwrap();
    assert_eq!(
        report.to_string(),
        "1 matched, 1 reshaped, 2 mismatched, 1 unexpected, 1 missing, 3 ignored
  reshaped  expected  loaded
    flat    [2, 3]    [2, 3, 1, 1]
  mismatched  expected  loaded
    small     [1, 2]    [2, 3]
    turned    [2, 3]    [3, 1, 2]
  unexpected  expected  loaded
    old       -         [4]
  missing  expected  loaded
    new    [1]       -
  ignored                   expected  loaded
    aux.w                   [1]       -
    bn.num_batches_tracked  []        -
    x.mask                  -         [1]"
    );
    assert_eq!(
        ["same", "flat", "turned", "small"].map(|key| values(&own[key])),
        [vec![1, 2], vec![1, 2, 3, 4, 5, 6], vec![0; 6], vec![0; 2]]
    );
    let mut shown = options();
    shown.show_converted = true;
    assert!(
        load(&own, &file, &shown)
            .unwrap()
            .to_string()
            .contains("matched  expected  loaded\n    same ")
    );
}

#[test]
fn forcing_crops_weights_and_running_statistics_to_their_leading_corner() {
    let own = model(&[("w", &[2, 2]), ("bn.running_var", &[2]), ("wider", &[1, 4])]);
    let file = saved(&[("w", &[3, 3]), ("bn.running_var", &[3]), ("wider", &[2, 3])]);
    let report = load(&own, &file, &LoadOptions::default().force_matching(true)).unwrap();
    assert_eq!([values(&own["w"]), values(&own["bn.running_var"])], [vec![1, 2, 4, 5], vec![1, 2]]);
    assert_eq!(
        ["w", "wider"].map(|key| report.outcome(key).unwrap()),
        [Outcome::Cropped, Outcome::Mismatched]
    );
}

#[test]
fn ignored_keys_pass_strictly_and_nothing_matching_never_does() {
    let (own, file) = (
        model(&[("a", &[1]), ("fc.w", &[2])]),
        saved(&[("_orig_mod.module.net.a", &[1]), ("top.w", &[3])]),
    );
    assert!(
        problem(&own, &file, LoadOptions::default()).starts_with("no saved tensor fits the model")
    );
    let twice = LoadOptions::default().rename("net.", "").rename("top.w", "a");
    assert!(problem(&own, &file, twice).ends_with("would be loaded as `a`"));
    let options = LoadOptions::default()
        .strict(true)
        .rename("n", "x")
        .rename("net.", "")
        .ignore_prefix("fc.")
        .ignore_prefix("top.");
    assert_eq!(load(&own, &file, &options).unwrap().outcome("a"), Some(Outcome::Matched));
    let (own, lightning) = (model(&[("a", &[1])]), saved(&[("model._orig_mod.a", &[1])]));
    assert!(
        problem(&own, &lightning, LoadOptions::default())
            .ends_with(r#"'load.rename={ "model._orig_mod." = "" }'"#)
    );
    let spoilt = [("a".into(), Tensor::from_slice(&[f32::NAN]))].into();
    assert!(problem(&own, &spoilt, LoadOptions::default()).ends_with("`a` include NaN"));
    assert!(
        load(&own, &lightning, &LoadOptions::default().strict(true).rename("model.", "")).is_ok()
    );
    let wrapped = model(&[("module.a", &[1])]);
    assert!(
        load(&wrapped, &saved(&[("module.a", &[1])]), &LoadOptions::default().strict(true)).is_ok()
    );
}

#[test]
fn class_maps_pick_rows_or_columns_for_equal_and_larger_heads() {
    let map = ClassMap::by_name(&["Tabby Cat", "new", "ant"], &["ant", "tabby_cat"]);
    assert_eq!(map, ClassMap(vec![Some(1), None, Some(0)]));
    assert_eq!(
        ClassMap::by_name(&["a", "A", "b"], &["A", "b", "b"]),
        ClassMap(vec![None, Some(0), Some(2)])
    );

    let own = model(&[
        ("fc.weight", &[3, 2]),
        ("fc.bias", &[3]),
        ("cls_head.fc_angular.weight", &[2, 3]),
        ("mlp.fc.bias", &[2]),
    ]);
    let file = saved(&[
        ("fc.weight", &[2, 2, 1, 1]),
        ("fc.bias", &[2]),
        ("cls_head.fc_angular.weight", &[2, 2]),
        ("mlp.fc.bias", &[2]),
    ]);
    let beyond = LoadOptions::default().class_map(ClassMap(vec![Some(2)]));
    assert!(problem(&own, &file, beyond).contains("the saved class 2"));
    let report = load(&own, &file, &LoadOptions::default().strict(true).class_map(map)).unwrap();
    assert_eq!(report.outcome("fc.bias"), Some(Outcome::ClassMapped { matched: 2, classes: 3 }));
    let found = ["fc.weight", "fc.bias", "cls_head.fc_angular.weight", "mlp.fc.bias"]
        .map(|key| values(&own[key]));
    assert_eq!(found, [vec![3, 4, 0, 0, 1, 2], vec![2, 0, 1], vec![2, 0, 1, 4, 0, 3], vec![1, 2]]);

    let heads: [(&str, &[i64]); 2] =
        [("cls_head.0.fc_cls_out.bias", &[2]), ("cls_head.1.fc_cls_out.bias", &[2])];
    let (own, swapped) = (model(&heads), ClassMap(vec![Some(1), Some(0)]));
    load(
        &own,
        &saved(&heads),
        &LoadOptions::default().class_map(swapped).class_map(ClassMap(vec![Some(0)])),
    )
    .unwrap();
    assert_eq!(Vec::from_iter(own.values().map(values)), [[2, 1], [1, 0]]);
}

#[test]
fn all_ranks_get_rank_0s_weights_or_its_error() {
    let work = |group: isotrain::ProcessGroup| -> isotrain::Result<()> {
        let own = model(&[("a", &[2]), ("b", &[1])]);
        let attempt = |strict| {
            load_on_all_ranks(&group, &own, || {
                assert!(group.is_master());
                Ok((saved(&[("a", &[2])]), LoadOptions::default().strict(strict)))
            })
        };
        let error = attempt(true).unwrap_err();
        assert_eq!((error.exit_code(), values(&own["a"])), (2, vec![0, 0]));
        assert_eq!(
            (attempt(false)?.outcome("b"), values(&own["a"])),
            (Some(Outcome::Missing), vec![1, 2])
        );
        Ok(())
    };
    isotrain::launch_with(&launcher(3), work).unwrap();
}

fn torch_files() -> tempfile::TempDir {
    let out = tempfile::tempdir().unwrap();
    oracle("torch_files.py", &[&"write", &out.path()]);
    out
}

#[test]
fn pytorchs_files_open_without_running_them_and_ours_open_in_pytorch() {
    let out = torch_files();
    let open =
        |name: &str| WeightFile::open(&out.path().join(name)).map_err(|error| error.to_string());
    let expected = files::load_tensors(&out.path().join("expected.safetensors")).unwrap();
    for (name, section) in [
        ("bare", None),
        ("mmcv", Some("state_dict")),
        ("mmengine", Some("state_dict")),
        ("script", Some("model")),
        ("deep", Some("checkpoint.my_net")),
    ] {
        for container in ["zip", "legacy"] {
            let file = open(&format!("{name}.{container}.pth")).unwrap();
            assert!(
                file.tensors == expected && file.section.as_deref() == section,
                "{name}, {container}"
            );
            assert!(file.tensors.iter().all(|(key, tensor)| tensor.kind() == expected[key].kind()));
            assert_eq!(
                file.classes,
                name.starts_with("mm").then(|| vec!["cat".into(), "é".into()])
            );
            let passed_over =
                Vec::from_iter(file.passed_over.iter().map(|(place, _)| place.as_str()));
            assert_eq!(
                passed_over,
                if name == "script" { &["args", "best", "trap"][..] } else { &[] }
            );
        }
    }
    assert!(!out.path().join("sprung").exists());
    assert!(open("gpu.zip.pth").unwrap().tensors == expected);
    for how in ["2.True", "2.False", "5.True"] {
        let module = open(&format!("module.{how}.pt")).unwrap();
        assert!(module.tensors.keys().eq(["0.bias", "0.weight", "2.weight"]), "{how}");
        let file = open(&format!("clutter.{how}.pt")).unwrap();
        assert!(
            file.tensors == expected && file.passed_over.len() < 15,
            "{how}: {:?}",
            file.passed_over
        );
        assert_eq!(
            (file.classes.unwrap(), &file.meta["config"]),
            (vec!["cat".into(), "é".into()], &json!({"class_names": ["cat"]}))
        );
    }
    assert_eq!(open("script.zip.pth").unwrap().other_sections, ["model_ema"]);
    assert_eq!(values(&open("tar.pth").unwrap().tensors["w"]), [2, 4, 6]);
    assert!(open("script.pt").unwrap_err().contains("this is TorchScript"));
    assert!(open("bomb.pt").unwrap_err().contains("its tensors claim 6400000000 bytes"));
    assert!(
        open("two.pt").unwrap_err().contains("any of `critic`, `generator` could hold the weights")
    );
    assert!(
        WeightFile::open_section(&out.path().join("two.pt"), Some("generator")).unwrap().tensors
            == expected
    );

    let [ours, converted] = ["ours.pth", "converted.safetensors"].map(|name| out.path().join(name));
    save_pth(&ours, &expected, &json!({"check": [null, true, -(1_i64 << 40), 0.5, "猫", {}]}))
        .unwrap();
    open("mmcv.legacy.pth").unwrap().save(&converted).unwrap();
    oracle("torch_files.py", &[&"same", &ours, &converted]);
    assert_eq!(open("converted.safetensors").unwrap().classes.unwrap(), ["cat", "é"]);
}

#[test]
fn a_file_that_is_not_weights_is_called_what_it_is_and_no_damage_panics() {
    let out = torch_files();
    let path = out.path().join("x.pth");
    let open = |bytes: &[u8]| {
        fs::write(&path, bytes).unwrap();
        WeightFile::open(&path).map_err(|error| error.to_string())
    };
    for (bytes, expected) in [
        (&b""[..], "the file is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\n", "a Git LFS pointer"),
        (b"\n\n<!DOCTYPE html>\n<html lang=\"en\">", "an HTML page"),
        (b"just some words", "neither a safetensors file nor a PyTorch file"),
    ] {
        assert!(open(bytes).unwrap_err().contains(expected), "{expected}");
    }
    for name in ["mmcv.zip.pth", "mmcv.legacy.pth", "expected.safetensors"] {
        let whole = fs::read(out.path().join(name)).unwrap();
        for length in [5, 100, whole.len() / 2, whole.len() - 30] {
            assert!(
                open(&whole[..length]).unwrap_err().contains("truncated"),
                "{name} cut to {length}"
            );
        }
        let config = ProptestConfig {
            cases: 500,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Default::default()
        };
        let edits = prop::collection::vec((0..whole.len(), any::<u8>()), 1..4);
        let test = |edits: Vec<(usize, u8)>| {
            let mut bytes = whole.clone();
            edits.into_iter().for_each(|(at, byte)| bytes[at] = byte);
            prop_assert!(
                open(&bytes).err().is_none_or(|error| error.starts_with(path.to_str().unwrap()))
            );
            Ok(())
        };
        TestRunner::new(config).run(&edits, test).unwrap();
    }
}

#[test]
#[ignore = "needs ISOTRAIN_TEST_DATA"]
fn real_checkpoints_open_with_test_data() {
    let out = tempfile::tempdir().unwrap();
    let open = |name: &str| WeightFile::open(&test_data("checkpoints").join(name)).unwrap();
    for name in ["lpips/alex_v0.0.pth", "lpips/alex_v0.1.pth", "mmcv-lenet5-mnist/epoch_5.pth"] {
        let converted: &Path = &out.path().join("converted.safetensors");
        open(name).save(converted).unwrap();
        oracle("torch_files.py", &[&"same", &test_data("checkpoints").join(name), &converted]);
    }
    assert_eq!(open("mmcv-lenet5-mnist/epoch_5.pth").classes.unwrap()[7], "7 - seven");
    let mmengine = open("mmengine-lenet5-fashion/lenetv5-fashion_mnist-best-acc.pth");
    assert_eq!(
        (mmengine.tensors.len(), mmengine.tensors["backbone.11.bias"].size()),
        (10, vec![10])
    );
    assert!(mmengine.passed_over.iter().any(|(_, kind)| kind.ends_with("HistoryBuffer")));
}

#[test]
fn weights_in_several_files_open_and_a_rare_type_is_passed_over() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name: &str| folder.path().join(name);
    isotrain::files::save_tensors(&at("1.safetensors"), &saved(&[("a", &[2])])).unwrap();
    let header = r#"{"b": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "scale": {"dtype": "F8_E8M0", "shape": [1], "data_offsets": [1, 2]}}"#;
    std::fs::write(
        at("2.safetensors"),
        [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &[7, 1]].concat(),
    )
    .unwrap();
    let open = |files: &str| {
        std::fs::write(
            at("model.safetensors.index.json"),
            format!(r#"{{"weight_map": {{{files}}}}}"#),
        )
        .unwrap();
        WeightFile::open(folder.path()).map_err(|error| error.to_string())
    };
    let file =
        open(r#""a": "1.safetensors", "b": "2.safetensors", "scale": "2.safetensors""#).unwrap();
    assert_eq!(
        (Vec::from_iter(file.tensors.keys().map(String::as_str)), values(&file.tensors["b"])),
        (vec!["a", "b"], vec![7])
    );
    assert_eq!(file.passed_over, [("scale".into(), "a tensor of type F8_E8M0".into())]);
    for (files, expected) in [
        (r#""a": "3.safetensors""#, "3.safetensors: No such file"),
        (r#""a": "2.safetensors""#, "2.safetensors lacks `a`"),
        (r#""a": "../1.safetensors""#, "is not a file of weights beside it"),
    ] {
        assert!(open(files).unwrap_err().contains(expected), "{files}");
    }
}
