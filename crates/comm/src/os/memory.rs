//! How much memory there is.

use std::path::Path;

/// The bytes that this host's processes may use together, within any control group.
pub fn memory_of_host() -> Option<u64> {
    let read = |path: &Path| std::fs::read_to_string(path).unwrap_or_default();
    let number = |text: &str| text.split_whitespace().find_map(|word| word.parse::<u64>().ok());
    let mut limit = number(&read("/proc/meminfo".as_ref()))?.saturating_mul(1024);
    for group in read("/proc/self/cgroup".as_ref()).lines().filter_map(|line| line.split_once(":/"))
    {
        for folder in Path::new(group.1).ancestors() {
            let root = Path::new("/sys/fs/cgroup");
            let first_version = root.join("memory").join(folder).join("memory.limit_in_bytes");
            let files = [root.join(folder).join("memory.max"), first_version];
            limit = files.iter().filter_map(|file| number(&read(file))).fold(limit, u64::min);
        }
    }
    Some(limit)
}
