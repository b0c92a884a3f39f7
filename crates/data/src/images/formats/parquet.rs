//! Parquet files with images in a column, as Hugging Face's `datasets` writes them.
//!
//! Parquet compresses hundreds of images as one page, so reading them in a random order would
//! decompress each page hundreds of times an epoch. They are `unpacked` once instead.

use std::collections::HashSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use isotrain_comm::catch_panic;
use parquet::basic::{ConvertedType, Type};
use parquet::column::reader::get_typed_column_reader;
use parquet::data_type::{BoolType, ByteArrayType, DataType, Int32Type, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::schema::types::ColumnDescPtr;
use serde_json::Value;

use super::archives::Archives;
use super::catalog::Catalog;
use super::labels::{Labels, class_name};
use super::{LabelKind, Origin, ReadContext, SourceOptions, columns, unpacked};
use crate::regular_file::open_regular;
use crate::{Error, Result};

struct Table<'a> {
    path: &'a Path,
    reader: SerializedFileReader<File>,
}

fn damaged(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::file(
        path,
        format!("this Parquet file is truncated, damaged or of a kind that is not read ({error})"),
    )
}

impl<'a> Table<'a> {
    fn open(path: &'a Path) -> Result<Self> {
        let (file, _) = open_regular(path).map_err(|error| Error::file(path, error))?;
        let mut start = [0; 23];
        if file.read_exact_at(&mut start, 0).is_ok() && start == *b"version https://git-lfs" {
            return Err(Error::file(path, "this is a Git LFS pointer: run `git lfs pull`"));
        }
        let reader = SerializedFileReader::new(file).map_err(|error| damaged(path, error))?;
        Ok(Self { path, reader })
    }

    fn columns(&self) -> &[ColumnDescPtr] {
        self.reader.metadata().file_metadata().schema_descr().columns()
    }

    /// Calls `visit` with each row's value in a column that is not a list.
    fn each<T: DataType>(
        &self,
        column: usize,
        mut visit: impl FnMut(Option<&T::T>) -> Result<()>,
    ) -> Result<()> {
        let damaged = |error: ParquetError| damaged(self.path, error);
        let (mut levels, mut values) = (Vec::new(), Vec::new());
        for group in 0..self.reader.num_row_groups() {
            let reader =
                self.reader.get_row_group(group).map_err(damaged)?.get_column_reader(column);
            let mut reader = get_typed_column_reader::<T>(reader.map_err(damaged)?);
            while reader.read_records(1, Some(&mut levels), None, &mut values).map_err(damaged)?.0
                > 0
            {
                visit(values.first())?;
                levels.clear();
                values.clear();
            }
        }
        Ok(())
    }

    fn image_column(&self) -> Result<usize> {
        let holds_bytes = |column: &ColumnDescPtr| {
            column.physical_type() == Type::BYTE_ARRAY
                && column.converted_type() == ConvertedType::NONE
                && column.max_rep_level() == 0
        };
        let (found, names): (Vec<_>, Vec<_>) = (self.columns().iter().enumerate())
            .filter(|(_, column)| holds_bytes(column))
            .map(|(at, column)| (at, column.path().parts()[0].as_str()))
            .unzip();
        match (&found[..], columns::path(&names)) {
            ([], _) => Err(Error::file(self.path, "it has no column with the bytes of images")),
            ([only], _) => Ok(*only),
            (_, Some(usual)) => Ok(found[usual]),
            _ => Err(Error::file(self.path, format!("any of {names:?} could be the images"))),
        }
    }

    /// The names of a `ClassLabel` column, which `datasets` keeps in the file's metadata.
    fn class_names(&self, column: &str) -> Option<Vec<String>> {
        let entries = self.reader.metadata().file_metadata().key_value_metadata()?;
        let entry = entries.iter().find(|entry| entry.key == "huggingface")?;
        let mut described: Value = serde_json::from_str(entry.value.as_ref()?).ok()?;
        let names = described.pointer_mut("/info/features")?.get_mut(column)?.get_mut("names")?;
        serde_json::from_value(names.take()).ok()
    }

    fn check_one_split(&self, column: usize) -> Result<()> {
        if self.columns()[column].physical_type() != Type::BYTE_ARRAY {
            return Ok(());
        }
        let mut first = None;
        self.each::<ByteArrayType>(column, |cell| {
            let split = cell.and_then(|cell| columns::split_in("", cell.as_utf8().ok()?).ok());
            match split.is_some_and(|split| *first.get_or_insert(split) != split) {
                true => Err(Error::file(
                    self.path,
                    "it has rows of several splits: save a file for each",
                )),
                false => Ok(()),
            }
        })
    }

