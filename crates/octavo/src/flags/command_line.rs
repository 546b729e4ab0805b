//! Reads the command line of `octavo serve` or `plan` as vLLM's parser would, and finds all of its faults at once.
//!
//! Words become [`GivenFlag`]s, with one spelling each. Those that act go on to clap; `vllm` judges the others.

use std::collections::VecDeque;
use std::path::Path;

use clap::{Args, Command};
use serde_json::Value;

use super::findings::Findings;
use super::{config_file, sglang, vllm};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Arity {
    Switch,
    One,
    Several,
}

/// A flag as it was given.
pub(super) struct GivenFlag {
    /// The long name, with `-` for `_` and no leading dashes.
    pub(super) name: String,
    /// False for `--no-name`.
    pub(super) on: bool,
    pub(super) values: Vec<String>,
}

impl GivenFlag {
    pub(super) fn new(name: &str, on: bool, values: Vec<String>) -> Self {
        let name = name.replace('_', "-");
        let name = sglang::our_name(&name);
        match name.strip_prefix("no-") {
            Some(name) => Self { name: name.into(), on: !on, values },
            None => Self { name: name.into(), on, values },
        }
    }
}

pub(super) fn command<A: Args>() -> Command {
    let mut command = A::augment_args(Command::new("octavo").no_binary_name(true));
    command.build();
    command
}

/// Gives a flag its one spelling, for the commands that clap reads by itself: `-tp` in full, and `-` for `_`.
pub(crate) fn respell(word: String) -> String {
    let (flag, value) = word.split_at(word.find('=').unwrap_or(word.len()));
    if flag.starts_with("--") {
        return flag.replace('_', "-") + value;
    }
    match flag.strip_prefix('-').filter(|short| short.len() > 1).and_then(vllm::long_name) {
        Some(name) => format!("--{name}{value}"),
        None => word,
    }
}

/// The settings that could be read, with the default for each that could not.
pub(crate) fn parse<A: Args>(words: &[String], findings: &mut Findings) -> anyhow::Result<A> {
    let mut reader = FlagReader { command: command::<A>(), flags: Vec::new(), findings };
    reader.read_words(words.iter().map(String::as_str).collect());
    let swallowed = reader.swallowed_model();
    reader.read_config_file();
    if let Some((name, _)) = swallowed.filter(|&(_, is_folder)| is_folder || !reader.names_model()) {
        // The value stays out of the log, since it may be a real key.
        reader.findings.problems.push(format!(
            "the command line names no model, and a value of --{name} looks like one; --{name} takes every word that \
             follows it, so name the model first"
        ));
    }
    let accepted: Vec<_> = std::mem::take(&mut reader.flags).iter().flat_map(|flag| reader.judge(flag)).collect();
    let args = reader.command.try_get_matches_from(accepted).and_then(|matches| A::from_arg_matches(&matches));
    args.map_err(|error| anyhow::Error::msg(one_line(error)))
}

struct FlagReader<'a> {
    command: Command,
    flags: Vec<GivenFlag>,
    findings: &'a mut Findings,
}

