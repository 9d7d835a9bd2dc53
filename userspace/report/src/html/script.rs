//! The page's script, and the figures that it works on.

use std::collections::BTreeMap;
use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};
use flate2::Compression;
use flate2::write::GzEncoder;
use serde::Serialize;
use sha2::{Digest, Sha256};
use weft_analysis::states::{Category, Overview};
use weft_analysis::summary::{CallNode, Report};

use super::names::ShortNames;
use super::source::Listing;

/// Each comes after those that it imports. They are joined into one scope, so no two may declare the same name.
const MODULES: [&str; 14] = [
    include_str!("script/units.mjs"),
    include_str!("script/dom.mjs"),
    include_str!("script/data.mjs"),
    include_str!("script/profile.mjs"),
    include_str!("script/picture.mjs"),
    include_str!("script/timeline.mjs"),
    include_str!("script/tables.mjs"),
    include_str!("script/functions.mjs"),
    include_str!("script/spread.mjs"),
    include_str!("script/tree.mjs"),
    include_str!("script/flame.mjs"),
    include_str!("script/views.mjs"),
    include_str!("script/theme.mjs"),
    include_str!("script/main.mjs"),
];

/// `Data` in `script/data.mjs`.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Data<'a> {
    overview: Option<&'a Overview>,
    categories: Vec<&'static str>,
    sampled: &'a [CallNode],
    asleep: &'a [CallNode],
    short_names: Vec<(&'a str, &'a str)>,
    hot_lines: Vec<(&'a str, String)>,
}

pub(super) struct Script {
    /// The elements, for the end of the page.
    pub markup: String,
    /// What a content security policy names to allow this script and no other.
    pub hash: String,
}

impl Script {
    pub fn new(report: &Report, overview: Option<&Overview>, names: &ShortNames, listing: &Listing) -> Self {
        let lines = report.lines.iter().rev();
        let hot_lines =
            lines.filter_map(|row| Some((row.function.as_str(), listing.id(&row.file, row.line)?)));
        let data = Data {
            overview,
            categories: Category::ALL.iter().map(|category| category.name()).collect(),
            sampled: &report.call_tree,
            asleep: &report.off_cpu_tree,
            short_names: names.iter().collect(),
            hot_lines: BTreeMap::from_iter(hot_lines).into_iter().collect(),
        };
        let mut packer = GzEncoder::new(Vec::new(), Compression::default());
        let json = serde_json::to_vec(&data).expect("it has no map, whose keys could fail");
        let packed = packer.write_all(&json).and_then(|()| packer.finish()).expect("it is written to memory");
        let lines = MODULES.iter().flat_map(|module| module.split_inclusive('\n'));
        let code = String::from_iter(lines.filter(|line| !line.starts_with("import ")));
        Self {
            markup: format!(
                "<script type=\"text/plain\" id=\"data\">{}</script>\n<script type=\"module\">{code}</script>",
                BASE64_STANDARD.encode(packed)
            ),
            hash: format!("'sha256-{}'", BASE64_STANDARD.encode(Sha256::digest(code))),
        }
    }
}
