//! Writes PyTorch's zip format: a pickle that refers to one stored entry for each tensor.

use std::io::{Cursor, Write};
use std::path::Path;

use isotrain_torch::TensorExt;
use serde_json::Value;
use tch::{Kind, Tensor};
use zip::write::{SimpleFileOptions, ZipWriter};

use crate::{Error, NamedTensors, Result, files};

/// The opcodes of pickle's protocol 2 that are needed.
mod op {
    pub const START: [u8; 2] = [0x80, 2];
    pub const STOP: u8 = b'.';
    pub const MARK: u8 = b'(';
    pub const NONE: u8 = b'N';
    pub const TRUE: u8 = 0x88;
    pub const FALSE: u8 = 0x89;
    pub const LONG: u8 = 0x8A;
    pub const FLOAT: u8 = b'G';
    pub const TEXT: u8 = b'X';
    pub const TUPLE: u8 = b't';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPENDS: u8 = b'e';
    pub const EMPTY_DICT: u8 = b'}';
    pub const SET_ITEMS: u8 = b'u';
    pub const GLOBAL: u8 = b'c';
    pub const CALL: u8 = b'R';
    pub const PERSISTENT_ID: u8 = b'Q';
}

struct Pickle(Vec<u8>);

impl Pickle {
    fn ops(&mut self, ops: &[u8]) -> &mut Self {
        self.0.extend(ops);
        self
    }

    fn text(&mut self, text: &str) -> &mut Self {
        self.ops(&[op::TEXT]).ops(&(text.len() as u32).to_le_bytes()).ops(text.as_bytes())
    }

    fn number(&mut self, number: i64) -> &mut Self {
        self.ops(&[op::LONG, 8]).ops(&number.to_le_bytes())
    }

    fn numbers(&mut self, numbers: &[i64]) -> &mut Self {
        numbers
            .iter()
            .fold(self.ops(&[op::MARK]), |pickle, number| pickle.number(*number))
            .ops(&[op::TUPLE])
    }

    fn global(&mut self, module: &str, name: &str) -> &mut Self {
        self.ops(&[op::GLOBAL]).ops(format!("{module}\n{name}\n").as_bytes())
    }

    fn ordered_dict(&mut self) -> &mut Self {
        self.global("collections", "OrderedDict").ops(&[op::EMPTY_TUPLE, op::CALL])
    }

    fn value(&mut self, value: &Value) -> &mut Self {
        match value {
            Value::Null => self.ops(&[op::NONE]),
            Value::Bool(flag) => self.ops(&[if *flag { op::TRUE } else { op::FALSE }]),
            Value::Number(number) => match number.as_i64() {
                Some(whole) => self.number(whole),
                None => {
                    self.ops(&[op::FLOAT]).ops(&number.as_f64().unwrap_or(f64::NAN).to_be_bytes())
                }
            },
            Value::String(text) => self.text(text),
            Value::Array(items) => items
                .iter()
                .fold(self.ops(&[op::EMPTY_LIST, op::MARK]), Self::value)
                .ops(&[op::APPENDS]),
            Value::Object(entries) => entries
                .iter()
                .fold(self.ops(&[op::EMPTY_DICT, op::MARK]), |pickle, (key, item)| {
                    pickle.text(key).value(item)
                })
                .ops(&[op::SET_ITEMS]),
        }
    }

    fn tensor(&mut self, tensor: &Tensor, entry: usize) -> Result<()> {
        let storage = match tensor.f_kind()? {
            Kind::Int64 => "Long".into(),
            Kind::Int16 => "Short".into(),
            Kind::Int8 => "Char".into(),
            Kind::Uint8 => "Byte".into(),
            kind @ (Kind::Float
            | Kind::Double
            | Kind::Half
            | Kind::BFloat16
            | Kind::Int
            | Kind::Bool) => format!("{kind:?}"),
            other => return Err(Error::invalid(format!("a {other:?} tensor cannot be saved"))),
        };
        let shape = tensor.size();
        let strides: Vec<i64> =
            (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        self.global("torch._utils", "_rebuild_tensor_v2").ops(&[op::MARK, op::MARK]);
        self.text("storage").global("torch", &format!("{storage}Storage")).text(&entry.to_string());
        self.text("cpu").number(tensor.numel() as i64).ops(&[op::TUPLE, op::PERSISTENT_ID]);
        self.number(0).numbers(&shape).numbers(&strides).ops(&[op::FALSE]);
        self.ordered_dict().ops(&[op::TUPLE, op::CALL]);
        Ok(())
    }
}

/// Writes `{"meta": meta, "state_dict": tensors}`, as mmcv and `torch.load(weights_only=True)` open it.
pub fn save_pth(path: &Path, tensors: &NamedTensors, meta: &Value) -> Result<()> {
    let mut pickle = Pickle(op::START.into());
    pickle.ops(&[op::EMPTY_DICT, op::MARK]).text("meta").value(meta);
    pickle.text("state_dict").ordered_dict().ops(&[op::MARK]);
    for (entry, (name, tensor)) in tensors.iter().enumerate() {
        pickle.text(name).tensor(tensor, entry)?;
    }
    pickle.ops(&[op::SET_ITEMS, op::SET_ITEMS, op::STOP]);

    let mut archive = ZipWriter::new(Cursor::new(Vec::new()));
    let mut add = |name: &str, bytes: &[u8]| -> Result<()> {
        // Aligned, so that `torch.load(mmap=True)` can use the file as it is.
        let options = SimpleFileOptions::DEFAULT
            .compression_method(zip::CompressionMethod::Stored)
            .with_alignment(64)
            .large_file(bytes.len() >= u32::MAX as usize);
        archive.start_file(format!("archive/{name}"), options).map_err(Error::other)?;
        Ok(archive.write_all(bytes)?)
    };
    add("data.pkl", &pickle.0)?;
    add("byteorder", b"little")?;
    for (entry, tensor) in tensors.values().enumerate() {
        add(&format!("data/{entry}"), &tensor.to_bytes()?)?;
    }
    add("version", b"3\n")?;
    files::write_atomically(path, archive.finish().map_err(Error::other)?.get_ref())
}
