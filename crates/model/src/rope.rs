//! RoPE's frequencies, with the two ways of scaling them that published models use: Llama 3's and YaRN.

use std::f64::consts::TAU;

use octavo_checkpoint::Config;
use octavo_ops::Rope;

use crate::Result;

const PARTIAL_FACTOR: &str = "partial_rotary_factor";

pub(crate) struct RopeConfig {
    pub(crate) rope: Rope,
    /// YaRN's factor for all of a head's dimensions, whose square DeepSeek puts in its softmax scale.
    pub(crate) head_gain: f64,
}

impl RopeConfig {
    /// Reads a RoPE that turns all `width` values.
    pub(crate) fn read(config: &Config, width: usize, default_theta: f64) -> Result<Self> {
        places(config)?.iter().try_for_each(|place| place.only(PARTIAL_FACTOR, 1))?;
        Self::of_width(config, width, config.positive("rope_theta", Some(default_theta))?)
    }

    /// DeepSeek-V4's two tables, end to end: a plain one, and the scaled one of the layers that compress. Neither has a gain.
    pub(crate) fn read_plain_and_compressed(config: &Config, width: usize) -> Result<Rope> {
        if config.section("rope_parameters")?.is_some() {
            let problem = "is not read for this model; give `rope_theta`, `compress_rope_theta` and `rope_scaling`";
            return Err(config.error("rope_parameters", problem).into());
        }
        let scaled = Self::of_width(config, width, config.positive("compress_rope_theta", None)?)?;
        let plain =
            Self::new(plain_frequencies(config.positive("rope_theta", Some(1e4))?, width), 1.0, 1.0).finite(config)?;
        Ok(Rope { frequencies: [plain.rope.frequencies, scaled.rope.frequencies].concat(), gain: 1.0 })
    }

    /// Reads a RoPE that turns the first part of each head: a half, unless the config says otherwise.
    pub(crate) fn read_partial(config: &Config, head_dim: usize, default_theta: f64) -> Result<Self> {
        let mut width = config.optional_size("rotary_dim")?;
        for place in places(config)? {
            let Some(factor) = place.optional::<f64>(PARTIAL_FACTOR)? else { continue };
            let implied = (factor * head_dim as f64) as usize;
            if let Some(other) = width.replace(implied).filter(|&other| other != implied) {
                let problem = format!("is {factor}, but another key turns {other} of a head's {head_dim} values");
                return Err(place.error(PARTIAL_FACTOR, problem).into());
            }
        }
        let width = width.unwrap_or(head_dim / 2);
        if !(2..=head_dim).contains(&width) {
            let problem = format!("or `rotary_dim` turns {width} values, but must turn from 2 to a head's {head_dim}");
            return Err(config.error(PARTIAL_FACTOR, problem).into());
        }
        Self::of_width(config, width, config.positive("rope_theta", Some(default_theta))?)
    }

    fn of_width(config: &Config, width: usize, theta: f64) -> Result<Self> {
        Self::read_unchecked(config, width, theta)?.finite(config)
    }

    /// Settings that are each in range can still overflow together, and every logit would then be NaN.
    fn finite(self, config: &Config) -> Result<Self> {
        let context = config.size("max_position_embeddings")? as f32;
        let last_angles = self.rope.frequencies.iter().map(|frequency| frequency * context);
        if !last_angles.chain([self.head_gain.powi(2) as f32]).all(f32::is_finite) {
            let problem = "and RoPE's scaling give an angle or a gain that is not finite; restore the model's own";
            return Err(config.error("rope_theta", problem).into());
        }
        Ok(self)
    }

