//! The built-in models give the logits of timm's, and of PyTorch's layers.

use std::ffi::OsStr;

use isotrain::NamedTensors;
use isotrain::files::{load_tensors, save_tensors};
use isotrain::tch::nn::{ModuleT, VarStore};
use isotrain::tch::{self, Device, Kind, Tensor};
use isotrain::weights::{LoadOptions, WeightFile, load};
use isotrain_recipes::models::{BuiltIn, Crnn, ViT};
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

#[test]
fn the_crnn_reads_each_line_of_a_padded_batch_as_pytorch_reads_it_alone() {
    let vs = VarStore::new(Device::Cpu);
    let (crnn, widths) = (Crnn::new(&vs.root(), 3, 11, None), [48, 1, 90, 17]);
    let images = Tensor::randn([4, 3, 40, 100], (Kind::Float, Device::Cpu)) + 1.0;
    // The first pass gives batch norm statistics under which zeros do not stay zeros.
    let [_, logits] =
        [true, false].map(|train| tch::no_grad(|| crnn.read(&images, &widths, train)));
    assert_eq!(logits.size(), [23, 4, 11]);
    let mut saved: NamedTensors = vs.variables().into_iter().collect();
    let own = [("images", images), ("widths", Tensor::from_slice(&widths)), ("logits", logits)];
    saved.extend(own.map(|(name, tensor)| (name.into(), tensor)));
    let folder = tempfile::tempdir().unwrap();
    save_tensors(&folder.path().join("crnn.safetensors"), &saved).unwrap();
    oracle("crnn.py", &[&folder.path().join("crnn.safetensors")]);
}
