//! The slips that people make in plan files, where the TOML reader's message gives no fix.

/// The tables that can occur many times.
const LISTS: [&str; 2] = ["module", "module.region"];

/// The offset in `text` of what `error` is about, and its cause.
pub(crate) fn explain(text: &str, error: &toml::de::Error) -> (usize, String) {
    let at = error.span().map_or(0, |span| span.start);
    let start = text.get(..at).and_then(|before| before.rfind('\n')).map_or(0, |end| end + 1);
    let line =
        text[start..].split(['\n', '#']).next().unwrap_or_default().replace([' ', '\t', '"', '\''], "");
    if let Some(list) = LISTS.iter().find(|list| line == format!("[{list}]")) {
        return (at, format!("this heading needs double brackets; write [[{list}]]"));
    }
    let value = line.strip_prefix("address=").unwrap_or_default().to_lowercase();
    match u64::from_str_radix(value.trim_start_matches("0x"), 16) {
        Ok(address)
            if !error.message().starts_with("duplicate") && !error.message().starts_with("unknown") =>
        {
            (at, format!("an address has 0x before it and no quotes; write address = {address:#x}"))
        }
        _ => (at, error.message().trim().into()),
    }
}
