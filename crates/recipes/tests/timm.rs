//! Imported weights give timm's logits.

use std::ffi::OsStr;

use isotrain::files::load_tensors;
use isotrain::tch::Device;
use isotrain::tch::nn::{ModuleT, VarStore};
use isotrain::weights::{LoadOptions, WeightFile, load};
use isotrain_recipes::models::{BuiltIn, ViT};
use isotrain_recipes::{ModelName, locate_weights};
use isotrain_testkit::oracle;

fn assert_timms_logits(name: ModelName, size: i64, weights: Option<&OsStr>) {
    let out = tempfile::tempdir().unwrap();
    let (folder, spelled, side) = (out.path(), serde_json::json!(name), size.to_string());
    let spelled = spelled.as_str().unwrap();
    let mut args: Vec<&dyn AsRef<OsStr>> = vec![&"logits", &folder, &spelled, &side];
    args.extend(weights.as_ref().map(|path| path as &dyn AsRef<OsStr>));
    oracle("timm_models.py", &args);

    let vs = VarStore::new(Device::Cpu);
    let model = BuiltIn::new(name, &vs.root(), [3, size, size], 1000).unwrap();
    let mut options = LoadOptions::default().strict(true);
    options.adapt = Some(Box::new(move |_, saved, _| ViT::resize_positions(saved, [size; 2])));
    let file = WeightFile::open(&folder.join("saved.pth")).unwrap();
    load(&vs.variables().into_iter().collect(), &file.tensors, &options).unwrap();
    let theirs = load_tensors(&folder.join("io.safetensors")).unwrap();
    let gap = (model.forward_t(&theirs["images"], false) - &theirs["logits"]).abs().max();
    let gap = (gap / theirs["logits"].abs().max()).double_value(&[]);
    assert!(gap < 1e-5, "{name:?} at {size} px is off by {gap:e} of the largest logit");
}

#[test]
fn a_resnet_and_vits_of_other_sizes_match() {
    assert_timms_logits(ModelName::ResNet18, 64, None);
    assert_timms_logits(ModelName::ViTTiny, 224, None);
    assert_timms_logits(ModelName::ViTSmall, 96, None);
}

#[test]
#[ignore = "needs `isotrain weights fetch hf:timm/resnet18.a1_in1k`"]
fn the_hubs_resnet_matches_with_pretrained() {
    let weights = locate_weights("hf:timm/resnet18.a1_in1k").unwrap();
    assert_timms_logits(ModelName::ResNet18, 224, Some(weights.as_os_str()));
}
