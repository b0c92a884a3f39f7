//! An ordinary tch model, trained under the runner on any number of processes.
//!
//!     cargo run --release --bin own_model -- NPROC OUT_DIR

use std::error::Error;
use std::path::Path;

use isotrain::data::{Loader, LoaderOptions, TensorDataset};
use isotrain::{Classifier, DataParallel, Length, ParallelOptions, ProcessGroup, Runner, Sgd};
use tch::{Device, Kind, Tensor, nn};

fn network(vs: &nn::Path) -> impl nn::ModuleT + use<> {
    nn::seq_t()
        .add(nn::linear(vs / "hidden", 2, 64, Default::default()))
        .add(nn::batch_norm1d(vs / "norm", 64, Default::default()))
        .add_fn_t(|x, train| x.relu().dropout(0.1, train))
        .add(nn::linear(vs / "out", 64, 3, Default::default()))
}

/// Points in a plane, classed by which of three rings they lie on.
fn rings(count: i64) -> isotrain::Result<TensorDataset> {
    let ring = Tensor::randint(3, [count], (Kind::Int64, Device::Cpu));
    let direction = Tensor::randn([count, 2], (Kind::Float, Device::Cpu));
    let on_ring = &direction / direction.norm_scalaropt_dim(2, 1, true) * (ring.unsqueeze(1) + 1);
    TensorDataset::new(&(&on_ring + 0.1 * on_ring.randn_like()), &ring)
}

fn train(group: ProcessGroup, out: &Path) -> isotrain::Result<()> {
    let vs = nn::VarStore::new(Device::Cpu);
    let model = Classifier::new(network(&vs.root()));
    let train = Loader::new(rings(4096)?, LoaderOptions::training(128, 0))?;
    let val = Loader::new(rings(1000)?, LoaderOptions::validation(128))?;

    // Four shards: 1, 2, 3 or 4 processes give the same weights.
    let net = DataParallel::new(model, &vs, &group, ParallelOptions::new(4))?;
    let sgd = Sgd::new(0.1).with_momentum(0.9);
    Runner::new(net, sgd, train, Length::Epochs(10)).validate_on(val).work_dir(out).run()?;
    Ok(())
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let nproc = args.next().map_or(Ok(2), |text| text.parse())?;
    let out = args.next().unwrap_or("runs/own-model".into());
    isotrain::launch(nproc, |group| train(group, Path::new(&out)))?;

    // The result is a plain weights file, which needs no isotrain.
    let mut vs = nn::VarStore::new(Device::Cpu);
    let trained = network(&vs.root());
    vs.load(Path::new(&out).join("model.safetensors"))?;
    let points = Tensor::from_slice2(&[[1.0_f32, 0.0], [0.0, -2.0], [-3.0, 0.0]]);
    let rings = Vec::<i64>::try_from(points.apply_t(&trained, false).argmax(1, false))?;
    println!("rings of (1, 0), (0, -2) and (-3, 0): {rings:?}");
    Ok(())
}
