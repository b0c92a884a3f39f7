use std::process::Command;

use crate::job::isotrain;

#[test]
fn bash_completes_commands_and_flags() {
    let script = isotrain().args(["completions", "bash"]).output().unwrap().stdout;
    let complete = |words: &str| {
        let ask = "COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); \
            _isotrain isotrain ${COMP_WORDS[-1]} ${COMP_WORDS[-2]}; echo ${COMPREPLY[@]}";
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("ask.bash");
        std::fs::write(
            &file,
            [&script, format!("COMP_WORDS=({words}); {ask}").as_bytes()].concat(),
        )
        .unwrap();
        String::from_utf8(Command::new("bash").arg(file).output().unwrap().stdout).unwrap()
    };
    assert_eq!(complete("isotrain doc"), "doctor\n");
    assert_eq!(complete("isotrain train --np"), "--nproc\n");
    assert_eq!(complete("isotrain train fi"), "finetune\n");
    assert_eq!(complete("isotrain train finetune --set data.ro"), "data.root\n");
    assert_eq!(complete("isotrain eval run --weights b"), "best\n");
}
