//! Lets a GPU run another card's plan, so that the plan can be checked where that card is not at hand.

use octavo_resolver::Card;

use crate::error::{Error, Result};

const VARIABLE: &str = "OCTAVO_PLAN_FOR";

/// The card to plan for: the real one, unless the variable names another.
pub(super) fn card_to_plan_for(real: Card) -> Result<Card> {
    let Some(name) = std::env::var_os(VARIABLE).filter(|name| !name.is_empty()) else { return Ok(real) };
    let name = name.to_string_lossy();
    let known = || format!("it is not one of {}", Vec::from_iter(Card::names()).join(", "));
    let card = Card::named(&name).ok_or_else(known).and_then(|other| real.standing_in_for(&other));
    card.map_err(|reason| Error::Setup(format!("{VARIABLE} is {name:?}, but {reason}; change or unset it")))
}
