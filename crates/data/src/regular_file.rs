use std::fs::File;
use std::io;
use std::path::Path;

/// Opens a file, unless it is a named pipe or the like, on which a read could wait for ever.
pub(crate) fn open_regular(path: &Path) -> io::Result<(File, u64)> {
    match path.metadata()? {
        found if found.is_file() => Ok((File::open(path)?, found.len())),
        _ => Err(io::Error::new(io::ErrorKind::InvalidInput, "this is not a regular file")),
    }
}