impl FlagReader<'_> {
    fn own_flag(&self, name: &str) -> Option<&clap::Arg> {
        let is_named = |arg: &&clap::Arg| {
            arg.get_long() == Some(name) || arg.get_all_aliases().is_some_and(|it| it.contains(&name))
        };
        self.command.get_arguments().find(is_named)
    }

    fn arity(&self, name: &str) -> Option<Arity> {
        let own = self.own_flag(name).and_then(clap::Arg::get_num_args).map(|values| match values.max_values() {
            0 => Arity::Switch,
            1 => Arity::One,
            _ => Arity::Several,
        });
        own.or_else(|| vllm::VllmFlag::named(name).map(|flag| flag.arity))
    }

    fn take(&mut self, name: &str) -> Option<GivenFlag> {
        self.flags.extract_if(.., |flag| flag.name == name).last()
    }

    /// The later of two flags wins.
    fn add(&mut self, flag: GivenFlag) {
        let flags = sglang::our_flags(flag).map_err(anyhow::Error::msg);
        for flag in self.findings.keep(flags).into_iter().flatten() {
            self.take(&flag.name);
            self.flags.push(flag);
        }
    }

    fn read_words(&mut self, mut words: VecDeque<&str>) {
        let is_value = |word: &&str| !word.starts_with('-') || word.parse::<f64>().is_ok();
        while let Some(word) = words.pop_front() {
            if word == "--" {
                continue;
            }
            if is_value(&word) {
                if self.take("model").is_some() {
                    self.findings.problems.push(format!("{word:?} follows no flag, and the model is named already"));
                }
                self.add(GivenFlag::new("model", true, vec![word.into()]));
                continue;
            }
            let (spelling, inline) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
            let (spelling, keys) = spelling.split_once('.').map_or((spelling, None), |(flag, keys)| (flag, Some(keys)));
            let (name, inline) = match (spelling.strip_prefix("--"), spelling.strip_prefix("-O")) {
                (Some(name), _) => (name, inline),
                (_, Some(level)) if !level.is_empty() => ("optimization-level", Some(level)),
                _ => (vllm::long_name(&spelling[1..]).unwrap_or(&spelling[1..]), inline),
            };
            let mut flag = GivenFlag::new(name, true, inline.into_iter().map(String::from).collect());
            let most = match self.arity(&flag.name) {
                _ if inline.is_some() => 0,
                Some(Arity::Switch) => 0,
                Some(Arity::One) => 1,
                Some(Arity::Several) | None => usize::MAX,
            };
            flag.values
                .extend(std::iter::from_fn(|| words.pop_front_if(|word| is_value(word))).take(most).map(String::from));
            if let (Some(keys), [value]) = (keys, flag.values.as_mut_slice()) {
                let earlier = self.take(&flag.name).and_then(|earlier| earlier.values.into_iter().next());
                *value = with_key(earlier.as_deref(), keys, value);
            }
            self.add(flag);
        }
    }

    /// The command line outranks the file.
    fn read_config_file(&mut self) {
        let config = self.flags.iter().find(|flag| flag.name == "config").and_then(|flag| flag.values.first());
        let Some(from_file) = config.and_then(|path| self.findings.keep(config_file::read(Path::new(path)))) else {
            return;
        };
        let from_words = std::mem::take(&mut self.flags);
        from_file.into_iter().chain(from_words).for_each(|flag| self.add(flag));
    }

    fn names_model(&self) -> bool {
        self.flags.iter().any(|flag| flag.name == "model")
    }

    /// In `--api-key SECRET ./model`, the model would become a second valid key, and the default one be served. Gives
    /// a flag that seems to have taken the model so, and whether what it took is a folder.
    fn swallowed_model(&self) -> Option<(String, bool)> {
        let lists = self.flags.iter().filter(|flag| self.arity(&flag.name) == Some(Arity::Several));
        lists.filter(|_| !self.names_model()).find_map(|GivenFlag { name, values, .. }| {
            // `--api-key $KEY ./model` has one value where the variable is empty.
            let is_folder = values.iter().skip(usize::from(name != "api-key")).any(|value| Path::new(value).is_dir());
            let is_id_or_path = values.iter().skip(1).any(|value| value.contains('/'));
            (is_folder || is_id_or_path).then(|| (name.clone(), is_folder))
        })
    }

    /// The words that hand a flag to clap, if it acts and is sound.
    fn judge(&mut self, flag: &GivenFlag) -> Vec<String> {
        let GivenFlag { name, on, values } = flag;
        let problem = match self.arity(name) {
            // Clap would give its help as the problem.
            _ if name == "help" && *on => Some("for help, type --help or -h on the command line".into()),
            None => self.clap_problem(&[format!("--{name}")]),
            Some(Arity::Switch) if !values.is_empty() => {
                Some(format!("--{name} takes no value; --no-{name} turns it off"))
            }
            Some(Arity::One | Arity::Several) if values.is_empty() || !on => Some(format!("--{name} needs a value")),
            Some(_) => None,
        };
        if let Some(problem) = problem {
            self.findings.problems.push(problem);
        } else if let Some(foreign) = vllm::VllmFlag::named(name) {
            match foreign.judge(*on, values) {
                Ok(note) => self.findings.notes.push(note),
                Err(problem) => self.findings.problems.push(problem),
            }
        } else {
            let words = match values.as_slice() {
                [] if *on => vec![format!("--{name}")],
                [] => self.own_flag(&format!("no-{name}")).map(|_| format!("--no-{name}")).into_iter().collect(),
                values => values.iter().map(|value| format!("--{name}={value}")).collect(),
            };
            match self.clap_problem(&words) {
                None => return words,
                Some(problem) => self.findings.problems.push(problem),
            }
        }
        Vec::new()
    }

    fn clap_problem(&mut self, words: &[String]) -> Option<String> {
        self.command.try_get_matches_from_mut(words).err().map(one_line)
    }
}

