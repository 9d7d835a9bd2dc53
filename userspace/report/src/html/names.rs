//! Shortens the names of functions and kernels, but never so far that two look alike.

use std::collections::{BTreeMap, BTreeSet};

use weft_analysis::names::kernel_name;

/// Each name, and what is shown for it.
pub(super) struct ShortNames<'a>(BTreeMap<&'a str, String>);

/// A piece of a name: an identifier or a number, or one other character.
fn tokens(name: &str) -> Vec<&str> {
    let is_word = |byte: &u8| byte.is_ascii_alphanumeric() || *byte == b'_' || !byte.is_ascii();
    let mut rest = name;
    let lengths = name.as_bytes().chunk_by(|a, b| is_word(a) && is_word(b)).map(<[u8]>::len);
    lengths
        .map(|length| {
            let token;
            (token, rest) = rest.split_at(length);
            token
        })
        .collect()
}

/// What tells each of `alike` from the others: the words at which it parts from those that still share its start.
fn differences<'a>(alike: &[Vec<&'a str>], own: &[&'a str]) -> Vec<&'a str> {
    let partings = alike
        .iter()
        .filter(|other| *other != own)
        .map(|other| own.iter().zip(other).take_while(|(a, b)| a == b).count());
    let word_at = |place: usize| {
        own[place..].iter().find(|token| token.starts_with(char::is_alphanumeric) || token.starts_with('_'))
    };
    let mut words = Vec::from_iter(BTreeSet::from_iter(partings).into_iter().filter_map(word_at).copied());
    words.dedup();
    words
}

impl<'a> ShortNames<'a> {
    pub fn of(names: impl Iterator<Item = &'a str>) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        BTreeSet::from_iter(names)
            .into_iter()
            .for_each(|name| groups.entry(kernel_name(name)).or_default().push(name));
        let mut shown = BTreeMap::new();
        for (plain, names) in groups {
            let alike = Vec::from_iter(names.iter().map(|name| tokens(name)));
            let marked = |own: &Vec<&str>| match differences(&alike, own).join(", ") {
                words if words.is_empty() => plain.clone(),
                words => format!("{plain} [{words}]"),
            };
            let marked = Vec::from_iter(alike.iter().map(marked));
            for (name, short) in names.iter().zip(&marked) {
                let is_distinct = marked.iter().filter(|other| *other == short).count() == 1;
                shown.insert(
                    *name,
                    if is_distinct && short.len() < name.len() { short.clone() } else { (*name).into() },
                );
            }
        }
        Self(shown)
    }

    pub fn get(&self, name: &str) -> String {
        self.0.get(name).cloned().unwrap_or_else(|| kernel_name(name))
    }

    /// The names that are shown shorter, each with that form.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, short)| (*name, short.as_str())).filter(|(name, short)| name != short)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_keep_what_tells_them_apart() {
        let names = [
            "void at::native::elementwise<4, at::native::AddFunctor<float> >(int)",
            "void at::native::elementwise<4, at::native::MulFunctor<float> >(int)",
            "void at::native::elementwise<4, at::native::MulFunctor<double> >(int)",
            "app::mesh::Grid::refine(int)",
            "f(int*)",
            "f(int&)",
        ];
        let short = ShortNames::of(names.into_iter());
        assert_eq!(
            names.map(|name| short.get(name)),
            [
                "native::elementwise [AddFunctor]",
                "native::elementwise [MulFunctor, float]",
                "native::elementwise [MulFunctor, double]",
                "Grid::refine",
                "f(int*)",
                "f(int&)"
            ]
        );
    }
}
