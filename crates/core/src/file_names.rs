//! The names in a run's folder.

/// The file in a work folder that holds the last weights.
pub const WEIGHTS_FILE: &str = "model.safetensors";
/// The file in a work folder that holds the weights of the best validation.
pub const BEST_WEIGHTS_FILE: &str = "model-best.safetensors";
/// The file in a work folder that holds the moving average of the weights.
pub const EMA_WEIGHTS_FILE: &str = "model-ema.safetensors";
/// The file in a work folder that holds the log.
pub const LOG_FILE: &str = "log.jsonl";
/// The file in a work folder that lists the samples that were skipped as unreadable.
pub const UNREADABLE_FILE: &str = "unreadable.jsonl";
/// The folder in a work folder that holds the checkpoints.
pub const CHECKPOINTS_FOLDER: &str = "checkpoints";
/// The file that marks a work folder as a run's.
pub const RUN_FILE: &str = "run.json";
/// The file that marks a run as that of an OpenMMLab config.
pub const CONFIG_RUN_FILE: &str = "config-run.json";
/// The file in a work folder that holds each step's fingerprint.
pub const FINGERPRINTS_FILE: &str = "fingerprints.bin";
/// The file in a work folder that says where each start of the run computed.
pub const STARTS_FILE: &str = "starts.jsonl";
/// The file in a work folder that lists the steps whose batches are skipped, after a rewind.
pub const SKIPPED_FILE: &str = "skipped-steps.json";
