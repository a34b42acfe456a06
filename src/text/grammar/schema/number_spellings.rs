//! Terminals for numbers in any of JSON's spellings, such as `1e-07`, or `5.0` for an integer.
//!
//! llguidance's ranges have no exponents, and round their bounds to floats. Here a number is
//! compared with a bound by the place of its leading digit, and then digit by digit.

use std::ops::RangeInclusive;

use serde_json::Value;

use super::bounds::Side;
use crate::grammar::lark::Lark;

const WHOLE_PART: &str = "-?(0|[1-9][0-9]*)";
const FRACTION: &str = r"(\.[0-9]+)?";
/// Whatever is left of a number.
const REST: &str = "[0-9.eE+-]*";
/// The places that the leading digit may have before an exponent, from `0.5e3` to `500e3`. No
/// regular expression can add every place to the exponent.
const PLACES: RangeInclusive<i32> = -1..=2;
/// The most digits after the point in an integer such as `1.5e3`. A float is printed with no more.
const MAX_DECIMALS: i32 = 16;

/// Returns the terminal for all numbers, or all integers.
pub fn unbounded(lark: &mut Lark, is_integer: bool) -> String {
    lark.shared(&format!("number {is_integer}"), |lark| {
        if !is_integer {
            return lark.terminal(&format!("/{WHOLE_PART}{FRACTION}([eE][+-]?[0-9]+)?/"));
        }
        let shifted = |count| format!(r"|\.[0-9]{{{count}}}0*{}", exponent_from(count));
        let shifted = String::from_iter((1..=MAX_DECIMALS).map(shifted));
        lark.terminal(&format!(
            r"/{WHOLE_PART}((\.0+)?([eE]\+?[0-9]+)?{shifted})/"
        ))
    })
}

/// Returns a term for the multiples of `10^power` that are written as digits and an exponent.
pub fn multiples_of_power(power: i32) -> String {
    format!("/{WHOLE_PART}{}/", exponent_from(power))
}

/// Returns a term that, of all numbers, matches only some that are within `bound`: all of them,
/// unless they have an exponent and begin outside [`PLACES`].
pub fn within(lark: &mut Lark, side: Side, bound: &Value, is_inclusive: bool) -> String {
    let [inner, outer] = if side.inward > 0.0 {
        ["", "-"]
    } else {
        ["-", ""]
    };
    let float = bound.as_f64().unwrap_or_default();
    let magnitude = match bound.as_number().and_then(|it| it.as_i128()) {
        Some(exact) => format!("{:e}", exact.abs()),
        None => format!("{:e}", float.abs()),
    };
    if float * side.inward > 0.0 || float == 0.0 && !is_inclusive {
        return format!(r#"("{inner}" {})"#, above(lark, &magnitude, is_inclusive));
    }
    let beyond = format!(r#"("{outer}" {})"#, above(lark, &magnitude, !is_inclusive));
    if float == 0.0 {
        return format!("~{beyond}");
    }
    let mantissas = Vec::from_iter(PLACES.map(leading_at)).join("|");
    let comparable = lark.terminal(&format!(r"/-?([0-9.]+|({mantissas}|[0.]+)[eE]{REST})/"));
    format!("{comparable} & ~{beyond}")
}

/// Returns the terminal for the unsigned numbers above `magnitude`, which is written as `1.5e3`.
fn above(lark: &mut Lark, magnitude: &str, or_equal: bool) -> String {
    let (digits, place) = magnitude.split_once('e').unwrap_or_default();
    let place: i32 = place.parse().unwrap_or_default();
    let nonzero = format!("[0.]*[1-9]{REST}");
    if digits == "0" {
        return lark.terminal(&format!("/{nonzero}/"));
    }
    let last = if or_equal { REST.into() } else { nonzero };
    let digits = digits.chars().rev().filter_map(|it| it.to_digit(10));
    let by_digits = digits.fold(last, |rest, digit| match digit {
        9 => format!(r"\.?9{rest}"),
        _ => format!(r"\.?({digit}{rest}|[{}-9]{REST})", digit + 1),
    });
    let (higher, same) = (leading_from(lark, place + 1), leading_from(lark, place));
    lark.terminal(&format!("{higher} | ({same} & /[0.]*{by_digits}/)"))
}

/// Returns the terminal for the unsigned numbers of at least `10^place`.
fn leading_from(lark: &mut Lark, place: i32) -> String {
    lark.shared(&format!("leading from {place}"), |lark| {
        let mut regex = format!("[1-9][0-9]{{{},}}{FRACTION}", place.max(0));
        if place < 0 {
            regex += &format!(r"|0\.0{{0,{}}}[1-9][0-9]*", -place - 1);
        }
        regex.extend(PLACES.map(|at| format!("|{}{}", leading_at(at), exponent_from(place - at))));
        lark.terminal(&format!("/{regex}/"))
    })
}

/// The unsigned numbers without an exponent whose leading digit stands for `10^place`.
fn leading_at(place: i32) -> String {
    match place {
        0.. => format!("[1-9][0-9]{{{place}}}{FRACTION}"),
        _ => format!(r"0\.0{{{}}}[1-9][0-9]*", -place - 1),
    }
}

/// The exponents of at least `least`, with their `e`.
fn exponent_from(least: i32) -> String {
    if least <= 0 {
        let negative = Vec::from_iter((0..=-least).map(|it| it.to_string()));
        return format!(r"[eE](\+?[0-9]+|-0*({}))", negative.join("|"));
    }
    let digits = least.to_string();
    let mut options = format!("{digits}|[1-9][0-9]{{{},}}", digits.len());
    for (at, digit) in digits.bytes().enumerate().filter(|it| it.1 != b'9') {
        let (same, greater, left) = (&digits[..at], char::from(digit + 1), digits.len() - at - 1);
        options += &format!("|{same}[{greater}-9][0-9]{{{left}}}");
    }
    format!(r"[eE]\+?0*({options})")
}
