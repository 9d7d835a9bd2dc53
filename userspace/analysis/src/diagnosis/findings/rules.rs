//! The rule catalogue, and the files that extend it.

use serde::Deserialize;
use toml::Spanned;

use super::expression::Expression;
use super::{PROPERTIES, wait_states};

/// What titles and advice can name in braces.
pub(super) const PLACEHOLDERS: [&str; 9] =
    ["who", "s", "share", "cost", "count", "name", "object", "site", "efficiency"];

/// Whether the line at `offset` is `[rule]`, for which the TOML reader's message gives no fix.
fn is_single_bracket_heading(text: &str, offset: usize) -> bool {
    let start = text.get(..offset).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line = text[start..].split(['\n', '#']).next().unwrap_or_default();
    line.replace([' ', '\t', '"', '\''], "") == "[rule]"
}

/// A fault in a rules file.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("line {line}: {cause}")]
pub struct RulesError {
    /// Counted from 1.
    pub line: usize,
    /// What is wrong there.
    pub cause: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    rule: Vec<Written>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    kind: Spanned<String>,
    property: Option<Spanned<String>>,
    #[serde(alias = "when")]
    condition: Option<Spanned<toml::Value>>,
    severity: Option<Spanned<toml::Value>>,
    confidence: Option<Spanned<toml::Value>>,
    title: Option<Spanned<String>>,
    advice: Option<Spanned<String>>,
    action: Option<String>,
    gain: Option<Spanned<toml::Value>>,
    enabled: Option<bool>,
}

#[derive(Clone, Debug)]
pub(super) struct Rule {
    pub kind: String,
    pub property: String,
    pub condition: Expression,
    pub severity: Expression,
    pub confidence: Expression,
    pub title: String,
    pub advice: String,
    /// A user's file gave the advice.
    pub has_own_advice: bool,
    /// The kind of action that its advice is, and the share of the finding's causes that following it removes.
    pub action: Option<String>,
    pub gain: Expression,
    pub enabled: bool,
}

/// Decides which measured properties become findings. The default is the built-in catalogue.
#[derive(Clone, Debug)]
pub struct Rules(pub(super) Vec<Rule>);

impl Default for Rules {
    fn default() -> Self {
        let mut rules = Self(Vec::new());
        rules.extend(Self::BUILT_IN).expect("the built-in rules are valid");
        rules.0.iter_mut().for_each(|rule| rule.has_own_advice = false);
        rules
    }
}

impl Rules {
    /// The built-in catalogue, as a rules file.
    pub const BUILT_IN: &str = include_str!("rules.toml");

    /// Adds the rules of a file. One whose `kind` exists changes the fields that it gives.
    pub fn extend(&mut self, text: &str) -> Result<(), RulesError> {
        let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let fault = |at: usize, cause: String| RulesError {
            line: text.bytes().take(at).filter(|&byte| byte == b'\n').count() + 1,
            cause,
        };
        let file: File = toml::from_str(&text).map_err(|error| {
            let at = error.span().map_or(0, |span| span.start);
            match is_single_bracket_heading(&text, at) {
                true => fault(at, "this heading needs double brackets; write [[rule]]".into()),
                false => fault(at, error.message().trim().into()),
            }
        })?;
        let formula = |written: Spanned<toml::Value>| {
            let parsed = match written.get_ref() {
                toml::Value::String(text) => Expression::parse(text),
                toml::Value::Boolean(truth) => Ok(Expression::Number((*truth).into())),
                toml::Value::Integer(number @ 0..=1) => Ok(Expression::Number(*number as f64)),
                toml::Value::Float(number @ 0.0..=1.0) => Ok(Expression::Number(*number)),
                _ => Err("this must be a number from 0 to 1, or a formula in quotes".into()),
            };
            parsed.map_err(|cause| fault(written.span().start, cause))
        };
        let template = |written: Spanned<String>| {
            let names = written.get_ref().split('{').skip(1).filter_map(|rest| Some(rest.split_once('}')?.0));
            match names
                .into_iter()
                .find(|name| name.chars().all(char::is_alphanumeric) && !PLACEHOLDERS.contains(name))
            {
                Some(name) => Err(fault(
                    written.span().start,
                    format!("{{{name}}} is no placeholder; there are {}", PLACEHOLDERS.join(", ")),
                )),
                None => Ok(written.get_ref().clone()),
            }
        };
        let known: Vec<_> = wait_states().chain(PROPERTIES).collect();
        let mut rules = self.0.clone();
        for written in file.rule {
            let (kind, at) = (written.kind.get_ref(), written.kind.span().start);
            if kind.trim().is_empty() {
                return Err(fault(at, "the kind is empty; give the rule a name".into()));
            }
            let index = rules.iter().position(|rule| rule.kind == *kind).unwrap_or(rules.len());
            if index == rules.len() {
                rules.push(Rule {
                    kind: kind.clone(),
                    property: kind.clone(),
                    condition: Expression::parse("severity >= 1% or share >= 5%")
                        .map_err(|cause| fault(at, cause))?,
                    severity: Expression::parse("severity").map_err(|cause| fault(at, cause))?,
                    confidence: Expression::Number(1.0),
                    title: "{who} spend{s} {share} of the run in {name}".into(),
                    advice: String::new(),
                    has_own_advice: false,
                    action: None,
                    gain: Expression::Number(1.0),
                    enabled: true,
                });
            }
            let rule = &mut rules[index];
            let at = written.property.as_ref().map_or(at, |property| property.span().start);
            rule.property = written.property.map_or(rule.property.clone(), Spanned::into_inner);
            if !known.contains(&rule.property.as_str()) {
                return Err(fault(
                    at,
                    format!(
                        "{:?} is no property; set `property` to one of {}",
                        rule.property,
                        known.join(", ")
                    ),
                ));
            }
            for (field, written) in [
                (&mut rule.condition, written.condition),
                (&mut rule.severity, written.severity),
                (&mut rule.confidence, written.confidence),
                (&mut rule.gain, written.gain),
            ] {
                *field = written.map_or_else(|| Ok(field.clone()), formula)?;
            }
            rule.has_own_advice |= written.advice.is_some();
            rule.action = written.action.or(rule.action.take()).filter(|kind| !kind.trim().is_empty());
            for (field, written) in [(&mut rule.title, written.title), (&mut rule.advice, written.advice)] {
                *field = written.map_or_else(|| Ok(field.clone()), template)?;
            }
            rule.enabled = written.enabled.unwrap_or(true);
            if rule.advice.is_empty() {
                return Err(fault(at, format!("the new rule {kind:?} has no advice; add advice = \"...\"")));
            }
        }
        self.0 = rules;
        Ok(())
    }
}
