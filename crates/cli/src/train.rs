//! `isotrain train`.

use std::env;
use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use isotrain::comm::catch_panic;
use isotrain::{BEST_WEIGHTS_FILE, Failure, Launcher, ProcessGroup, Shards, WEIGHTS_FILE};
use isotrain_commands::again::keep_instruction_sets;
use isotrain_commands::check::VerifyingFlags;
use isotrain_commands::recovery::RecoveryFlags;
use isotrain_core::trial::Trial;
use isotrain_recipes::{Recipe, RunInfo, SAMPLES_FOLDER, TaskName, TrainOptions, Trained};

use crate::device::DeviceFlags;
use crate::hosts::Hosts;
use crate::run_folder::{RunFolder, id_at, launch_file};
use crate::{Outcome, cores, parse_nproc, print_result, usage_error};

/// How the launcher tells its ranks which folder it has chosen.
const OUT_VARIABLE: &str = "ISOTRAIN_RESOLVED_OUT";
const OUT_ID_VARIABLE: &str = "ISOTRAIN_RESOLVED_OUT_ID";
/// And when it began, so that a restart does not renew the time limit.
const LAUNCHED_VARIABLE: &str = "ISOTRAIN_LAUNCHED_MILLIS";

#[derive(clap::Args)]
pub struct Args {
    /// A TOML file, or a shipped recipe's name, such as fashion-mnist (`isotrain init --help` lists them). An OpenMMLab config has other flags: see `isotrain train CONFIG.py --help`
    recipe: PathBuf,
    /// Processes to train on, on this host. With train.shards set, the result is the same on any number [default: the GPUs, or cores / train.threads; at most train.shards]
    #[arg(long, value_name = "N", value_parser = parse_nproc)]
    nproc: Option<usize>,
    /// The run's folder. If it holds this run, the run is resumed [default: one under runs/]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// Replace a value of the recipe, as in --set train.epochs=10
    #[arg(long = "set", value_name = "KEY=VALUE", value_parser = isotrain_commands::any_text())]
    overrides: Vec<String>,
    /// Split the optimizer's state and work over the processes (ZeRO-1). The result is the same
    #[arg(long)]
    split_optimizer: bool,
    #[command(flatten)]
    recovery: RecoveryFlags,
    /// Resume although train.shards has changed, which changes the result
    #[arg(long)]
    reshard: bool,
    /// Resume although the data has changed, as after removing a broken image
    #[arg(long)]
    new_data: bool,
    #[command(flatten)]
    verifying: VerifyingFlags,
    #[command(flatten)]
    device: DeviceFlags,
    #[command(flatten)]
    hosts: Hosts,
}

pub fn run(mut args: Args) -> Outcome {
    if let Some(outcome) = args.verifying.check_if_asked(&args.hosts) {
        return outcome;
    }
    args.out.iter().try_for_each(|out| keep_instruction_sets(out, &args.hosts))?;
    let Some(trial) = Trial::current()? else { return launch(&args) };
    (args.out, args.nproc) = (Some(trial.work_dir()), trial.request.nproc.or(args.nproc));
    if trial.request.changes_workers {
        let has_none =
            Recipe::load(&args.recipe, &args.overrides).is_ok_and(|own| own.data.workers == 0);
        args.overrides.push(format!("data.workers={}", if has_none { 2 } else { 0 }));
    }
    // The end of a trial is no interruption to tell the user of.
    launch(&args).or_else(|failure| trial.outcome().map(drop).ok_or(failure))
}

fn launch(args: &Args) -> Outcome {
    let launcher = |nproc| {
        let launched = UNIX_EPOCH.elapsed().unwrap_or_default().as_millis().to_string();
        args.recovery.apply_to(args.hosts.launcher(nproc)).env(LAUNCHED_VARIABLE, launched)
    };
    args.hosts
        .outer_launcher(args.nproc)?
        .iter()
        .try_for_each(|outer| args.recovery.refuse_under(outer))?;
    let read =
        || args.device.open().and(Recipe::load(&args.recipe, &args.overrides).map_err(usage_error));
    if args.hosts.is_part_of_a_job(args.nproc)? {
        let nproc = args.nproc.unwrap_or(1);
        let read_and_count = || {
            let recipe = read()?;
            let dealt =
                recipe.shards().map(|shards| Shards::new(shards, 0, args.hosts.ranks(nproc)));
            dealt.transpose().map(|_| recipe).map_err(usage_error)
        };
        return crate::join(&args.hosts, &launcher(nproc), read_and_count, |recipe, group| {
            train_on_any_host(args, recipe, group)
        });
    }
    if Launcher::started_this_process() {
        let out = PathBuf::from(env::var_os(OUT_VARIABLE).unwrap_or_default());
        return isotrain::launch_with(&launcher(1), |group| {
            // A restart must not train the recipe of whoever has the folder's name by now.
            if id_at(&out) != env::var(OUT_ID_VARIABLE).ok() {
                return Err(isotrain_core::ownership::lost(&out).into());
            }
            train(args, &Recipe::load(&launch_file(&out), &[]).map_err(usage_error)?, &group, &out)
        });
    }
    let mut recipe = read()?;
    let (out, nproc) = settle(args, &mut recipe, args.nproc, None)?;
    keep_instruction_sets(&out.path, &args.hosts)?;
    out.hand_over(&recipe)?;
    let launcher = launcher(nproc).env(OUT_VARIABLE, &out.path).env(OUT_ID_VARIABLE, out.id());
    isotrain::launch_with(&launcher, |group| train(args, &recipe, &group, &out.path))
}

