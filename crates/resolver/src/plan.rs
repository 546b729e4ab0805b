//! What runs each layer at each batch size.

use crate::choice::{Choice, Layer};

#[derive(Clone, Debug)]
pub struct Plan {
    /// For each layer, the choices by the most tokens that they serve, in rising order.
    layers: Vec<(Layer, Vec<(usize, Choice)>)>,
}

impl Plan {
    /// # Panics
    /// If the layer is not one of the program's, or the batch is larger than a step.
    pub fn choice(&self, layer: &Layer, tokens: usize) -> Choice {
        let (_, ranges) = self.layers.iter().find(|(planned, _)| planned == layer).expect("the layer was planned");
        ranges.iter().find(|(max_tokens, _)| tokens <= *max_tokens).expect("the batch fits a step").1
    }
}
