//! A tch training loop, with tch's own Adam, made data-parallel.
//!
//!     cargo run --release --bin own_loop -- NPROC OUT.safetensors

use std::error::Error;

use isotrain::{DataParallel, ParallelOptions, ProcessGroup, Supervised};
use tch::nn::{self, OptimizerConfig};
use tch::{Device, Kind, Reduction, Tensor};

fn train(group: ProcessGroup, out: &str) -> Result<(), Box<dyn Error>> {
    let vs = nn::VarStore::new(Device::Cpu);
    let network = nn::seq()
        .add(nn::linear(vs.root() / "hidden", 1, 32, Default::default()))
        .add_fn(Tensor::tanh)
        .add(nn::linear(vs.root() / "out", 32, 1, Default::default()));
    let mut adam = nn::Adam::default().build(&vs, 0.01)?;

    let model = Supervised::new(network, |output, target| output.mse_loss(target, Reduction::Mean));
    let mut net = DataParallel::new(model, &vs, &group, ParallelOptions::new(4))?;
    for step in 1..=500 {
        // Every rank draws the same global batch, and computes only its own shards of it.
        let x = Tensor::rand([64, 1], (Kind::Float, Device::Cpu)) * 6.0 - 3.0;
        let summary = net.train_step(&(x.shallow_clone(), x.sin()))?;
        adam.step();
        if group.rank() == 0 && step % 100 == 0 {
            println!("step {step}: {summary}");
        }
    }
    Ok(net.save(out)?)
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let nproc = args.next().map_or(Ok(2), |text| text.parse())?;
    let out = args.next().unwrap_or("sine.safetensors".into());
    Ok(isotrain::launch(nproc, |group| train(group, &out))?)
}
