//! The namespaces, classes and functions that enclose a function, from the nesting of its DWARF entries.

use addr2line::gimli::{self, AttributeValue, UnitOffset, UnitRef};

use crate::cfi::Bytes;

/// An inlined call refers to its function, and that to its declaration. Damaged entries can form a loop.
const MAX_REFERENCES: usize = 4;

/// What precedes the name of the function at `entry`, such as `pressure::{lambda}::`.
pub(crate) fn around(unit: UnitRef<Bytes>, entry: UnitOffset) -> Option<String> {
    let target = declaration(unit, entry);
    let (mut entries, mut path) = (unit.entries_raw(None).ok()?, Vec::new());
    while entries.next_offset() < target {
        let (offset, depth) = (entries.next_offset(), usize::try_from(entries.next_depth()).ok()?);
        if let Some(abbreviation) = entries.read_abbreviation().ok()? {
            path.truncate(depth);
            path.push((offset, abbreviation.tag()));
            entries.skip_attributes(abbreviation.attributes()).ok()?;
        }
    }
    path.truncate(usize::try_from(entries.next_depth()).ok()?);
    let scope = |(offset, tag)| {
        let unnamed = match tag {
            gimli::DW_TAG_structure_type | gimli::DW_TAG_class_type => "{lambda}",
            gimli::DW_TAG_namespace | gimli::DW_TAG_subprogram => "(anonymous namespace)",
            _ => return None,
        };
        // GCC calls a lambda's type `<lambda(int)>` in some versions, and nothing in others.
        let name = name(unit, offset).filter(|name| !name.starts_with("<lambda"));
        Some(name.unwrap_or(unnamed.into()) + "::")
    };
    Some(path.into_iter().filter_map(scope).collect())
}

fn declaration(unit: UnitRef<Bytes>, entry: UnitOffset) -> UnitOffset {
    let follow = |offset: &UnitOffset| {
        let entry = unit.entry(*offset).ok()?;
        match entry
            .attr_value(gimli::DW_AT_abstract_origin)
            .or(entry.attr_value(gimli::DW_AT_specification))?
        {
            AttributeValue::UnitRef(offset) => Some(offset),
            _ => None,
        }
    };
    std::iter::successors(Some(entry), follow).take(MAX_REFERENCES).last().unwrap_or(entry)
}

/// A function's mangled name says its class too.
fn name(unit: UnitRef<Bytes>, offset: UnitOffset) -> Option<String> {
    let entry = unit.entry(declaration(unit, offset)).ok()?;
    let mangled =
        entry.attr_value(gimli::DW_AT_linkage_name).filter(|_| entry.tag() == gimli::DW_TAG_subprogram);
    let name = unit.attr_string(mangled.or(entry.attr_value(gimli::DW_AT_name))?).ok()?;
    Some(crate::demangle(&name.to_string_lossy()))
}
