//! Slurm's compressed lists of nodes.

/// The first host of a list such as `rack[1-2]-gpu[08,10-12],login`.
pub(super) fn first_host(list: &str) -> Option<String> {
    let (mut host, mut rest) = (String::new(), list.trim());
    loop {
        let (plain, after) = rest.split_at(rest.find(['[', ',']).unwrap_or(rest.len()));
        host += plain;
        let Some(bracketed) = after.strip_prefix('[') else { break };
        let numbers;
        (numbers, rest) = bracketed.split_once(']')?;
        host += numbers.split([',', '-']).next().filter(|first| !first.is_empty())?;
    }
    (!host.is_empty() && !host.contains(']')).then_some(host)
}

/// True for a command line, as `/proc` has it, that starts a shell with no script and no command.
pub(super) fn is_interactive_shell(command: &str) -> bool {
    const SHELLS: [&str; 10] =
        ["bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh", "fish", "tmux", "screen"];
    let mut words = command.split_terminator('\0');
    let program = words.next().and_then(|path| path.rsplit(['/', '-']).next());
    program.is_some_and(|program| SHELLS.contains(&program))
        && words.all(|word| word.starts_with('-'))
}

#[cfg(test)]
mod tests {
    use super::first_host;

    #[test]
    fn the_first_host_keeps_its_zeros_and_its_suffix() {
        for (list, first) in [
            ("node7", "node7"),
            ("a-1,b[2-3]", "a-1"),
            ("gpu[008-011,014]", "gpu008"),
            ("gpu[3,1],cpu[1-4]", "gpu3"),
            ("rack[1-2]-n[09-10].ib,login", "rack1-n09.ib"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(first));
        }
        for broken in ["", ",a", "gpu[1-4", "gpu[]", "gpu1]"] {
            assert_eq!(first_host(broken), None, "{broken}");
        }
    }
}
