//! The conditions and formulas of rules.

use wildmatch::WildMatchPattern;

/// The figures that a rule can name. docs/rules.md describes them.
pub(super) const NUMBERS: [&str; 9] =
    ["cost", "run_time", "threads", "severity", "share", "count", "rate", "mean", "efficiency"];
/// The names that a rule can compare.
pub(super) const TEXTS: [&str; 3] = ["name", "function", "file"];

/// The figures that run from 0 to 1.
const SHARES: [&str; 3] = ["severity", "share", "efficiency"];

const COMPARISONS: &[&str] = &["<=", ">=", "==", "!=", "<", ">"];
/// From the loosest to the tightest.
const OPERATORS: [&[&str]; 5] = [&["or"], &["and"], COMPARISONS, &["+", "-"], &["*", "/"]];
/// Keyboards give either the micro sign or the Greek letter.
const UNITS: [(&str, f64); 7] = [
    ("%", 0.01),
    ("ns", 1e-9),
    ("us", 1e-6),
    ("\u{b5}s", 1e-6),
    ("\u{3bc}s", 1e-6),
    ("ms", 1e-3),
    ("s", 1.0),
];
const MAX_LENGTH: usize = 500;

pub(super) struct Facts {
    pub numbers: [f64; NUMBERS.len()],
    pub texts: [String; TEXTS.len()],
}

/// Truth is 1, and falsehood 0.
#[derive(Clone, Debug)]
pub(super) enum Expression {
    Number(f64),
    /// A number that was written without a unit.
    Bare(f64),
    Variable(usize),
    /// `?` is no wildcard, since it occurs in names.
    Matches(usize, WildMatchPattern<'*', '\0'>),
    /// Each operator holds between its two neighbours, as in `5% < share < 99%`.
    Comparisons(Vec<&'static str>, Vec<Self>),
    Not(Box<Self>),
    Binary(&'static str, Box<[Self; 2]>),
}

impl Expression {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.len() > MAX_LENGTH {
            return Err(format!("the formula is longer than {MAX_LENGTH} bytes"));
        }
        let mut parser = Parser(text);
        let expression = parser.level(0)?;
        match parser.0.trim() {
            "" => Ok(expression),
            rest => Err(format!(
                "an operator (and, or, <, <=, ==, !=, >=, >, +, -, *, /) is missing before {rest:?}"
            )),
        }
    }

    pub fn value(&self, facts: &Facts) -> f64 {
        match self {
            Self::Number(number) | Self::Bare(number) => *number,
            Self::Variable(index) => facts.numbers[*index],
            Self::Matches(index, pattern) => pattern.matches(&facts.texts[*index]).into(),
            Self::Comparisons(operators, terms) => {
                let values = Vec::from_iter(terms.iter().map(|term| term.value(facts)));
                let holds = |(operator, pair): (&&str, &[f64])| match *operator {
                    "<" => pair[0] < pair[1],
                    "<=" => pair[0] <= pair[1],
                    ">" => pair[0] > pair[1],
                    ">=" => pair[0] >= pair[1],
                    "==" => pair[0] == pair[1],
                    _ => pair[0] != pair[1],
                };
                operators.iter().zip(values.windows(2)).all(holds).into()
            }
            Self::Not(inner) => (!inner.holds(facts)).into(),
            Self::Binary(operator, sides) => {
                let [left, right] = [sides[0].value(facts), sides[1].value(facts)];
                match *operator {
                    "+" => left + right,
                    "-" => left - right,
                    "*" => left * right,
                    "/" => left / right,
                    "or" => (left > 0.0 || right > 0.0).into(),
                    _ => (left > 0.0 && right > 0.0).into(),
                }
            }
        }
    }

    pub fn holds(&self, facts: &Facts) -> bool {
        self.value(facts) > 0.0
    }

    /// A bare number that no share could reach is a percentage, as in `share > 20`.
    fn comparisons(operators: Vec<&'static str>, mut terms: Vec<Self>) -> Self {
        for (at, operator) in operators.iter().enumerate() {
            for (share, limit, exceeds) in [(at, at + 1, ">"), (at + 1, at, "<")] {
                if matches!(terms[share], Self::Variable(index) if SHARES.contains(&NUMBERS[index]))
                    && let Self::Bare(number) = terms[limit]
                    && (number > 1.0 || (number == 1.0 && *operator == exceeds))
                {
                    terms[limit] = Self::Number(number / 100.0);
                }
            }
        }
        Self::Comparisons(operators, terms)
    }
}

struct Parser<'a>(&'a str);

