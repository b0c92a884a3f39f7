//! `isotrain weights`.

use std::path::PathBuf;

use isotrain_comm::Failure;
use isotrain_comm::wording::on_one_line;
use isotrain_core::tensor::{HostTensor, TensorBytes};
use isotrain_core::weights::{WeightFile, save_with_classes};
use isotrain_recipe_core::locate_weights;
use serde_json::{Map, Value, json};

use crate::{Outcome, print_line, print_result, require_ending, usage_error};

#[derive(clap::Args)]
pub struct Source {
    /// A safetensors or PyTorch file, a run's folder, or hf:owner/name
    #[arg(value_name = "FILE", value_parser = crate::any_text())]
    source: String,
    /// The key of a PyTorch file that holds the tensors [default: state_dict, model and the like]
    #[arg(long, value_name = "KEY")]
    section: Option<String>,
}

#[derive(clap::Subcommand)]
pub enum Task {
    /// List a file's tensors, classes and metadata. No code in it is run
    Inspect {
        #[command(flatten)]
        source: Source,
        /// Print one JSON object
        #[arg(long)]
        json: bool,
    },
    /// Write a file's tensors and class names as safetensors
    Convert {
        #[command(flatten)]
        source: Source,
        /// The file to write
        #[arg(value_name = "OUT.safetensors")]
        out: PathBuf,
        /// Replace the file if it exists
        #[arg(long)]
        force: bool,
    },
    /// Fetch a model from the Hugging Face hub into its cache, and print the path
    Fetch {
        /// The model, such as hf:timm/resnet18.a1_in1k
        #[arg(value_name = "hf:OWNER/NAME")]
        model: String,
    },
}

impl Source {
    fn open(&self) -> Result<WeightFile, Failure> {
        let path = locate_weights(&self.source)?;
        WeightFile::open(&path, self.section.as_deref()).map_err(Failure::from)
    }
}

pub fn run(task: &Task) -> Outcome {
    match task {
        Task::Inspect { source, json: true } => print_json(source.open()?),
        Task::Inspect { source, json: false } => print_table(&source.open()?),
        Task::Convert { source, out, force } => {
            require_ending("OUT", out, "safetensors")?;
            if !force && out.symlink_metadata().is_ok() {
                return Err(usage_error(format!(
                    "{} exists\nhint: choose another name, or pass --force",
                    out.display()
                )));
            }
            let file = source.open()?;
            if let Some((place, kind)) =
                file.passed_over.iter().find(|(_, kind)| kind.starts_with("a tensor"))
            {
                tracing::warn!("`{place}` is {kind}, and is left out with any others like it");
            }
            save_with_classes(out, &file.tensors, file.classes.as_deref())?;
            print_result(format!("{} tensors: {}", file.tensors.len(), out.display()))
        }
        Task::Fetch { model } if !model.starts_with("hf:") => Err(usage_error(format!(
            "expected a model such as hf:timm/resnet18.a1_in1k, not {model}"
        ))),
        Task::Fetch { model } => print_result(locate_weights(model)?.display()),
    }
}

fn print_json(file: WeightFile) -> Outcome {
    let describe = |(name, tensor): (&String, &HostTensor)| {
        (name.clone(), json!({"shape": tensor.shape(), "dtype": tensor.element_type.name()}))
    };
    let passed_over =
        file.passed_over.iter().map(|(place, kind)| json!({"key": place, "type": kind}));
    // OpenMMLab's own `meta` is lifted, so that `CLASSES` is where its users look for it.
    let mut meta = file.meta.as_object().cloned().unwrap_or_default();
    if let Some(Value::Object(own)) = meta.get("meta").cloned() {
        meta.shift_remove("meta");
        meta.extend(own);
    }
    print_result(json!({
        "tensors": file.tensors.iter().map(describe).collect::<Map<_, _>>(),
        "meta": meta,
        "section": file.section,
        "other_sections": file.other_sections,
        "classes": file.classes,
        "passed_over": Value::from_iter(passed_over),
    }))
}

fn print_table(file: &WeightFile) -> Outcome {
    let width = file.tensors.keys().map(|name| name.chars().count()).max().unwrap_or(0).min(100);
    for (name, tensor) in &file.tensors {
        print_result(format!(
            "{:width$}  {:8}  {:?}",
            on_one_line(name),
            tensor.element_type.name(),
            tensor.shape()
        ))?;
    }
    let values: usize = file.tensors.values().map(HostTensor::numel).sum();
    let section =
        file.section.as_ref().map_or(String::new(), |key| format!(" under `{}`", on_one_line(key)));
    print_result(format!("\n{} tensors{section}, with {values} values", file.tensors.len()))?;
    if !file.other_sections.is_empty() {
        print_line(format!(
            "other tensors, which --section reads: {}",
            file.other_sections.join(", ")
        ))?;
    }
    if let Some(classes) = &file.classes {
        let more = if classes.len() > 20 { ", …" } else { "" };
        print_line(format!(
            "{} classes: {}{more}",
            classes.len(),
            classes[..classes.len().min(20)].join(", ")
        ))?;
    }
    if let Some(meta) = file.meta.as_object().filter(|meta| !meta.is_empty()) {
        let keys: Vec<_> = meta.keys().map(String::as_str).collect();
        print_line(format!("metadata, which --json shows: {}", keys.join(", ")))?;
    }
    file.passed_over
        .iter()
        .try_for_each(|(place, kind)| print_line(format!("passed over: {place} ({kind})")))
}
