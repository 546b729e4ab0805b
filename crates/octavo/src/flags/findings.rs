//! What start-up has to say about the user's settings, gathered so that all of it is said at once.

use anyhow::{Result, ensure};

#[derive(Default)]
pub(crate) struct Findings {
    pub(crate) notes: Vec<String>,
    /// Any of these stops the command.
    pub(crate) problems: Vec<String>,
}

impl Findings {
    /// Gives the result's value, or records its error as a problem.
    pub(crate) fn keep<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|error| self.problems.push(format!("{error:#}"))).ok()
    }

    fn log_notes(&self) {
        self.notes.iter().for_each(|note| tracing::warn!("{note}"));
    }

    /// Logs the notes. If there are problems, it logs each and ends the process as clap does for a wrong flag.
    pub(crate) fn log_or_exit(self) {
        self.log_notes();
        if !self.problems.is_empty() {
            self.problems.iter().for_each(|problem| crate::logging::fatal(problem));
            crate::exit(2);
        }
    }

    /// Runs `read`, logs its notes, and turns its problems into one error.
    pub(crate) fn heed<T>(read: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let mut findings = Self::default();
        let value = read(&mut findings);
        findings.log_notes();
        ensure!(findings.problems.is_empty(), findings.problems.join("; "));
        Ok(value)
    }
}
