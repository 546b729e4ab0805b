//! Values that fields are made of, and the checks on them.

use std::fmt::{self, Display};
use std::ops::RangeInclusive;

use serde::de::{Error, Unexpected, Visitor};
use serde::{Deserialize, Deserializer};
use utoipa::ToSchema;

use crate::error::{ApiError, Result};

pub(crate) type JsonObject = serde_json::Map<String, serde_json::Value>;

/// An integer, which may be spelled `16.0` or `1e3`.
#[derive(Clone, Copy, Debug, Default, PartialEq, ToSchema)]
pub(crate) struct Int(pub i64);

impl Int {
    pub(crate) fn within<T>(self, field: &str, range: RangeInclusive<T>) -> Result<T>
    where
        T: TryFrom<i64> + PartialOrd + Display,
    {
        T::try_from(self.0).ok().filter(|value| range.contains(value)).ok_or_else(|| outside(field, self.0, &range))
    }
}

impl<'de> Deserialize<'de> for Int {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(IntVisitor)
    }
}

struct IntVisitor;

impl Visitor<'_> for IntVisitor {
    type Value = Int;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a signed 64-bit integer")
    }

    fn visit_i64<E: Error>(self, value: i64) -> Result<Int, E> {
        Ok(Int(value))
    }

    fn visit_u64<E: Error>(self, value: u64) -> Result<Int, E> {
        value.try_into().map(Int).map_err(|_| E::invalid_value(Unexpected::Unsigned(value), &self))
    }

    fn visit_f64<E: Error>(self, value: f64) -> Result<Int, E> {
        let is_exact = value.fract() == 0.0 && value.abs() < 2f64.powi(53);
        is_exact.then_some(Int(value as i64)).ok_or_else(|| E::invalid_value(Unexpected::Float(value), &self))
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected a string or a list of strings")]
pub(crate) enum Strings {
    One(String),
    Many(Vec<String>),
}

impl From<Strings> for Vec<String> {
    fn from(strings: Strings) -> Self {
        match strings {
            Strings::One(one) => vec![one],
            Strings::Many(many) => many,
        }
    }
}

pub(super) fn number_within(field: &str, value: f64, range: RangeInclusive<f64>) -> Result<f32> {
    if range.contains(&value) { Ok(value as f32) } else { Err(outside(field, format!("{value:?}"), &range)) }
}

fn outside<T: Display>(field: &str, value: impl Display, range: &RangeInclusive<T>) -> ApiError {
    ApiError::invalid(field, format!("must be from {} to {}, but is {value}", range.start(), range.end()))
}

/// `source` is the flag that sets the limit.
pub(crate) fn check_size(field: &str, size: usize, unit: &str, limit: usize, source: &str) -> Result<()> {
    if size <= limit {
        return Ok(());
    }
    Err(ApiError::invalid(field, format!("has {size} {unit}, but the limit is {limit} ({source})")))
}
