//! Makes names from a trace short, and safe to print.

/// `text` with every character that could drive a terminal, break a line or reorder one spelled out.
pub fn safe(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let steers = matches!(c, '\u{61c}' | '\u{200e}' | '\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || steers { shown.extend(c.escape_default()) } else { shown.push(c) }
    }
    shown
}

/// [`safe`], cut to at most `width` characters.
pub fn fit(text: &str, width: usize) -> String {
    let shown = safe(text);
    if shown.chars().count() <= width {
        return shown;
    }
    shown.chars().take(width.saturating_sub(1)).chain(['…']).take(width).collect()
}

/// `function` without its parameters, template arguments and outer namespaces.
pub fn plain_name(function: &str) -> String {
    if !function.contains("::") && !function.trim_end_matches(" const").ends_with([')', '>', ']']) {
        return function.into();
    }
    let mut depth = 0usize;
    let outside_brackets = |letter: &char| {
        let was = depth;
        match letter {
            '<' | '(' => depth += 1,
            '>' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        was == 0 && depth == 0
    };
    let bare: String = function.chars().filter(outside_brackets).collect();
    // An anonymous namespace has left nothing between its colons.
    let bare = bare.replace("::::", "::");
    let bare = bare.trim_end_matches(" const").trim_matches(':');
    let last = |parts: usize| &bare[bare.rmatch_indices("::").nth(parts - 1).map_or(0, |(at, _)| at + 2)..];
    match function.split_once("::operator") {
        _ if bare.is_empty() => function.into(),
        _ if !bare.contains("operator") => last(2).into(),
        // A lambda is known by the function that it is in.
        _ if bare.ends_with("}::operator") => format!("{}()", last(3)),
        Some((class, operator)) if class.ends_with('>') => {
            format!("{}::operator{operator}", plain_name(class).rsplit("::").next().unwrap_or_default())
        }
        _ => function.into(),
    }
}

/// The same for a device's kernel, whose name may start with its result's type.
pub fn kernel_name(kernel: &str) -> String {
    plain_name(kernel.strip_prefix("void ").unwrap_or(kernel))
}

/// Such as `solve solver.c:88`.
pub fn short_place(function: &str, file: &str, line: u32) -> String {
    match file.rsplit('/').next() {
        Some(file) if !file.is_empty() && line > 0 => format!("{} {file}:{line}", plain_name(function)),
        _ => plain_name(function),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_stay_text() {
        assert_eq!(safe("a\x1b[2J\n\u{9b}\u{202e}é"), "a\\u{1b}[2J\\n\\u{9b}\\u{202e}é");
        assert_eq!([fit("abcdé", 5), fit("abcdéf", 5), fit("a", 0)], ["abcdé", "abcd…", ""]);
    }

    #[test]
    fn names_lose_only_their_clutter() {
        let names = [
            "NS::Comm::forward<a::b>(int, x::y) const",
            "(anonymous namespace)::f()",
            "main",
            "a::operator<(a)",
            "fe::matvec<fe::Matrix<double> >::operator()",
            "<module>",
            "at::native::map<4, gelu(Tensor&)::{lambda()#2}::operator()() const::{lambda(float)#1}>(int)",
            "app::solve(Mesh&, int)::{lambda(int)#1}::operator()(int) const",
            "at::native::(anonymous namespace)::norm<float>(int)",
        ];
        assert_eq!(
            names.map(plain_name),
            [
                "Comm::forward",
                "f",
                "main",
                "a::operator<(a)",
                "matvec::operator()",
                "<module>",
                "native::map",
                "solve::{lambda#1}::operator()",
                "native::norm"
            ]
        );
    }
}
