//! One self-contained page. Whatever it is given is text, unless the method says that it is markup.

use std::collections::BTreeSet;
use std::fmt::{self, Display, Write};

use super::script::Script;

/// The most rows that a table of the report has.
const MAX_ROWS: usize = 1024;

/// `text`, safe inside an HTML or SVG element or a quoted attribute.
pub fn escape(text: &str) -> impl Display + '_ {
    fmt::from_fn(move |out| {
        text.chars().try_for_each(|letter| match letter {
            '&' => out.write_str("&amp;"),
            '<' => out.write_str("&lt;"),
            '>' => out.write_str("&gt;"),
            '"' => out.write_str("&quot;"),
            '\'' => out.write_str("&#39;"),
            '\n' | '\t' => out.write_char(letter),
            // XML forbids most of these, and the direction overrides would reorder the text around a name.
            '\0'..='\x1f' | '\x7f'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}' => {
                out.write_char(char::REPLACEMENT_CHARACTER)
            }
            '\u{fffe}' | '\u{ffff}' => out.write_char(char::REPLACEMENT_CHARACTER),
            _ => out.write_char(letter),
        })
    })
}

/// `write!` to a `String`, which cannot fail.
macro_rules! put {
    ($out:expr, $($format:tt)*) => {{
        let _ = std::fmt::Write::write_fmt(&mut $out, format_args!($($format)*));
    }};
}
pub(crate) use put;

/// A tab of the report. The script shows one at a time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum View {
    Overview,
    Findings,
    Tree,
    Flame,
    Source,
    Processes,
    Calls,
    Messages,
    Devices,
    System,
    Structure,
}

impl View {
    /// Its name in an address, and on its tab.
    fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::Overview => ("overview", "Overview"),
            Self::Findings => ("findings", "Findings"),
            Self::Tree => ("tree", "Call tree"),
            Self::Flame => ("flame", "Flame graph"),
            Self::Source => ("source", "Source"),
            Self::Processes => ("processes", "Processes"),
            Self::Calls => ("calls", "Calls"),
            Self::Messages => ("messages", "Messages"),
            Self::Devices => ("devices", "Devices"),
            Self::System => ("system", "System"),
            Self::Structure => ("structure", "Structure"),
        }
    }
}

/// A page under construction.
pub struct Page {
    title: String,
    subtitle: String,
    headings: Vec<String>,
    body: String,
    /// The views that the next section is in, and those that have a section.
    views: &'static [View],
    used_views: BTreeSet<View>,
}

impl Page {
    /// How every page starts, which tells weft's own output from other files.
    pub const SIGNATURE: &str = "<!DOCTYPE html>\n<!-- Written by weft. -->\n";

    /// Starts a page.
    pub fn new(title: &str, subtitle: &str) -> Self {
        let (headings, body, used_views) = Default::default();
        Self { title: title.into(), subtitle: subtitle.into(), headings, body, views: &[], used_views }
    }

    /// Puts the sections that follow in `views`.
    pub(super) fn views(&mut self, views: &'static [View]) -> &mut Self {
        self.views = views;
        self
    }

    /// Starts a section, and lists it in the page's menu.
    pub fn section(&mut self, heading: &str) -> &mut Self {
        if !self.headings.is_empty() {
            self.body.push_str("</section>\n");
        }
        self.headings.push(heading.into());
        self.used_views.extend(self.views);
        let (number, views) =
            (self.headings.len(), Vec::from_iter(self.views.iter().map(|view| view.names().0)));
        put!(self.body, "<section id=\"section-{number}\" data-views=\"{}\">", views.join(" "));
        put!(self.body, "<h2>{}</h2>\n", escape(heading));
        self
    }

    /// Adds a heading within the section.
    pub fn heading(&mut self, text: &str) -> &mut Self {
        put!(self.body, "<h3>{}</h3>\n", escape(text));
        self
    }

    /// Adds a paragraph.
    pub fn paragraph(&mut self, text: &str) -> &mut Self {
        put!(self.body, "<p>{}</p>\n", escape(text));
        self
    }

    /// Adds small print.
    pub fn note(&mut self, text: &str) -> &mut Self {
        put!(self.body, "<p class=\"note\">{}</p>\n", escape(text));
        self
    }

    /// The first `rows` of a table of `things`, if it has any.
    pub(super) fn rows<R>(&mut self, headers: &[&str], rows: impl ExactSizeIterator<Item = R>, things: &str)
    where
        R: IntoIterator<Item: AsRef<str>>,
    {
        let total = rows.len();
        if total > 0 {
            self.table(headers, rows.take(MAX_ROWS)).rest(total, MAX_ROWS, things);
        }
    }

