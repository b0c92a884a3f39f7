//! A TensorBoard event file: length-prefixed `Event` protocol buffers, of which few fields are needed.

use std::io::Write;
use std::path::Path;

use serde_json::Value;

use crate::Result;

const FOLDER: &str = "tensorboard";
const ENDING: &str = ".isotrain";

/// The numbers of `log.jsonl` over again, so it can be made anew from that after a resume.
pub struct Events(fs_err::File);

impl Events {
    /// Replaces the run's earlier file, under a new name that a running TensorBoard will notice.
    pub fn create(work_dir: &Path, now: f64) -> Result<Self> {
        let folder = work_dir.join(FOLDER);
        fs_err::create_dir_all(&folder)?;
        for entry in fs_err::read_dir(&folder)? {
            let path = entry?.path();
            if path.to_string_lossy().ends_with(ENDING) {
                fs_err::remove_file(path)?;
            }
        }
        let mut events = Self(fs_err::File::create(
            folder.join(format!("events.out.tfevents.{now:.3}{ENDING}")),
        )?);
        events.record(now, 0, &message(3, b"brain.Event:2"))?;
        // A session's start tells a reader to forget the steps that it has seen.
        events.record(now, 0, &message(7, &[1 << 3, 1]))?;
        Ok(events)
    }

    pub fn add(&mut self, line: &Value) -> Result<()> {
        let mode = line["mode"].as_str().unwrap_or_default();
        let mut summary = Vec::new();
        for (name, value) in line.as_object().into_iter().flatten() {
            if let Some(number) =
                value.as_f64().filter(|_| !["step", "epoch", "wall_time"].contains(&name.as_str()))
            {
                let tag = message(1, format!("{mode}/{name}").as_bytes());
                summary.extend(message(
                    1,
                    &[&tag[..], &[2 << 3 | FIXED_32], &(number as f32).to_le_bytes()].concat(),
                ));
            }
        }
        self.record(
            line["wall_time"].as_f64().unwrap_or(0.0),
            line["step"].as_u64().unwrap_or(0),
            &message(5, &summary),
        )
    }

    fn record(&mut self, wall_time: f64, step: u64, content: &[u8]) -> Result<()> {
        let event =
            [&[1 << 3 | FIXED_64][..], &wall_time.to_le_bytes(), &[2 << 3], &varint(step), content]
                .concat();
        let length = (event.len() as u64).to_le_bytes();
        Ok(self.0.write_all(
            &[&length[..], &masked_crc(&length), &event, &masked_crc(&event)].concat(),
        )?)
    }
}

// Wire types. That of a varint is 0.
const FIXED_64: u8 = 1;
const WITH_LENGTH: u8 = 2;
const FIXED_32: u8 = 5;

fn message(field: u8, bytes: &[u8]) -> Vec<u8> {
    [&[field << 3 | WITH_LENGTH][..], &varint(bytes.len() as u64), bytes].concat()
}

fn varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
    bytes
}

fn masked_crc(bytes: &[u8]) -> [u8; 4] {
    crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes()
}
