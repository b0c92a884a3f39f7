//! What makes a run the run that it is, and so must be unchanged for it to resume.

use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::parallel::{MISSING, differences};
use crate::variables::Description;
use crate::{Error, Result, notice};

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub shards: usize,
    pub steps: u64,
    /// From [`Runner::setting`](crate::Runner::setting).
    pub settings: Description,
    /// What the runner sees for itself.
    pub engine: Description,
    pub data: Description,
    /// The model of device, unless it is the CPU.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub device: Option<String>,
}

/// Changes that the user has accepted, although they change the run's bits.
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Allowed {
    pub reshard: bool,
    pub new_data: bool,
}

/// A line for each difference, or nothing.
fn list(before: &Description, now: &Description, missing: &str) -> String {
    let word = |entry: &str| if entry == MISSING { missing.to_owned() } else { entry.to_owned() };
    differences(before, now)
        .iter()
        .map(|(name, before, now)| {
            format!("\n  `{name}` was {}, and is now {}", word(before), word(now))
        })
        .collect()
}

impl Identity {
    /// Fails unless a run with this identity may continue the `earlier` one in `folder`.
    pub(super) fn may_continue(
        &self,
        earlier: &Self,
        folder: &Path,
        allowed: Allowed,
    ) -> Result<()> {
        let refuse = |what: String, hint: &str| {
            Err(Error::Setting(format!("{} holds {what}\nhint: {hint}", folder.display())))
        };
        let undo = "undo the change to resume it, or choose another folder";
        // A setting is in the user's own words, and usually explains the engine's differences.
        let changes = [
            list(&earlier.settings, &self.settings, "at its default"),
            list(&earlier.engine, &self.engine, MISSING),
        ];
        if let Some(lines) = changes.iter().find(|lines| !lines.is_empty()) {
            return refuse(format!("a different run:{lines}"), undo);
        }
        let new_data = list(&earlier.data, &self.data, MISSING);
        if !new_data.is_empty() && !allowed.new_data {
            let hint = "choose another folder, or go on all the same with --new-data (the runner's allow_new_data)";
            return refuse(format!("a run on other data:{new_data}"), hint);
        }
        let (before, now) = (earlier.shards, self.shards);
        if before != now && !allowed.reshard {
            let hint = "--reshard (the runner's allow_reshard) goes on all the same, to other bits";
            return refuse(
                format!("a run of {before} shard(s), and `train.shards` is now {now}"),
                hint,
            );
        }
        if self.steps < earlier.steps && new_data.is_empty() {
            return refuse(
                format!(
                    "a run of {} steps, which cannot be shortened to {}",
                    earlier.steps, self.steps
                ),
                undo,
            );
        }
        if before != now || !new_data.is_empty() {
            notice::warn(
                "going on with other shards or data: the bits will differ from an unbroken run's",
            );
        }
        if self.device != earlier.device {
            let [before, now] = [earlier, self].map(|run| run.device.as_deref().unwrap_or("cpu"));
            notice::warn(format!(
                "the run was on {before}, and goes on on {now}: the bits will differ from an unbroken run's"
            ));
        }
        if self.steps > earlier.steps {
            notice::info(format!(
                "the run grows from {} to {} steps, and any schedule stretches from here on",
                earlier.steps, self.steps
            ));
        }
        Ok(())
    }
}
