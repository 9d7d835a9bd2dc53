//! One self-contained page. Whatever it is given is text, unless the method says that it is markup.

use std::fmt::{self, Display, Write};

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

/// A page under construction.
pub struct Page {
    title: String,
    subtitle: String,
    headings: Vec<String>,
    body: String,
}

impl Page {
    /// How every page starts, which tells weft's own output from other files.
    pub const SIGNATURE: &str = "<!DOCTYPE html>\n<!-- Written by weft. -->\n";

    /// Starts a page.
    pub fn new(title: &str, subtitle: &str) -> Self {
        Self { title: title.into(), subtitle: subtitle.into(), headings: Vec::new(), body: String::new() }
    }

    /// Starts a section, and lists it in the page's menu.
    pub fn section(&mut self, heading: &str) -> &mut Self {
        if !self.headings.is_empty() {
            self.body.push_str("</section>\n");
        }
        self.headings.push(heading.into());
        put!(self.body, "<section id=\"section-{}\"><h2>{}</h2>\n", self.headings.len(), escape(heading));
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

    /// The first rows of a table of `things`, if it has any.
    pub(super) fn top_rows(&mut self, table: crate::document::Table, things: &str) {
        const MOST: usize = 10;
        let total = table.rows.len();
        if total > 0 {
            self.table(
                &Vec::from_iter(table.headers.iter().map(String::as_str)),
                table.rows.into_iter().take(MOST),
            );
            self.rest(total, MOST, things);
        }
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
        let class = |header: &str| if header.starts_with('>') { " class=\"figure\"" } else { "" };
        self.body.push_str("<div class=\"scroll\"><table><thead><tr>");
        for header in headers {
            put!(self.body, "<th{}>{}</th>", class(header), escape(header.trim_start_matches('>')));
        }
        self.body.push_str("</tr></thead><tbody>\n");
        for row in rows {
            self.body.push_str("<tr>");
            for (header, cell) in headers.iter().zip(row) {
                put!(self.body, "<td{}>{}</td>", class(header), escape(cell.as_ref()));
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
        let (title, subtitle) = (escape(&self.title), escape(&self.subtitle));
        let mut menu = String::new();
        for (number, heading) in (1..).zip(&self.headings) {
            put!(menu, "<a href=\"#section-{number}\">{}</a>", escape(heading));
        }
        let end = if self.headings.is_empty() { "" } else { "</section>" };
        format!(
            "{}<html lang=\"en\"><head><meta charset=\"utf-8\">\n\
             <meta http-equiv=\"Content-Security-Policy\" \
             content=\"default-src 'none'; style-src 'unsafe-inline'; img-src data:\">\n\
             <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\n\
             <title>{title}</title>\n<style>\n{}</style></head>\n\
             <body><header><h1>{title}</h1><p>{subtitle}</p></header><nav>{menu}</nav>\n\
             <main>\n{}{end}</main></body></html>\n",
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
