use std::path::PathBuf;

/// The variable that moves the [`cache_folder`].
pub const CACHE_FOLDER_VARIABLE: &str = "ISOTRAIN_CACHE_DIR";

/// Where isotrain keeps files that it can make again: `~/.cache/isotrain`, unless that is moved.
pub fn cache_folder() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
    let users =
        || variable("XDG_CACHE_HOME").or(std::env::home_dir().map(|home| home.join(".cache")));
    let folder = variable(CACHE_FOLDER_VARIABLE).or_else(|| Some(users()?.join("isotrain")));
    folder.unwrap_or(".isotrain-cache".into())
}
