use proptest::prelude::*;

use super::{deepseek, mixtral};
use crate::dialect::Thinking;
use crate::{BudgetStep, Delta, ReaderOptions, ReasoningBudget, ReplyLayout, ReplyReader};

/// The first model has a token for each tag, and the second spells them out.
#[test]
fn the_parser_sees_the_reasoning_closed_at_the_budget_however_tags_are_spelled() {
    let tokenizers = [deepseek().tokenizer, mixtral().tokenizer];
    let pieces =
        prop::collection::vec(prop::sample::select(&["<think>", "</think>", "</th", "ink>", "<th", "1", "2"]), 0..8);
    proptest!(ProptestConfig::with_cases(300), |(model in 0..2usize, opened: bool, limit in 0..12usize, pieces in pieces)| {
        let tokenizer = &tokenizers[model];
        let layout = ReplyLayout { thinking: if opened { Thinking::Already } else { Thinking::Maybe }, ..Default::default() };
        let mut budget = ReasoningBudget::new(tokenizer.clone(), layout, limit).unwrap();
        let mut reader = ReplyReader::new(tokenizer.clone(), ReaderOptions { layout, ..Default::default() });
        let text = pieces.iter().copied().chain(["3"; 40]).chain(["4"]);
        let mut wishes = text.flat_map(|piece| tokenizer.spell(piece)).peekable();
        let (mut deltas, mut forced) = (Vec::new(), 0);
        while wishes.peek().is_some() {
            let tokens = match budget.step() {
                BudgetStep::Free(count) => wishes.by_ref().take(count).collect(),
                BudgetStep::Forced(token) => {
                    prop_assert!(forced > 0 || reader.reasoning_tokens() >= limit);
                    forced += 1;
                    vec![token]
                }
            };
            for token in tokens {
                budget.accept(token);
                reader.push(token, &mut deltas);
            }
        }
        prop_assert!(matches!(deltas.last(), Some(Delta::Content(text)) if text.ends_with('4')), "{deltas:?}");
        prop_assert!(reader.reasoning_tokens() <= usize::from(!opened) + limit + forced);
        prop_assert!(!deltas.iter().any(|delta| forced > 0 && matches!(delta, Delta::Reasoning(text) if text.contains("</think>"))));
    });
}

#[test]
fn a_budget_asks_nothing_until_it_is_spent() {
    let tokenizer = deepseek().tokenizer;
    let layout = ReplyLayout { thinking: Thinking::Already, ..Default::default() };
    let mut budget = ReasoningBudget::new(tokenizer.clone(), layout, 1000).unwrap();
    assert_eq!(budget.step(), BudgetStep::Free(1000));
    budget.accept(tokenizer.id_of("</think>").unwrap());
    assert_eq!(budget.step(), BudgetStep::Free(usize::MAX));
    assert!(ReasoningBudget::new(tokenizer, ReplyLayout::default(), 0).is_none());
}
