//! Reads the JSON logs of isotrain, mmcv and mmengine into curves.

use indexmap::IndexMap;
use serde::Serialize;
use serde_json::{Map, Value};

type Line = Map<String, Value>;

/// A curve with more points is averaged down to this many, to keep the page light.
const MOST_POINTS: usize = 1500;
/// OpenMMLab's names for a detector's mean average precision.
const MAPS: [&str; 4] = ["bbox_mAP", "coco/bbox_mAP", "mAP", "pascal_voc/mAP"];
/// Numbers that say where or when a line is, and not how the run is doing.
const BOOKKEEPING: [&str; 8] =
    ["step", "iter", "epoch", "count", "wall_time", "time", "data_time", "base_lr"];

#[derive(Debug, Default, Serialize)]
pub(super) struct Log {
    /// By name, then by mode: pairs of step and value.
    pub curves: IndexMap<String, IndexMap<&'static str, Vec<[f64; 2]>>>,
    /// By part of the time split, the seconds of each rank.
    pub seconds: IndexMap<String, Vec<f64>>,
    pub steps: f64,
    pub has_training: bool,
    /// The numbers of the lines that are not JSON objects.
    #[serde(skip)]
    pub unreadable: Vec<usize>,
}

fn parse(text: &str) -> Option<Line> {
    // Python writes these, though they are not JSON.
    let repaired = || {
        [": NaN", ": Infinity", ": -Infinity"]
            .iter()
            .fold(text.to_owned(), |text, word| text.replace(word, ": null"))
    };
    serde_json::from_str(text).or_else(|_| serde_json::from_str(&repaired())).ok()
}

fn number(line: &Line, key: &str) -> Option<f64> {
    line.get(key)?.as_f64()
}

fn mode(line: &Line) -> Option<&'static str> {
    match line.get("mode").and_then(Value::as_str) {
        Some("train") => Some("train"),
        Some("val") => Some("val"),
        // mmengine has no mode, and logs a rate only in training.
        None if line.contains_key("step") => {
            Some(if line.keys().any(|key| key.ends_with("lr")) { "train" } else { "val" })
        }
        _ => None,
    }
}

/// In mmcv's epoch-based logs `iter` starts again with each epoch, whose length is not given.
fn iters_per_epoch(lines: &[(&str, Line)]) -> f64 {
    let training =
        lines.iter().filter(|(mode, line)| *mode == "train" && !line.contains_key("step"));
    let iters: Vec<_> = training.filter_map(|(_, line)| number(line, "iter")).collect();
    if iters.is_sorted_by(|a, b| a < b) { 0.0 } else { iters.into_iter().fold(0.0, f64::max) }
}

impl Log {
    pub fn read(text: &str) -> Self {
        let (mut log, mut lines) = (Self::default(), Vec::new());
        for (index, text) in text.lines().enumerate().filter(|(_, text)| !text.trim().is_empty()) {
            match parse(text) {
                Some(line) => lines.extend(mode(&line).map(|mode| (mode, line))),
                None => log.unreadable.push(index + 1),
            }
        }
        let per_epoch = iters_per_epoch(&lines);
        log.has_training = lines.iter().any(|(mode, _)| *mode == "train");
        let own_number = |line: &Line| number(line, "step").or(number(line, "epoch"));
        // A loop by iterations may give all its validations one epoch.
        let are_numbered =
            lines.iter().any(|(_, line)| own_number(line) != own_number(&lines[0].1));
        let mut follows_validation = false;
        for (index, (mode, line)) in lines.iter().enumerate() {
            let before = log.steps;
            let mmcv_step = || {
                Some(
                    (number(line, "epoch").unwrap_or(1.0) - 1.0) * per_epoch
                        + number(line, "iter")?,
                )
            };
            // The others number a validation by its epoch or its batches.
            if *mode == "train" || (line.contains_key("mode") && line.contains_key("step")) {
                log.steps = number(line, "step").or_else(mmcv_step).unwrap_or(before);
            }
            let position = match own_number(line) {
                _ if log.has_training => log.steps,
                Some(number) if are_numbered => number,
                _ => index as f64 + 1.0,
            };
            // An epoch may be too short for a line of its own.
            log.add_values(
                mode,
                line,
                position,
                follows_validation && log.has_training && log.steps == before,
            );
            follows_validation = *mode == "val";
            if *mode == "train" {
                log.add_time(line, (log.steps - before).max(0.0));
            }
        }
        log.curves.values_mut().flat_map(IndexMap::values_mut).for_each(thin_out);
        log
    }

