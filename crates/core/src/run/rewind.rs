//! Takes a run back to an earlier checkpoint, and notes the steps whose batches it is to skip.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use isotrain_comm::wording::shown;

use crate::checkpoint::{CheckpointFiles, CheckpointStore, Manifest, read_manifest};
use crate::file_names::{
    BEST_WEIGHTS_FILE, CHECKPOINTS_FOLDER, EMA_WEIGHTS_FILE, FINGERPRINTS_FILE, LOG_FILE,
    SKIPPED_FILE, WEIGHTS_FILE,
};
use crate::fingerprint::cut_record;
use crate::ownership::Lock;
use crate::{Error, Result, files, notice};

/// Upstream's hooks name their newest `.pth` in these.
const POINTERS: [&str; 2] = ["last_checkpoint", "latest.pth"];

/// The first and the last step of each range, counted from 1.
pub(crate) type SkippedSteps = Vec<[u64; 2]>;

pub(super) fn skipped_steps(folder: &Path) -> Result<SkippedSteps> {
    let path = folder.join(SKIPPED_FILE);
    if path.exists() { files::read_json(&path) } else { Ok(Vec::new()) }
}

/// What [`rewind`] has done.
#[derive(Debug)]
pub struct Rewound {
    /// That of the checkpoint from which the run will go on.
    pub step: u64,
    /// The folder with everything that came later.
    pub set_aside: PathBuf,
    /// The later ranges that an earlier rewind had skipped. The run trains on them again.
    pub cancelled: Vec<RangeInclusive<u64>>,
}

/// Goes back `to` a step, which by default is that of the last checkpoint before those to `skip`.
///
/// The skipped steps take their batches and count for the schedules, but compute nothing.
pub fn rewind(folder: &Path, to: Option<u64>, skip: &[RangeInclusive<u64>]) -> Result<Rewound> {
    let identity = super::work_dir::stored_identity(folder)?;
    let _lock = Lock::take(folder)?;
    let (store, earlier_skips) = (CheckpointStore::new(folder), skipped_steps(folder)?);
    let kept = store.all()?;
    let first_skipped = skip.iter().map(|steps| *steps.start()).min();
    if let Some(last) = identity.last_step().filter(|&last| first_skipped > Some(last)) {
        return Err(Error::Setting(format!(
            "the run has only {last} steps, so none would be skipped"
        )));
    }
    let step = choose_checkpoint(&kept, to, first_skipped)?;
    let target = kept.iter().rfind(|(own, _)| *own == step);
    let target = target.map(|(_, path)| CheckpointFiles::open(path)?.manifest()).transpose()?;

    let names = (1..).map(|number| folder.join(format!("rewound-{number}")));
    let set_aside = names.into_iter().find(|path| !path.exists()).unwrap_or_default();
    let later_checkpoints = set_aside.join(CHECKPOINTS_FOLDER);
    fs_err::create_dir_all(&later_checkpoints)?;
    for name in [LOG_FILE, FINGERPRINTS_FILE, SKIPPED_FILE] {
        if folder.join(name).exists() {
            fs_err::copy(folder.join(name), set_aside.join(name))?;
        }
    }
    for file in store.frozen_files() {
        let copy = later_checkpoints.join(file.file_name().unwrap_or_default());
        fs_err::hard_link(&file, &copy).or_else(|_| fs_err::copy(&file, &copy).map(drop))?;
    }
    let newest = kept.last().and_then(|(_, path)| read_manifest(path).ok());
    let later = kept.iter().rev().filter(|(own, _)| *own > step).map(|(_, path)| path.clone());
    let weights = later_weights(folder, target.as_ref(), newest.as_ref(), &kept)?;
    // The newest first, and the skips last: if this is killed, the folder holds a run that is whole.
    for path in weights.into_iter().chain(later) {
        fs_err::rename(&path, set_aside.join(path.strip_prefix(folder).unwrap_or(&path)))?;
    }

    let past = earlier_skips.iter().filter(|[first, _]| *first <= step);
    let mut skipped = Vec::from_iter(past.map(|&[first, last]| [first, last.min(step)]));
    skipped.extend(skip.iter().map(|steps| [*steps.start(), *steps.end()]));
    // Up to the first step that was or will be skipped, the run must repeat its record.
    let formerly = earlier_skips.iter().filter(|[_, last]| *last > step);
    let mut cancelled = Vec::from_iter(formerly.map(|&[first, last]| first.max(step + 1)..=last));
    if let Some(first) = cancelled.iter().map(|steps| *steps.start()).chain(first_skipped).min() {
        cut_record(folder, first - 1)?;
    }
    files::write_atomically(&folder.join(SKIPPED_FILE), &files::to_json(&skipped)?)?;
    cancelled.retain(|steps| !skip.contains(steps));
    Ok(Rewound { step, set_aside, cancelled })
}