    /// The same for a table that the text report has too.
    pub(super) fn top_rows(&mut self, table: crate::document::Table, things: &str) {
        self.rows(&Vec::from_iter(table.headers.iter().map(String::as_str)), table.rows.into_iter(), things);
    }

    /// Says how many of `total` things were left out, if a list stopped at `shown`.
    pub(super) fn rest(&mut self, total: usize, shown: usize, things: &str) {
        if total > shown {
            let more = crate::units::count((total - shown) as u64);
            self.note(&format!("{more} more {things} are in the JSON report."));
        }
    }

    /// Adds a caveat that the reader must not miss.
    pub fn warning(&mut self, text: &str) -> &mut Self {
        put!(self.body, "<p class=\"warning\">{}</p>\n", escape(text));
        self
    }

    /// Adds a table. A header that starts with `>` makes a right-aligned column of figures.
    pub fn table<R>(&mut self, headers: &[&str], rows: impl IntoIterator<Item = R>) -> &mut Self
    where
        R: IntoIterator<Item: AsRef<str>>,
    {
        let escaped = |row: R| row.into_iter().map(|cell| escape(cell.as_ref()).to_string());
        self.table_of_markup(headers, rows.into_iter().map(escaped))
    }

    /// The same with cells that are markup.
    pub(super) fn table_of_markup(
        &mut self,
        headers: &[&str],
        rows: impl Iterator<Item: IntoIterator<Item = String>>,
    ) -> &mut Self {
        let class = |header: &str| if header.starts_with('>') { " class=\"figure\"" } else { "" };
        self.body.push_str("<div class=\"scroll\"><table><thead><tr>");
        for header in headers {
            put!(self.body, "<th{}>{}</th>", class(header), escape(header.trim_start_matches('>')));
        }
        self.body.push_str("</tr></thead><tbody>\n");
        for row in rows {
            self.body.push_str("<tr>");
            for (header, cell) in headers.iter().zip(row) {
                put!(self.body, "<td{}>{cell}</td>", class(header));
            }
            self.body.push_str("</tr>\n");
        }
        self.body.push_str("</tbody></table></div>\n");
        self
    }

    /// Adds a picture. `svg` is markup, whose maker has escaped the names in it.
    pub fn figure(&mut self, svg: &str, caption: &str) -> &mut Self {
        put!(self.body, "<figure>{svg}<figcaption>{}</figcaption></figure>\n", escape(caption));
        self
    }

    /// Adds `html` as it is.
    pub fn markup(&mut self, html: &str) -> &mut Self {
        self.body.push_str(html);
        self
    }

    /// The whole file. Its policy lets it load nothing, and run no script.
    pub fn finish(&self) -> String {
        let mut menu = String::new();
        for (number, heading) in (1..).zip(&self.headings) {
            put!(menu, "<a href=\"#section-{number}\">{}</a>", escape(heading));
        }
        self.file(&menu, "", &Script { markup: String::new(), hash: "'none'".into() })
    }

    /// The same with a tab for each view. Its policy lets it run `script` alone.
    pub(super) fn finish_with(&self, script: &Script) -> String {
        let tabs = self.used_views.iter().map(|view| view.names());
        let menu = String::from_iter(tabs.map(|(name, title)| format!("<a href=\"#{name}\">{title}</a>")));
        self.file(&menu, include_str!("views.css"), script)
    }

    fn file(&self, menu: &str, more_style: &str, Script { markup, hash }: &Script) -> String {
        let (title, subtitle) = (escape(&self.title), escape(&self.subtitle));
        let end = if self.headings.is_empty() { "" } else { "</section>" };
        format!(
            "{}<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" \
             content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:; script-src {hash}\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<link rel=\"icon\" href=\"data:,\">\n<style>\n{}{more_style}</style></head>\n\
             <body><header><h1>{title}</h1><p>{subtitle}</p></header><nav>{menu}</nav>\n\
             <main>\n{}{end}</main>{markup}</body></html>\n",
            Self::SIGNATURE,
            include_str!("page.css"),
            self.body
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text_everywhere() {
        let name = "<script>\"'&\x1b\u{202e}";
        let mut page = Page::new(name, name);
        page.section(name)
            .heading(name)
            .paragraph(name)
            .warning(name)
            .table(&[name], [[name]])
            .figure("", name);
        let html = page.finish();
        assert!(!html.contains("<script"));
        assert_eq!(html.matches("&lt;script&gt;&quot;&#39;&amp;\u{fffd}\u{fffd}").count(), 11);
    }
}
