//! The built-in models and the engine, against PyTorch DDP and torchvision.

use std::path::{Path, PathBuf};

use isotrain::data::images::{ImageDataset, Normalize, SourceOptions, Splits};
use isotrain::data::{Dataset, Loader, LoaderOptions, class_tensors};
use isotrain::files::save_tensors;
use isotrain::tch::{Device, Kind, Tensor, nn};
use isotrain::*;
use isotrain_recipes::ModelName;
use isotrain_recipes::models::BuiltIn;
use isotrain_testkit::{launcher, oracle, repository};

type Net = DataParallel<Classifier<BuiltIn>>;

/// Fashion-MNIST batches, with three channels for a ResNet.
fn batches(name: ModelName, kind: Kind, steps: u64, size: usize) -> Result<Vec<(Tensor, Tensor)>> {
    let source =
        Splits::open(&repository("data/fashion-mnist-sample"), &SourceOptions::default())?.train;
    let channels = if name == ModelName::LeNet { 1 } else { 3 };
    let normalize = Normalize::new(&[0.3, 0.2, 0.4][..channels], &[0.35], channels)?;
    let dataset = ImageDataset::new(source, normalize).map(class_tensors(10));
    let steps = Loader::new(dataset, LoaderOptions::training(size, 0))?
        .steps(Shards::new(1, 0, 1)?, 0..steps);
    steps
        .map(|step| Ok(step?.remove(0).data))
        .map(|batch| batch.map(|(images, labels)| (images.to_kind(kind), labels)))
        .collect()
}

fn wrap(name: ModelName, images: &Tensor, group: &ProcessGroup) -> Result<Net> {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let model = BuiltIn::new(name, &vs.root(), images.size()[1..].try_into().unwrap(), 10)?;
    if images.kind() == Kind::Double {
        vs.double();
    }
    DataParallel::new(Classifier::new(model), &vs, group, ParallelOptions::new(2))
}

fn train(net: &mut Net, batches: &[(Tensor, Tensor)], nesterov: bool) -> Result<()> {
    let mut sgd = Sgd::new(0.01).with_momentum(0.9).with_weight_decay(1e-4).with_nesterov(nesterov);
    batches
        .iter()
        .try_for_each(|batch| net.train_step(batch).and_then(|_| sgd.step(net.parameters())))
}

fn save(group: &ProcessGroup, path: &Path, tensors: [(&str, Tensor); 2]) -> Result<()> {
    match group.rank() {
        0 => save_tensors(path, &tensors.map(|(name, tensor)| (name.to_owned(), tensor)).into()),
        _ => Ok(()),
    }
}

fn on_two_ranks(work: impl FnOnce(&ProcessGroup, &Path) -> Result<()>) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    let out = || PathBuf::from(std::env::var_os("OUT").unwrap());
    launch_with(&launcher(2).env("OUT", folder.path()), |group| work(&group, &out())).unwrap();
    folder
}

fn lowercase(name: ModelName) -> String {
    format!("{name:?}").to_lowercase()
}

fn agrees_with_ddp(name: ModelName, kind: Kind, steps: u64, nesterov: bool, tolerance: f64) {
    let folder = on_two_ranks(|group, out| {
        let batches = batches(name, kind, steps, if name == ModelName::LeNet { 128 } else { 16 })?;
        let mut net = wrap(name, &batches[0].0, group)?;
        net.save(out.join("start.safetensors"))?;
        train(&mut net, &batches, nesterov)?;
        net.save(out.join("end.safetensors"))?;
        let (images, labels): (Vec<_>, Vec<_>) = batches.into_iter().unzip();
        save(
            group,
            &out.join("batches.safetensors"),
            [("images", Tensor::stack(&images, 0)), ("labels", Tensor::stack(&labels, 0))],
        )
    });
    oracle(
        "ddp.py",
        &[&folder.path(), &lowercase(name), &nesterov.to_string(), &tolerance.to_string()],
    );
}

#[test]
fn lenet_agrees_with_ddp_after_20_steps() {
    agrees_with_ddp(ModelName::LeNet, Kind::Float, 20, true, 1e-6);
}

#[test]
fn resnet18_agrees_with_ddp_after_one_step() {
    agrees_with_ddp(ModelName::ResNet18, Kind::Float, 1, false, 1e-6);
}

#[test]
#[ignore = "is for `make test-long`"]
fn resnet18_in_f64_agrees_with_ddp_after_20_steps_at_length() {
    agrees_with_ddp(ModelName::ResNet18, Kind::Double, 20, false, 1e-10);
}

#[test]
fn the_models_start_like_torchvisions_and_load_into_them() {
    let models = [ModelName::LeNet, ModelName::ResNet18, ModelName::ResNet34, ModelName::ResNet50];
    let folder = on_two_ranks(|group, out| {
        for name in models {
            let file = |part: &str| out.join(format!("{}-{part}.safetensors", lowercase(name)));
            let mut batches = batches(name, Kind::Float, 2, 16)?;
            let (images, _) = batches.remove(0);
            let mut net = wrap(name, &images, group)?;
            net.save(file("fresh"))?;
            train(&mut net, &batches, false)?;
            net.save(file("trained"))?;
            save(group, &file("probe"), [("logits", net.forward(&images)?), ("images", images)])?;
        }
        Ok(())
    });
    let [a, b, c, d] = models.map(lowercase);
    oracle("torchvision_models.py", &[&folder.path(), &a, &b, &c, &d]);
}