/// Takes the run's folder, and settles the number of ranks and of shards.
fn settle(
    args: &Args,
    recipe: &mut Recipe,
    ranks: Option<usize>,
    default_shards: Option<usize>,
) -> Result<(RunFolder, usize), Failure> {
    let out = match &args.out {
        Some(path) => RunFolder::named(path, recipe)?,
        None => RunFolder::by_default(&args.recipe, recipe, args.reshard)?,
    };
    if let Some(earlier) = RunInfo::recipe_in(&out.path) {
        recipe.adopt_shards(&earlier);
    }
    let shards_were_open = recipe.shards().is_none();
    let ranks = default_shards.filter(|_| shards_were_open).or(ranks);
    let ranks =
        recipe.settle_ranks(ranks, args.device.open()?.count(), cores()).map_err(usage_error)?;
    if shards_were_open {
        tracing::warn!(
            "`train.shards` is not set, so it is {ranks} for this run: set it to get these weights with another --nproc"
        );
    }
    Ok((out, ranks))
}

/// Only rank 0 has a folder.
fn train_on_any_host(args: &Args, mut recipe: Recipe, group: &ProcessGroup) -> Outcome {
    let (ranks, shards) = (group.world_size(), group.host().default_shards());
    let settled =
        group.master_only(|| settle(args, &mut recipe, Some(ranks), Some(shards))).transpose()?;
    let out = settled.as_ref().map(|(out, _)| out.path.clone().into_os_string());
    let out = group.host().settle("folder", out).map_err(isotrain::Error::from)?;
    train(args, &recipe, group, Path::new(&out.unwrap_or_default()))
}

fn train(args: &Args, recipe: &Recipe, group: &ProcessGroup, out: &Path) -> Outcome {
    let mut options = TrainOptions::default();
    options.device = args.device.open()?.for_rank(group)?;
    group.master_only(|| args.device.mention_accelerators());
    (options.reshard, options.new_data) = (args.reshard, args.new_data);
    options.audit_every = args.verifying.audit_every;
    options.split_optimizer = args.split_optimizer;
    let launched = env::var(LAUNCHED_VARIABLE).ok().and_then(|seconds| seconds.parse().ok());
    options.launched =
        launched.and_then(|millis| UNIX_EPOCH.checked_add(Duration::from_millis(millis)));
    // Most of tch's operations panic where libtorch throws.
    let Trained { validation, best, .. } = catch_panic(|| isotrain_recipes::train(recipe, group, out, options))
        .map_err(|panic| out_of_memory(&panic.to_string()).unwrap_or(panic))?
        .map_err(|error| match error {
            isotrain::Error::Setting(problem) => {
                usage_error(format!("{}: {problem}", args.recipe.display()))
            }
            isotrain::Error::Data(error @ isotrain::data::Error::Unreadable { .. }) => Failure::new(format!(
                "{error}\nhint: `isotrain data check` lists all such files, and --set data.on_error=skip goes on without them"
            )),
            other => out_of_memory(&other.to_string()).unwrap_or_else(|| other.into()),
        })?;
    if !group.is_master() {
        return Ok(());
    }
    if let Some(summary) = validation {
        print_result(format!("validation: {summary} on {}", summary.describe_samples()))?;
    }
    if let Some((metric, best)) = best {
        print_result(format!(
            "best: {metric} {:.4} at step {}, in {}",
            best.score,
            best.step,
            out.join(BEST_WEIGHTS_FILE).display()
        ))?;
    }
    if recipe.task() == TaskName::Generation {
        print_result(format!("samples: {}", out.join(SAMPLES_FOLDER).display()))?;
    }
    print_result(format!("weights: {}", out.join(WEIGHTS_FILE).display()))
}

/// What to say instead of `message`, if that is libtorch's for a failed allocation.
fn out_of_memory(message: &str) -> Option<Failure> {
    let start =
        ["can't allocate memory", "out of memory"].iter().find_map(|words| message.find(words))?;
    let cause = message[start..].split(['\n', '\\', '"']).next()?;
    Some(Failure::new(format!(
        "{cause}\nhint: lower `train.batch_size` or `data.size`, or raise `train.shards`"
    )))
}
