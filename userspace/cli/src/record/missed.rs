//! Says which ranks a launcher ran out of a recording's reach, and how to record them.

use std::path::Path;

use weft_cluster::Missed;

const LAUNCHERS: [&str; 6] = ["srun", "mpirun", "mpiexec", "orterun", "prterun", "aprun"];
const WRAPPER: &str = "weft record -o trace/ --";

/// The note for a recording of `command`, unless all that it did elsewhere may have had nothing to do with ranks.
pub fn note(missed: &Missed, command: &[String]) -> Option<String> {
    let launcher = command.iter().position(|word| {
        let name = word.rsplit('/').next().unwrap_or(word);
        LAUNCHERS.contains(&name.split('.').next().unwrap_or(name))
    });
    let what = match missed.ranks.len() {
        0 => launcher
            .map(|_| "no rank was recorded: the launcher started them out of weft's reach".to_owned())?,
        count => format!(
            "missed {} of {}: {} ran on another node, or never started",
            list(&missed.ranks),
            missed.size,
            if count == 1 { "it" } else { "they" }
        ),
    };
    Some(match launcher.and_then(|at| wrapped(command, at, missed.program.as_deref())) {
        Some(line) => format!("{what}.\nTo record every node, put weft after the launcher:\n  {line}"),
        None => {
            format!("{what}.\nTo record every node, put `{WRAPPER}` between the launcher and the program.")
        }
    })
}

fn list(ranks: &[u32]) -> String {
    const MOST_RUNS: usize = 16;
    let spell = |run: &[u32]| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    };
    let mut runs = ranks.chunk_by(|a, b| a + 1 == *b);
    let shown: Vec<_> = runs.by_ref().take(MOST_RUNS).map(spell).collect();
    let more = if runs.next().is_some() { format!(",... ({} in all)", ranks.len()) } else { String::new() };
    format!("{} {}{more}", if ranks.len() == 1 { "rank" } else { "ranks" }, shown.join(","))
}

/// `command` with weft before each of its programs, if they can be told from the launcher's options.
fn wrapped(command: &[String], launcher: usize, seen: Option<&str>) -> Option<String> {
    let name = |word| Path::new(word).file_name();
    let is_program = |part: &[String], at: usize| {
        let may_be_a_value = at > 0 && part[at - 1].starts_with('-') && !part[at - 1].contains('=');
        let exists = weft_record::launch::check_program(&[part[at].clone().into()]).is_ok();
        exists && (!may_be_a_value || part[at].starts_with("./"))
    };
    let mut words: Vec<_> = command[..=launcher].iter().map(|word| quote(word)).collect();
    for part in command[launcher + 1..].split_inclusive(|word| word == ":") {
        let was_seen = |at: usize| seen.is_some_and(|seen| name(seen) == name(&part[at]));
        let program = (0..part.len()).find(|&at| was_seen(at) || is_program(part, at))?;
        let mut part: Vec<_> = part.iter().map(|word| quote(word)).collect();
        part.insert(program, WRAPPER.into());
        words.extend(part);
    }
    Some(words.join(" "))
}

fn quote(word: &str) -> String {
    let is_plain =
        !word.is_empty() && word.chars().all(|it| it.is_alphanumeric() || "-_./:=,+@%".contains(it));
    if is_plain { word.into() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn wrap(line: &str, seen: Option<&str>) -> Option<String> {
        let command: Vec<_> = line.split(' ').map(String::from).collect();
        wrapped(&command, 0, seen).map(|line| line.replace(WRAPPER, "WEFT"))
    }

    #[test]
    fn weft_goes_before_each_program_and_not_before_an_options_value() {
        assert_eq!(
            wrap("mpirun --launcher sh -n 4 env it's", None).unwrap(),
            r"mpirun --launcher sh -n 4 WEFT env 'it'\''s'"
        );
        assert_eq!(wrap("mpirun -n 1 sh : -n 3 env", None).unwrap(), "mpirun -n 1 WEFT sh : -n 3 WEFT env");
        assert_eq!(wrap("srun --label app x", Some("/opt/app")).unwrap(), "srun --label WEFT app x");
        assert_eq!(wrap("srun --label sh", None), None);
    }

    #[test]
    fn long_lists_are_cut_with_their_count() {
        assert_eq!(list(&[2, 3, 4, 7]), "ranks 2-4,7");
        assert!(list(&(0..100).step_by(2).collect::<Vec<_>>()).ends_with(",30,... (50 in all)"));
    }
}
