//! What decides how a machine rounds: its processor, the instruction sets that torch's libraries
//! use on it, and the versions of torch and isotrain.

use std::io::{BufRead, BufReader};
use std::sync::LazyLock;

use isotrain_comm::{Group, Relaunch};
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::agreement::{Description, MISSING, differences, exchange};

/// Each library, and the variables that limit its instruction set. The first that is set counts.
const LIBRARIES: [(&str, &[&str]); 3] = [
    ("ATen", &["ATEN_CPU_CAPABILITY"]),
    ("oneDNN", &["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"]),
    ("MKL", &["MKL_ENABLE_INSTRUCTIONS"]),
];

/// x86's instruction sets from the narrowest on: Linux's flag, and each library's name.
const SETS: [(&str, [&str; 3]); 9] = [
    ("sse2", ["default", "SSE41", "SSE4_2"]),
    ("avx", ["default", "AVX", "AVX"]),
    ("avx2", ["avx2", "AVX2", "AVX2"]),
    ("avx_vnni", ["avx2", "AVX2_VNNI", "AVX2_E1"]),
    ("avx512bw", ["avx512", "AVX512_CORE", "AVX512"]),
    ("avx512_vnni", ["avx512", "AVX512_CORE_VNNI", "AVX512_E1"]),
    ("avx512_bf16", ["avx512", "AVX512_CORE_BF16", "AVX512_E3"]),
    ("amx_bf16", ["avx512", "AVX512_CORE_AMX", "AVX512_E4"]),
    ("amx_fp16", ["avx512", "AVX512_CORE_AMX_FP16", "AVX512_E5"]),
];

/// These change the libraries' kernels too, and count as they are.
const OTHER_VARIABLES: [&str; 6] = [
    "MKL_CBWR",
    "MKL_DEBUG_CPU_TYPE",
    "ONEDNN_CPU_ISA_HINTS",
    "ONEDNN_DEFAULT_FPMATH_MODE",
    "DNNL_CPU_ISA_HINTS",
    "DNNL_DEFAULT_FPMATH_MODE",
];

/// A variable and its value, or `None` to remove it.
pub type Variable = (&'static str, Option<String>);

/// One host of a job.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub(crate) host: String,
    /// Machines that agree in all of these round alike.
    pub(crate) rounding: Description,
}

impl Machine {
    pub(crate) fn here(host: &str, torch_version: &str) -> Self {
        let mut rounding = Processor::here().rounding(&variable);
        // A tag such as `+cpu` is known only to Python, and says nothing of the CPU's kernels.
        let torch = torch_version.split('+').next().unwrap_or_default();
        rounding.insert("torch".into(), torch.into());
        rounding.insert("isotrain".into(), env!("CARGO_PKG_VERSION").into());
        Self { host: host.into(), rounding }
    }

    /// For each thing that differs, a line from its name, its value here and its value on `other`.
    pub(crate) fn list_differences(
        &self,
        other: &Self,
        line: impl Fn(&str, &str, &str) -> String,
    ) -> Vec<String> {
        let word = |value| if value == MISSING { "not set" } else { value };
        let unlike = differences(&self.rounding, &other.rounding).into_iter();
        unlike.map(|(name, own, theirs)| line(name, word(own), word(theirs))).collect()
    }

    /// The same for a run that has moved from this machine to another.
    pub(crate) fn list_changes(&self, now: &Self) -> Vec<String> {
        self.list_differences(now, |name, before, now| {
            format!("{name} was {before}, and is now {now}")
        })
    }

    /// Has the ranks started again with this machine's instruction sets, if that changes any and
    /// leaves all hosts alike. Otherwise it returns. Every rank must call it.
    pub(crate) fn relaunch_to_match(&self, group: &Group) -> Result<()> {
        let changes = self.variables_to_match();
        let changed = |name: &str| match changes.iter().find(|(own, _)| *own == name) {
            Some((_, value)) => value.clone(),
            None => variable(name),
        };
        let rounding = Processor::here().rounding(&changed);
        let sets = LIBRARIES.map(|(library, _)| rounding.get(library).cloned());
        let ranks = exchange(group, &(sets, changes.is_empty()))?;
        let are_alike = ranks.iter().all(|(sets, _)| *sets == ranks[0].0);
        if !are_alike || ranks.iter().all(|(_, is_unchanged)| *is_unchanged) {
            return Ok(());
        }
        relaunch(group, "ISOTRAIN_MATCHES_RUN", &changes, "to round as the run has so far")
    }

    /// The same for the instruction sets that all of the job's `machines` have.
    pub(crate) fn relaunch_to_share(machines: &[Self], group: &Group) -> Result<()> {
        match &Self::variables_to_share(machines)[..] {
            [] => Ok(()),
            limits => {
                relaunch(group, "ISOTRAIN_MATCHES_HOSTS", limits, "so that all hosts round alike")
            }
        }
    }