fn choose_checkpoint(
    kept: &[(u64, PathBuf)],
    to: Option<u64>,
    first_skipped: Option<u64>,
) -> Result<u64> {
    let steps = Vec::from_iter(kept.iter().map(|(step, _)| *step));
    let lacking = |what: String| {
        Error::Setting(format!(
            "the run has no checkpoint {what}: it has kept those of the steps {steps:?}\n\
             hint: --to 0 starts it anew, and a higher `keep_last` keeps more"
        ))
    };
    match (to, first_skipped) {
        (Some(to), Some(first)) if first <= to => Err(Error::Setting(format!(
            "step {first} cannot be skipped, since the checkpoint of step {to} has trained on it"
        ))),
        (Some(to), _) if to == 0 || steps.contains(&to) => Ok(to),
        (Some(to), _) => Err(lacking(format!("of step {to}"))),
        (None, first) => {
            let first = first.unwrap_or(u64::MAX);
            let before = steps.iter().copied().rfind(|&step| step < first);
            before.ok_or_else(|| lacking(format!("before step {first}")))
        }
    }
}

/// The files of weights that are, or may be, of a later step than the `target`'s.
fn later_weights(
    folder: &Path,
    target: Option<&Manifest>,
    newest: Option<&Manifest>,
    kept: &[(u64, PathBuf)],
) -> Result<Vec<PathBuf>> {
    let (step, epoch) = target.map_or((0, 0), |target| (target.step, target.finished_epochs()));
    let best_of = |manifest: Option<&Manifest>| manifest.and_then(Manifest::step_with_best);
    let has_later_best = best_of(newest) != best_of(target);
    if let Some(best) = best_of(target).filter(|_| has_later_best)
        && kept.iter().all(|(own, _)| *own != best)
    {
        notice::warn(format!(
            "the best weights up to then, of step {best}, were not kept, so {} is missing until a validation beats them",
            shown(folder.join(BEST_WEIGHTS_FILE))
        ));
    }
    let is_later = |name: &str| {
        // Upstream's hooks write files such as `epoch_3.pth` and `best_mAP_iter_500.pth`.
        let numbered = name.strip_suffix(".pth").and_then(|stem| stem.rsplit_once('_'));
        match numbered.and_then(|(unit, number)| Some((unit, number.parse::<u64>().ok()?))) {
            Some((unit, number)) if unit.ends_with("epoch") => number > epoch,
            Some((unit, number)) if unit.ends_with("iter") => number > step,
            _ => {
                [WEIGHTS_FILE, EMA_WEIGHTS_FILE].contains(&name)
                    || (name == BEST_WEIGHTS_FILE && has_later_best)
            }
        }
    };
    let entries = fs_err::read_dir(folder)?.flatten();
    let mut later =
        Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
    later.retain(|name| is_later(name));
    for name in later.iter().filter(|name| name.starts_with("best_")) {
        notice::warn(format!(
            "{name} is of a later step. Its hook has removed the earlier ones, so it writes another only when a validation beats those"
        ));
    }
    if later.iter().any(|name| name.ends_with(".pth") && !name.starts_with("best_")) {
        later.extend(
            POINTERS.map(String::from).into_iter().filter(|name| folder.join(name).exists()),
        );
    }
    Ok(later.iter().map(|name| folder.join(name)).collect())
}