fn is_word(c: char) -> bool {
    c.is_alphanumeric() || c == '_'
}

impl<'a> Parser<'a> {
    fn eat(&mut self, token: &str) -> bool {
        let rest = self
            .0
            .trim_start()
            .strip_prefix(token)
            .filter(|rest| !(token.ends_with(is_word) && rest.starts_with(is_word)));
        self.0 = rest.unwrap_or(self.0);
        rest.is_some()
    }

    fn take(&mut self, wanted: impl Fn(char) -> bool) -> &'a str {
        let text = self.0.trim_start();
        let (taken, rest) = text.split_at(text.find(|c| !wanted(c)).unwrap_or(text.len()));
        self.0 = rest;
        taken
    }

    fn level(&mut self, level: usize) -> Result<Expression, String> {
        let Some(operators) = OPERATORS.get(level) else { return self.atom() };
        if *operators == COMPARISONS && self.eat("not") {
            return Ok(Expression::Not(self.level(level)?.into()));
        }
        let first = self.level(level + 1)?;
        let (mut found, mut rest) = (Vec::new(), Vec::new());
        while let Some(&operator) = operators.iter().find(|operator| self.eat(operator)) {
            found.push(operator);
            rest.push(self.level(level + 1)?);
        }
        if *operators == COMPARISONS && !found.is_empty() {
            rest.insert(0, first);
            return Ok(Expression::comparisons(found, rest));
        }
        let join = |left, (operator, right)| Expression::Binary(operator, [left, right].into());
        Ok(found.into_iter().zip(rest).fold(first, join))
    }

    fn atom(&mut self) -> Result<Expression, String> {
        if self.eat("(") {
            let inner = self.level(0)?;
            return if self.eat(")") { Ok(inner) } else { Err("a closing bracket is missing".into()) };
        }
        let digits = self.take(|c| c.is_ascii_digit() || c == '.');
        if !digits.is_empty() {
            let number: f64 = digits.parse().map_err(|_| format!("{digits:?} is not a number"))?;
            let unit = UNITS.iter().find(|(unit, _)| self.eat(unit));
            return Ok(unit.map_or(Expression::Bare(number), |unit| Expression::Number(number * unit.1)));
        }
        let word = self.take(is_word);
        if let Some(index) = TEXTS.iter().position(|name| *name == word) {
            let (differs, misuse) =
                (self.eat("!="), || format!("{word} is a text, so write {word} == 'x' or {word} != 'x*'"));
            let compared = differs || self.eat("==");
            let quote =
                ["'", "\""].into_iter().find(|quote| compared && self.eat(quote)).ok_or_else(misuse)?;
            let (pattern, rest) = self.0.split_once(quote).ok_or("a closing quote is missing")?;
            self.0 = rest;
            let matches = Expression::Matches(index, WildMatchPattern::new(pattern));
            return Ok(if differs { Expression::Not(matches.into()) } else { matches });
        }
        match (word, NUMBERS.iter().position(|name| *name == word)) {
            (_, Some(index)) => Ok(Expression::Variable(index)),
            ("true" | "false", _) => Ok(Expression::Number((word == "true").into())),
            ("", _) if self.0.is_empty() => {
                Err("the formula ends where a number or variable should be".into())
            }
            ("", _) => Err(format!("a number or variable should come before {:?}", self.0)),
            _ => Err(format!(
                "{word:?} is no variable; there are {} and {}",
                NUMBERS.join(", "),
                TEXTS.join(", ")
            )),
        }
    }
}