    fn read_unchecked(config: &Config, width: usize, mut theta: f64) -> Result<Self> {
        if !width.is_multiple_of(2) {
            return Err(config.error("head_dim", format!("comes to {width}, but rotation needs pairs")).into());
        }
        let scaling = config.section("rope_scaling")?;
        let parameters = config.section("rope_parameters")?;
        for section in parameters.iter().chain(&scaling) {
            theta = section.positive("rope_theta", Some(theta))?;
        }
        let plain = plain_frequencies(theta, width);
        let Some(section) = scaling.or(parameters) else { return Ok(Self::new(plain, 1.0, 1.0)) };

        let key = if section.optional::<String>("rope_type")?.is_some() { "rope_type" } else { "type" };
        let kind: Option<String> = section.optional(key)?;
        match kind.as_deref() {
            Some("llama3") => llama3(&section, &plain),
            Some("yarn") => yarn(&section, &plain, theta, config.size("max_position_embeddings")?),
            None if section.optional::<f64>("factor")?.is_some() => {
                Err(section.error("rope_type", "is missing").into())
            }
            Some("default") | None => Ok(Self::new(plain, 1.0, 1.0)),
            Some(other) => {
                Err(section.error(key, format!("is {other:?}, but only default, llama3 and yarn are served")).into())
            }
        }
    }

    fn new(frequencies: impl IntoIterator<Item = f64>, gain: f64, head_gain: f64) -> Self {
        let frequencies = frequencies.into_iter().map(|frequency| frequency as f32).collect();
        Self { rope: Rope { frequencies, gain: gain as f32 }, head_gain }
    }
}

fn plain_frequencies(theta: f64, width: usize) -> Vec<f64> {
    (0..width / 2).map(|pair| theta.powf(-2.0 * pair as f64 / width as f64)).collect()
}

/// The config, and those of its sections that may hold RoPE's settings.
fn places(config: &Config) -> Result<Vec<Config>> {
    let places = [Some(config.clone()), config.section("rope_parameters")?, config.section("rope_scaling")?];
    Ok(places.into_iter().flatten().collect())
}

/// Slows `frequency` by `factor` as `share` goes from zero to one.
fn slowed(frequency: f64, factor: f64, share: f64) -> f64 {
    let share = share.clamp(0.0, 1.0);
    (1.0 - share) * frequency + share * frequency / factor
}

/// Llama 3's scaling: pairs that turn often within the original context keep their speed, and the others are slowed.
fn llama3(section: &Config, plain: &[f64]) -> Result<RopeConfig> {
    let factor = section.positive("factor", None)?;
    let (low, high) = (section.positive("low_freq_factor", None)?, section.positive("high_freq_factor", None)?);
    if high <= low {
        return Err(section.error("high_freq_factor", "must be above `low_freq_factor`").into());
    }
    let context = section.size("original_max_position_embeddings")? as f64;
    let share = |frequency: f64| (high - context * frequency / TAU) / (high - low);
    Ok(RopeConfig::new(plain.iter().map(|&frequency| slowed(frequency, factor, share(frequency))), 1.0, 1.0))
}

/// YaRN: pairs are slowed along a ramp over their indices, and a gain keeps attention as sharp as it was.
fn yarn(section: &Config, plain: &[f64], theta: f64, context: usize) -> Result<RopeConfig> {
    let factor = section.positive("factor", None)?;
    let context = section.optional_size("original_max_position_embeddings")?.unwrap_or(context) as f64;
    let pair_that_turns = |turns: f64| plain.len() as f64 * (context / (TAU * turns)).ln() / theta.ln();
    let mut first = pair_that_turns(section.positive("beta_fast", Some(32.0))?);
    let mut last = pair_that_turns(section.positive("beta_slow", Some(1.0))?);
    if section.optional("truncate")?.unwrap_or(true) {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * plain.len() as f64 - 1.0));
    let span = if first == last { 0.001 } else { last - first };
    let frequencies = (0..).zip(plain).map(|(pair, &plain)| slowed(plain, factor, (f64::from(pair) - first) / span));

    let magnitude = |mscale: f64| 1.0 + 0.1 * mscale * factor.ln().max(0.0);
    let (mscale, all_dim) =
        (section.optional("mscale")?.unwrap_or(0.0), section.optional("mscale_all_dim")?.unwrap_or(0.0));
    let gain = if mscale != 0.0 && all_dim != 0.0 { magnitude(mscale) / magnitude(all_dim) } else { magnitude(1.0) };
    Ok(RopeConfig::new(frequencies, section.positive("attention_factor", Some(gain))?, magnitude(all_dim)))
}