    /// What gives a new process on this host that machine's instruction sets, as far as it can.
    pub fn variables_to_match(&self) -> Vec<Variable> {
        Processor::here().variables_for(&self.rounding, &variable)
    }

    /// What limits all of `machines` to the instruction sets that they share.
    pub(crate) fn variables_to_share(machines: &[Self]) -> Vec<Variable> {
        let narrowest = |(index, (library, variables)): (usize, (&str, &[&'static str]))| {
            let sets = machines.iter().map(|own| place_of(own.rounding.get(library)?, index));
            let sets = sets.collect::<Option<Vec<_>>>()?;
            let least = *sets.iter().min().filter(|least| Some(*least) != sets.iter().max())?;
            Some((variables[0], Some(SETS[least].1[index].to_owned())))
        };
        LIBRARIES.into_iter().enumerate().filter_map(narrowest).collect()
    }
}

fn relaunch(group: &Group, marker: &str, variables: &[Variable], purpose: &str) -> Result<()> {
    let with = if variables.is_empty() {
        String::new()
    } else {
        format!(" with {}", spell_variables(variables))
    };
    let request = Relaunch {
        marker: marker.into(),
        variables: variables.iter().map(|(name, value)| ((*name).into(), value.clone())).collect(),
        message: format!("starting again{with}, {purpose}"),
    };
    Ok(request.ask(group)?)
}

/// Reads like `A=1, B unset`.
pub fn spell_variables(variables: &[Variable]) -> String {
    let spell = |(name, value): &Variable| match value {
        Some(value) => format!("{name}={value}"),
        None => format!("{name} unset"),
    };
    Vec::from_iter(variables.iter().map(spell)).join(", ")
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// The narrowest of the [`SETS`] that has this name in a library.
fn place_of(name: &str, library: usize) -> Option<usize> {
    SETS.iter().position(|(_, names)| names[library].eq_ignore_ascii_case(name))
}

/// Whether this host's processor is one of AMD's.
pub fn is_amd() -> bool {
    static IS_AMD: LazyLock<bool> = LazyLock::new(|| Processor::here().vendor == "AuthenticAMD");
    *IS_AMD
}

struct Processor {
    vendor: String,
    model: String,
    /// The place of its widest among the [`SETS`], if it is an x86.
    widest: Option<usize>,
}

impl Processor {
    fn here() -> Self {
        // Only the first core's lines, since the others take long to read on a large host.
        let file = std::fs::File::open("/proc/cpuinfo").into_iter();
        let lines =
            file.flat_map(|file| BufReader::new(file).lines().map_while(std::io::Result::ok));
        Self::parse(&Vec::from_iter(lines.take_while(|line| !line.is_empty())).join("\n"))
    }

    fn parse(cpuinfo: &str) -> Self {
        let field = |names: [&str; 2]| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            let found = fields.find(|(name, _)| names.contains(&name.trim()));
            found.map_or(std::env::consts::ARCH, |(_, value)| value.trim())
        };
        let flags = Vec::from_iter(field(["flags", "Features"]).split(' '));
        Self {
            vendor: field(["vendor_id", "CPU implementer"]).into(),
            model: field(["model name", "CPU part"]).into(),
            widest: SETS.iter().rposition(|(flag, _)| flags.contains(flag)),
        }
    }

    /// The set that a library uses, if it is limited to the one named.
    fn set_used(&self, library: usize, limit: Option<&str>) -> String {
        let widest = self.widest.map_or("default", |widest| SETS[widest].1[library]);
        let is_open =
            |limit: &str| library == 1 && matches!(&*limit.to_uppercase(), "ALL" | "DEFAULT");
        match limit.filter(|limit| !is_open(limit)).map(|limit| (limit, place_of(limit, library))) {
            Some((_, Some(place))) if Some(place) <= self.widest => SETS[place].1[library].into(),
            Some((unknown, None)) => unknown.into(),
            _ => widest.into(),
        }
    }

    fn rounding(&self, variable: &dyn Fn(&str) -> Option<String>) -> Description {
        // isotrain's own kernels give the same bits at any width, and need AVX2 or NEON.
        let has_kernels = self.widest.is_none_or(|widest| Some(widest) >= place_of("avx2", 0));
        let mut rounding = Description::from([
            ("vendor".into(), self.vendor.clone()),
            ("processor".into(), self.model.clone()),
            ("isotrain's kernels".into(), if has_kernels { "vector" } else { "none" }.into()),
        ]);
        for (index, (library, variables)) in LIBRARIES.into_iter().enumerate() {
            let limit = variables.iter().find_map(|name| variable(name));
            rounding.insert(library.into(), self.set_used(index, limit.as_deref()));
        }
        rounding.extend(
            OTHER_VARIABLES.iter().filter_map(|&name| Some((name.into(), variable(name)?))),
        );
        rounding
    }

    fn variables_for(
        &self,
        wanted: &Description,
        variable: &dyn Fn(&str) -> Option<String>,
    ) -> Vec<Variable> {
        let (own, mut changes) = (self.rounding(variable), Vec::new());
        // MKL has other kernels for each vendor, whatever the instruction set.
        if wanted.get("vendor") != Some(&self.vendor) {
            return changes;
        }
        for (index, (library, variables)) in LIBRARIES.into_iter().enumerate() {
            match wanted.get(library).filter(|set| **set != own[library]) {
                Some(set) if *set == self.set_used(index, None) => {
                    let given = variables.iter().filter(|name| variable(name).is_some());
                    changes.extend(given.map(|&name| (name, None)));
                }
                Some(set) if *set == self.set_used(index, Some(set)) && is_word(set) => {
                    changes.push((variables[0], Some(set.clone())));
                }
                _ => {}
            }
        }
        let others = OTHER_VARIABLES.iter().map(|&name| (name, wanted.get(name).cloned()));
        let unlike = others.filter(|(name, value)| own.get(*name) != value.as_ref());
        changes.extend(unlike.filter(|(_, value)| value.as_deref().is_none_or(is_word)));
        changes
    }
}

/// Any other value is from a damaged record, and a variable might not be able to hold it.
fn is_word(value: &str) -> bool {
    !value.is_empty() && value.bytes().all(|letter| letter.is_ascii_graphic())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn intel(flags: &str) -> Processor {
        Processor::parse(&format!("vendor_id\t: GenuineIntel\nmodel name\t: X\nflags\t\t: {flags}"))
    }

    fn given(pairs: &[(&str, &str)]) -> impl Fn(&str) -> Option<String> {
        |name| pairs.iter().find(|(own, _)| *own == name).map(|(_, value)| (*value).into())
    }

    fn sets(rounding: &Description) -> [&str; 3] {
        LIBRARIES.map(|(library, _)| rounding[library].as_str())
    }

    const WIDE: &str = "sse2 avx avx2 avx512bw avx512_vnni";

    #[test]
    fn a_library_uses_the_widest_set_that_the_processor_and_its_variable_allow() {
        let used = |flags, pairs| sets(&intel(flags).rounding(&given(pairs))).map(String::from);
        assert_eq!(used(WIDE, &[]), ["avx512", "AVX512_CORE_VNNI", "AVX512_E1"]);
        let limits = [("ATEN_CPU_CAPABILITY", "avx2"), ("DNNL_MAX_CPU_ISA", "avx512_core")];
        assert_eq!(used(WIDE, &limits), ["avx2", "AVX512_CORE", "AVX512_E1"]);
        assert_eq!(used("sse2 avx avx2", &limits), ["avx2", "AVX2", "AVX2"]);
        assert_eq!(
            used("sse2 avx avx2", &[("ONEDNN_MAX_CPU_ISA", "ALL")]),
            ["avx2", "AVX2", "AVX2"]
        );
        let arm =
            Processor::parse("Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU part\t: 0xd40");
        assert_eq!(sets(&arm.rounding(&given(&[]))), ["default"; 3]);
        assert_eq!((&*arm.vendor, &*arm.model), ("0x41", "0xd40"));
    }

    #[test]
    fn a_wider_processor_is_limited_to_a_record_and_a_narrower_one_cannot_be() {
        let (wide, narrow, none) = (intel(WIDE), intel("sse2 avx avx2"), given(&[]));
        let changes = wide.variables_for(&narrow.rounding(&none), &none);
        let limits =
            "ATEN_CPU_CAPABILITY=avx2, ONEDNN_MAX_CPU_ISA=AVX2, MKL_ENABLE_INSTRUCTIONS=AVX2";
        assert_eq!(spell_variables(&changes), limits);
        assert_eq!(narrow.variables_for(&wide.rounding(&none), &none), []);

        let set = given(&[("ONEDNN_MAX_CPU_ISA", "AVX2"), ("MKL_CBWR", "COMPATIBLE")]);
        let changes = wide.variables_for(&wide.rounding(&none), &set);
        assert_eq!(changes, [("ONEDNN_MAX_CPU_ISA", None), ("MKL_CBWR", None)]);

        let amd = Processor { vendor: "AuthenticAMD".into(), ..intel(WIDE) };
        assert_eq!(amd.variables_for(&narrow.rounding(&none), &none), []);

        let hosts =
            [wide, narrow].map(|own| Machine { host: "h".into(), rounding: own.rounding(&none) });
        assert_eq!(spell_variables(&Machine::variables_to_share(&hosts)), limits);
    }
}
