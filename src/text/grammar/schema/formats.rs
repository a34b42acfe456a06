//! The values of `format` that are enforced, as patterns.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use kiln_base::lock;

use super::pattern::Regex;

pub const USUAL: &str = "date-time, time, date, duration, email, hostname, ipv4, ipv6, uuid, uri";

const HEX: &str = "[0-9a-fA-F]";
const HOUR_AND_MINUTE: &str = "([01][0-9]|2[0-3]):[0-5][0-9]";
const OCTET: &str = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])";
/// RFC 3986's unreserved characters and sub-delimiters, for use within a class.
const URI_LETTERS: &str = "A-Za-z0-9._~!$&'()*+,;=\\-";

/// Returns the expression for the strings of a format, which is compiled once for all requests.
pub fn regex(format: &str) -> Option<Arc<Regex>> {
    static COMPILED: Mutex<BTreeMap<String, Arc<Regex>>> = Mutex::new(BTreeMap::new());
    let mut compiled = lock(&COMPILED);
    if !compiled.contains_key(format) {
        compiled.insert(format.into(), Regex::search(&pattern(format)?).ok()?.into());
    }
    compiled.get(format).cloned()
}

fn pattern(format: &str) -> Option<String> {
    let body = match format {
        "date" => date(),
        "time" => time(),
        "date-time" => format!("{}[Tt]{}", date(), time()),
        "duration" => duration(),
        "email" => {
            let word = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+";
            format!(r"{word}(\.{word})*@({}|\[{}\])", hostname("*"), ipv4())
        }
        "hostname" => hostname("{0,61}"),
        "ipv4" => ipv4(),
        "ipv6" => ipv6(),
        // This name and the versions of UUIDs are Pydantic's.
        "ipvanyaddress" => format!("{}|{}", ipv4(), ipv6()),
        "uuid" => uuid(HEX, HEX),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => {
            uuid(&format["uuid".len()..], "[89abAB]")
        }
        "uri" => uri(false),
        "uri-reference" => uri(true),
        "json-pointer" => "(/([^/~]|~[01])*)*".into(),
        // `byte` is OpenAPI's name.
        "base64" | "byte" => {
            let digit = "[A-Za-z0-9+/]";
            format!("({digit}{{4}})*({digit}{{2}}==|{digit}{{3}}=)?")
        }
        "unknown" => "(?s:.*)".into(),
        _ => return None,
    };
    Some(format!("^({body})$"))
}

/// RFC 3339's `full-date`, with the 29th of February in leap years only.
fn date() -> String {
    let fourth = "(0[48]|[2468][048]|[13579][26])";
    let days =
        "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31";
    format!("([0-9]{{4}}-({days})|([0-9]{{2}}{fourth}|({fourth}|00)00)-02-29)")
}

/// RFC 3339's `full-time`, without leap seconds, which most parsers refuse.
fn time() -> String {
    format!(r"{HOUR_AND_MINUTE}:[0-5][0-9](\.[0-9]+)?([Zz]|[+-]{HOUR_AND_MINUTE})")
}

/// RFC 3339's appendix A, in which units follow each other without a gap.
fn duration() -> String {
    let units = |[a, b, c]: [char; 3]| {
        format!("([0-9]+{a}([0-9]+{b}([0-9]+{c})?)?|[0-9]+{b}([0-9]+{c})?|[0-9]+{c})")
    };
    let (date, time) = (units(['Y', 'M', 'D']), units(['H', 'M', 'S']));
    format!("P({date}(T{time})?|T{time}|[0-9]+W)")
}

fn hostname(inner_count: &str) -> String {
    let label = format!("[A-Za-z0-9]([A-Za-z0-9-]{inner_count}[A-Za-z0-9])?");
    format!(r"{label}(\.{label})*")
}

fn ipv4() -> String {
    format!(r"{OCTET}(\.{OCTET}){{3}}")
}

/// Eight groups, or at most seven around `::`. An IPv4 address may stand for the last two.
fn ipv6() -> String {
    let group = format!("{HEX}{{1,4}}");
    let mut forms = vec![format!("({group}:){{6}}({group}:{group}|{})", ipv4())];
    for before in 0..=7_usize {
        let mut tails = vec![String::new()];
        tails.extend((6_usize.checked_sub(before)).map(|n| format!("({group}:){{0,{n}}}{group}")));
        tails.extend(
            (5_usize.checked_sub(before)).map(|n| format!("({group}:){{0,{n}}}{}", ipv4())),
        );
        let head = if before == 0 {
            ":".into()
        } else {
            format!("({group}:){{{before}}}")
        };
        forms.push(format!("{head}:({})", tails.join("|")));
    }
    format!("({})", forms.join("|"))
}

fn uuid(version: &str, variant: &str) -> String {
    format!("{HEX}{{8}}-{HEX}{{4}}-{version}{HEX}{{3}}-{variant}{HEX}{{3}}-{HEX}{{12}}")
}

/// RFC 3986's `URI`, or its `URI-reference`.
fn uri(may_be_relative: bool) -> String {
    let letter = |more: &str| format!("([{URI_LETTERS}{more}]|%{HEX}{{2}})");
    let (segment, query) = (letter(":@"), letter(":@/?"));
    let host = format!(r"(\[{}\]|{}*)", ipv6(), letter(""));
    let authority = format!("({}*@)?{host}(:[0-9]*)?", letter(":"));
    let path = |first: &str| {
        format!(
            "(//{authority}(/{segment}*)*|/({segment}+(/{segment}*)*)?|{first}+(/{segment}*)*|)"
        )
    };
    let mut start = format!("[A-Za-z][A-Za-z0-9+.-]*:{}", path(&segment));
    if may_be_relative {
        start = format!("({start}|{})", path(&letter("@")));
    }
    format!(r"{start}(\?{query}*)?(#{query}*)?")
}