    /// Returns their column, and whether the file names its classes, and so decides their order.
    fn read_labels(
        &self,
        labels: &mut Option<Labels>,
        options: &SourceOptions,
    ) -> Result<(String, bool)> {
        let is_plain = |column: &ColumnDescPtr| {
            let is_bytes = column.physical_type() == Type::BYTE_ARRAY
                && column.converted_type() != ConvertedType::UTF8;
            column.path().parts().len() == 1 && column.max_rep_level() == 0 && !is_bytes
        };
        // A list or a struct counts once, under its own name.
        let mut seen = HashSet::from([&*self.columns()[self.image_column()?].path().parts()[0]]);
        let outer_names = self.columns().iter().map(|column| &*column.path().parts()[0]);
        let names: Vec<_> =
            outer_names.map(|name| if seen.insert(name) { name } else { "" }).collect();
        if let Some(at) = columns::split(&names).filter(|&at| is_plain(&self.columns()[at])) {
            self.check_one_split(at)?;
        }
        let (column, kind) = columns::label(&names, None, options)
            .map_err(|problem| Error::file(self.path, problem))?;
        let labels = labels.get_or_insert_with(|| Labels::new(kind));
        let classes = self.class_names(names[column]);
        for name in classes.iter().flatten().filter(|_| kind == LabelKind::Classes) {
            labels.declare(&class_name(name));
        }
        let first = labels.len();
        let mut add = |label: Option<String>| {
            let row = labels.len() - first;
            let label = match (&classes, label) {
                (_, None) => Err("the label is missing".into()),
                (None, Some(label)) => Ok(label),
                // Test splits have -1.
                (Some(classes), Some(number)) => (number.parse().ok())
                    .and_then(|class: usize| classes.get(class).cloned())
                    .ok_or_else(|| format!("the label is {number}, which is no class")),
            };
            (label.and_then(|label| labels.push(&label)))
                .map_err(|problem| Error::file(self.path, format!("row {row}: {problem}")))
        };
        let wrong_type = || {
            Err(Error::file(
                self.path,
                format!(
                    "`{}` must be one whole number or text a row: multi-label data, boxes and masks are not read",
                    names[column]
                ),
            ))
        };
        match self.columns()[column].physical_type() {
            _ if !is_plain(&self.columns()[column]) => wrong_type(),
            Type::INT64 => self.each::<Int64Type>(column, |label| add(label.map(i64::to_string))),
            Type::INT32 => self.each::<Int32Type>(column, |label| add(label.map(i32::to_string))),
            Type::BOOLEAN => self.each::<BoolType>(column, |label| add(label.map(bool::to_string))),
            Type::BYTE_ARRAY => self.each::<ByteArrayType>(column, |label| {
                add(label.map(|label| String::from_utf8_lossy(label.data()).into()))
            }),
            _ => wrong_type(),
        }?;
        Ok((names[column].into(), classes.is_some()))
    }

    fn read_images(&self, count: usize, store: &mut Archives) -> Result<()> {
        let column = self.image_column()?;
        let copy = unpacked::open(self.path, count, |put| {
            self.each::<ByteArrayType>(column, |image| put(image.map_or(&[], |image| image.data())))
        })?;
        if count > 0 && copy.ends.last() == Some(&0) {
            return Err(Error::file(
                self.path,
                "it holds the paths of its images, not their bytes",
            ));
        }
        store.begin(self.path, &copy.path);
        let starts = std::iter::once(&0).chain(&copy.ends);
        starts.zip(&copy.ends).for_each(|(start, end)| store.push(*start, end - start));
        Ok(())
    }
}

pub(super) fn read(files: &[PathBuf], context: &mut ReadContext) -> Result<Catalog> {
    let (mut store, mut labels, mut is_ordered) = (Archives::default(), None, true);
    let mut label_column = None;
    for path in files {
        let read = || {
            let count = |labels: &Option<Labels>| labels.as_ref().map_or(0, Labels::len);
            let (table, before) = (Table::open(path)?, count(&labels));
            let (column, names_classes) = table.read_labels(&mut labels, context.options)?;
            is_ordered &= names_classes;
            label_column = Some(column);
            table.read_images(count(&labels) - before, &mut store)
        };
        catch_panic(read).unwrap_or_else(|panic| Err(damaged(path, panic)))?;
    }
    let mut labels = labels.unwrap_or(Labels::new(LabelKind::Classes));
    if !is_ordered {
        labels.sort();
    }
    Ok(Catalog {
        origin: Origin { label_column, ..Origin::default() },
        ..Catalog::new(store, labels)
    })
}
