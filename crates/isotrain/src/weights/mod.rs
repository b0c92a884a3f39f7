//! Weights from elsewhere, and for elsewhere. See `docs/weights.md`.
//!
//! A [`WeightFile`] is the tensors and the class names of a safetensors file, a PyTorch file or a
//! run. [`load`] fits them to a model as far as [`LoadOptions`] allow, and gives a [`LoadReport`].
//! [`load_on_all_ranks`] does that for a job, and [`save_pth`] writes a file that PyTorch opens.
//!
//! ```no_run
//! use isotrain::weights::{LoadOptions, WeightFile, load};
//! # let vs = isotrain::tch::nn::VarStore::new(isotrain::tch::Device::Cpu);
//!
//! let file = WeightFile::open("epoch_12.pth".as_ref())?;
//! let options = LoadOptions::default().rename("backbone.", "").ignore_prefix("head.");
//! println!("{}", load(&vs.variables().into_iter().collect(), &file.tensors, &options)?);
//! # Ok::<(), isotrain::Error>(())
//! ```

mod file;
mod load;
mod options;
mod pth;

pub use file::WeightFile;
pub use isotrain_core::weights::{ClassMap, Entry, Head, LoadReport, Outcome};
pub use load::{load, load_on_all_ranks};
pub use options::LoadOptions;
pub use pth::save_pth;