/// Clap's message on one line, without the usage that it adds.
fn one_line(error: clap::Error) -> String {
    let message = error.to_string();
    let lines = message.lines().take_while(|line| !line.starts_with("Usage:") && !line.starts_with("For more"));
    let useful = lines.map(str::trim).filter(|line| !line.is_empty() && !line.starts_with("tip: to pass"));
    useful.collect::<Vec<_>>().join("; ").trim_start_matches("error: ").to_owned()
}

/// `--flag.a.b value` sets one key of the flag's JSON object. Text that is not JSON stays, for the flag to refuse.
fn with_key(object: Option<&str>, keys: &str, value: &str) -> String {
    let text = object.unwrap_or("{}");
    let Ok(mut object) = serde_json::from_str::<Value>(text) else { return text.into() };
    let place = keys.split('.').fold(&mut object, |place, key| {
        if !place.is_object() {
            *place = Value::Null;
        }
        &mut place[key]
    });
    *place = serde_json::from_str(value).unwrap_or_else(|_| value.into());
    object.to_string()
}

#[cfg(test)]
mod tests {
    use fastrand::Rng;

    use super::*;
    use crate::flags::ServeArgs;

    fn problems(words: &[String]) -> Vec<String> {
        let mut findings = Findings::default();
        parse::<ServeArgs>(words, &mut findings).unwrap();
        findings.problems
    }

    #[test]
    fn a_dotted_key_does_not_hide_broken_json_before_it() {
        let words = ["--hf-overrides", r#"{"a": 5,"#, "--hf-overrides.b", "1"].map(String::from);
        let said = r#"invalid value '{"a": 5,' for '--hf-overrides <JSON>': expected a JSON object"#;
        assert_eq!(problems(&words), [said]);
    }

    #[test]
    fn help_in_another_spelling_is_told_the_right_one() {
        assert_eq!(problems(&["-help".into()]), ["for help, type --help or -h on the command line"]);
    }

    #[test]
    fn any_words_give_settings_and_problems_that_name_a_flag_or_a_word() {
        const TRIALS: usize = 300;
        let command = command::<ServeArgs>();
        let own = command.get_arguments().filter_map(clap::Arg::get_long).filter(|&name| name != "config");
        let names = Vec::from_iter(own.chain(["tp", "ep", "dist-init-addr", "enable-lora", "block-size", "", "é"]));
        let values =
            ["", "0", "1", "-1", "0.5", "1e30", "nan", "4K", "auto", "a:1", "é🙂", "{", "{}", "[1]", "-", "--"];
        let mut rng = Rng::with_seed(1);
        let mut refused = 0;
        for _ in 0..TRIALS {
            let mut line = String::new();
            for _ in 0..rng.usize(1..3) {
                let parts = [&["--", "--", "--", "--no-", "-"], &names[..], &[" ", " ", "=", ".a.b ", ".="], &values];
                line.extend(parts.map(|choices| *rng.choice(choices).unwrap()));
                line.push(' ');
            }
            let problems = problems(&Vec::from_iter(line.split_terminator(' ').map(String::from)));
            let names_its_cause = |problem: &String| problem.contains("--") || problem.contains("follows no flag");
            assert!(problems.iter().all(names_its_cause), "{line}: {problems:?}");
            refused += usize::from(!problems.is_empty());
        }
        assert!((TRIALS / 2..TRIALS * 19 / 20).contains(&refused), "{refused} were refused");
    }
}
