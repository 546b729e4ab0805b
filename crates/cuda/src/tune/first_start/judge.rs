//! Finds a contest's fastest entrant that is right.

use super::contests::{Choice, Contest, Entrant};

/// No more can be measured, and the contest under way has no result.
#[derive(Debug, PartialEq)]
pub(super) struct Stopped;

/// Runs entrants on the card.
pub(super) trait Bench {
    /// A rival must beat the plan's own choice by this factor, which is more than this bench's timings vary.
    const NOISE: f64;

    /// None for an entrant that does not run.
    fn micros(&mut self, entrant: &Entrant) -> Result<Option<f64>, Stopped>;
    fn is_right(&mut self, entrant: &Entrant) -> Result<bool, Stopped>;
}

#[derive(Debug, PartialEq)]
pub(super) struct Winner {
    pub(super) choice: Choice,
    pub(super) micros: f64,
    /// The time of the plan's own choice, if it ran.
    pub(super) planned_micros: Option<f64>,
}

pub(super) struct Judge<B> {
    pub(super) bench: B,
    /// Checking is slow, so a choice is checked only at the first size that it leads. The self-check comes later.
    verdicts: Vec<(Choice, bool)>,
}

impl<B: Bench> Judge<B> {
    pub(super) fn new(bench: B) -> Self {
        Self { bench, verdicts: Vec::new() }
    }

    pub(super) fn winner(&mut self, contest: &Contest) -> Result<Option<Winner>, Stopped> {
        let mut ranking = Vec::new();
        for (index, entrant) in contest.entrants.iter().enumerate() {
            if self.verdict(entrant.choice) != Some(false) {
                match self.bench.micros(entrant)? {
                    Some(micros) => ranking.push((index, micros)),
                    None => self.verdicts.push((entrant.choice, false)),
                }
            }
        }
        let planned_micros = ranking.first().filter(|(index, _)| *index == 0).map(|&(_, micros)| micros);
        let handicapped = |&(index, micros): &(usize, f64)| if index == 0 { micros } else { micros * B::NOISE };
        ranking.sort_by(|a, b| handicapped(a).total_cmp(&handicapped(b)));
        for (index, micros) in ranking {
            let entrant = &contest.entrants[index];
            if self.verdict(entrant.choice).is_none() {
                let verdict = self.bench.is_right(entrant)?;
                self.verdicts.push((entrant.choice, verdict));
            }
            if self.verdict(entrant.choice) == Some(true) {
                return Ok(Some(Winner { choice: entrant.choice, micros, planned_micros }));
            }
        }
        Ok(None)
    }

    fn verdict(&self, choice: Choice) -> Option<bool> {
        self.verdicts.iter().rfind(|(known, _)| *known == choice).map(|&(_, verdict)| verdict)
    }
}

#[cfg(test)]
mod tests {
    use octavo_ops::{Format, Matrix};
    use octavo_resolver::{Backend, GemmConfig, GemmProblem};

    use super::*;

    /// Each entrant's time and whether it is right, and how many runs there is time for.
    struct Scripted(Vec<(Option<f64>, bool)>, usize);

    impl Scripted {
        fn run(&mut self, entrant: &Entrant) -> Result<(Option<f64>, bool), Stopped> {
            self.1 = self.1.checked_sub(1).ok_or(Stopped)?;
            Ok(self.0[(0..).find(|&index| choice(index) == entrant.choice).unwrap()])
        }
    }

    impl Bench for Scripted {
        const NOISE: f64 = 1.03;

        fn micros(&mut self, entrant: &Entrant) -> Result<Option<f64>, Stopped> {
            Ok(self.run(entrant)?.0)
        }

        fn is_right(&mut self, entrant: &Entrant) -> Result<bool, Stopped> {
            Ok(self.run(entrant)?.1)
        }
    }

    fn choice(index: usize) -> Choice {
        let tile = [index, 0, 0, 0, 0].into();
        let problem = GemmProblem::Linear(Matrix::new(1, 128, 128, Format::Bf16));
        Choice::Gemm(problem, GemmConfig { backend: Backend::Cutlass, tile, down_tile: tile })
    }

    fn winner(entrants: &[(Option<f64>, bool)], runs: usize) -> Result<Option<Choice>, Stopped> {
        let entrant = |index| Entrant { choice: choice(index), timed: Vec::new(), checked: Vec::new() };
        let contest = Contest { tokens: 32, entrants: (0..entrants.len()).map(entrant).collect() };
        Ok(Judge::new(Scripted(entrants.into(), runs)).winner(&contest)?.map(|winner| winner.choice))
    }

    #[test]
    fn the_slow_the_wrong_and_the_broken_are_passed_over() {
        let entrants = [(Some(90.0), true), (Some(5.0), false), (None, true), (Some(10.0), true), (Some(11.0), true)];
        assert_eq!(winner(&entrants, 99), Ok(Some(choice(3))));
        assert_eq!(winner(&[(Some(1.0), false), (Some(9.0), true)], 99), Ok(Some(choice(1))));
        assert_eq!(winner(&[(Some(1.0), false), (None, true)], 99), Ok(None));
    }

    #[test]
    fn the_plan_keeps_its_choice_within_the_noise() {
        assert_eq!(winner(&[(Some(10.0), true), (Some(9.9), true)], 99), Ok(Some(choice(0))));
    }

    #[test]
    fn a_leader_that_there_was_no_time_to_check_does_not_win() {
        assert_eq!(winner(&[(Some(10.0), true), (Some(5.0), true)], 2), Err(Stopped));
    }
}
