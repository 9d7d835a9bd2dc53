//! Presents links and projections.

mod content;
mod links;

use serde_json::json;
use weft_analysis::projection::Study;

pub use self::links::{links, validation};
use crate::document;
use crate::html::Page;

/// How [`text`] starts.
pub const TEXT_SIGNATURE: &str = "Projection of ";
/// How [`json()`] starts.
pub const JSON_SIGNATURE: &str = "{\n  \"schema\": 1,\n  \"kind\": \"projection\"";

/// `study` for a terminal.
pub fn text(study: &Study) -> String {
    document::text(content::of(study))
}

/// `study` as one page.
pub fn html(study: &Study) -> String {
    let page =
        Page::new("What if", "Projected by replaying measured runs. No projected figure is a measurement.");
    document::html(page, content::of(study))
}

/// `study` as JSON. A lone projection's keys are also at the top level.
pub fn json(study: &Study) -> String {
    let mut projections = Vec::new();
    for application in &study.applications {
        for projection in &application.projections {
            let mut row = json!({ "application": application.name, "weight": application.weight });
            merge(&mut row, json!(projection));
            projections.push(row);
        }
    }
    let mut top = json!({ "schema": 1, "kind": "projection" });
    if let [only] = &projections[..] {
        merge(&mut top, only.clone());
    }
    merge(&mut top, json!({ "comparison": study.scores(), "projections": projections }));
    format!("{top:#}\n")
}

fn merge(object: &mut serde_json::Value, more: serde_json::Value) {
    if let (Some(object), serde_json::Value::Object(more)) = (object.as_object_mut(), more) {
        object.extend(more);
    }
}