    /// A point replaces those from its `position` on, unless it `shares_position` with the last.
    fn add_values(
        &mut self,
        mode: &'static str,
        line: &Line,
        position: f64,
        shares_position: bool,
    ) {
        for (key, value) in line.iter().filter(|(key, _)| !BOOKKEEPING.contains(&key.as_str())) {
            let Some(value) = value.as_f64() else { continue };
            // OpenMMLab's are percentages.
            let (name, value) =
                match key.strip_prefix("accuracy_top-").or(key.strip_prefix("accuracy/top")) {
                    Some("1") => ("accuracy".into(), value / 100.0),
                    Some(k) => (format!("top{k}"), value / 100.0),
                    None if key == "lr" && mode == "val" => continue,
                    None if MAPS.contains(&key.as_str()) => ("map".into(), value),
                    None => (key.clone(), value),
                };
            let points = self.curves.entry(name).or_default().entry(mode).or_default();
            // A resumed mmcv run logs some steps again.
            if !shares_position {
                points.truncate(points.partition_point(|point| point[0] < position));
            }
            points.push([position, value]);
        }
    }

    fn add_time(&mut self, line: &Line, steps: f64) {
        let mut add = |part: &str, ranks: Vec<f64>| {
            let total = self.seconds.entry(part.into()).or_default();
            total.resize(total.len().max(ranks.len()), 0.0);
            total.iter_mut().zip(ranks).for_each(|(total, seconds)| *total += seconds);
        };
        for (part, ranks) in line.get("seconds").and_then(Value::as_object).into_iter().flatten() {
            add(part, ranks.as_array().into_iter().flatten().filter_map(Value::as_f64).collect());
        }
        if let Some((each, data)) = number(line, "time").zip(number(line, "data_time")) {
            add("data", vec![data * steps]);
            add("compute", vec![(each - data).max(0.0) * steps]);
        }
    }
}

fn thin_out(points: &mut Vec<[f64; 2]>) {
    let mean = |run: &[[f64; 2]]| {
        [run[run.len() - 1][0], run.iter().map(|point| point[1]).sum::<f64>() / run.len() as f64]
    };
    *points = points.chunks(points.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mmcv_counts_steps_within_epochs() {
        let log = Log::read(
            r#"{"env_info": "…", "seed": 1}
            {"mode": "train", "epoch": 1, "iter": 50, "lr": 0.1, "loss": 2.0, "time": 0.5, "data_time": 0.25}
            {"mode": "train", "epoch": 1, "iter": 100, "lr": 0.1, "loss": NaN}
            {"mode": "val", "epoch": 1, "iter": 7, "lr": 0.1, "accuracy_top-1": 50.0, "accuracy_top-5": 75.0}
            {"mode": "train", "epoch": 2, "iter": 50, "lr": 0.1, "loss": 1.0}
            {"mode": "train", "epo"#,
        );
        assert_eq!(log.curves["loss"]["train"], [[50.0, 2.0], [150.0, 1.0]]);
        assert_eq!(
            (&log.curves["accuracy"]["val"], &log.curves["top5"]["val"]),
            (&vec![[100.0, 0.5]], &vec![[100.0, 0.75]])
        );
        assert_eq!((&log.seconds["data"], &log.unreadable), (&vec![12.5], &vec![6]));
    }

    #[test]
    fn mmengine_numbers_validation_by_epoch() {
        let log = Log::read(
            r#"{"base_lr": 0.1, "lr": 0.1, "data_time": 0.0, "loss": 2.0, "time": 0.1, "epoch": 1, "iter": 400, "step": 400}
            {"accuracy/top1": 25.0, "data_time": 0.0, "time": 0.1, "step": 1}"#,
        );
        assert_eq!(log.curves.keys().collect::<Vec<_>>(), ["lr", "loss", "accuracy"]);
        assert_eq!(log.curves["accuracy"]["val"], [[400.0, 0.25]]);
    }

    #[test]
    fn validations_without_training_lines_between_them_are_all_kept() {
        let line = |epoch, score| {
            format!(r#"{{"mode": "val", "epoch": {epoch}, "iter": 4, "bbox_mAP": {score}}}"#)
        };
        let points = |lines: &[String]| Log::read(&lines.join("\n")).curves["map"]["val"].clone();
        assert_eq!(points(&[line(2, 0.5), line(4, 0.75)]), [[2.0, 0.5], [4.0, 0.75]]);
        assert_eq!(points(&[line(1, 0.5), line(1, 0.75)]), [[1.0, 0.5], [2.0, 0.75]]);
        let training = r#"{"mode": "train", "epoch": 1, "iter": 50, "loss": 1}"#.into();
        assert_eq!(points(&[training, line(1, 0.5), line(2, 0.75)]), [[50.0, 0.5], [50.0, 0.75]]);
    }

    #[test]
    fn a_long_curve_is_averaged() {
        let text: String = (1..=3000)
            .map(|step| format!("{{\"mode\":\"train\",\"step\":{step},\"loss\":{}}}\n", step % 2))
            .collect();
        let points = &Log::read(&text).curves["loss"]["train"];
        assert_eq!((points.len(), points[1499]), (1500, [3000.0, 0.5]));
    }
}
