//! Finds the modules that may hold the address of a traced function from `dlsym`. The library cannot wrap the calls
//! through such a copy.

use rustc_hash::FxHashSet;
use weft_decode::{Code, Module};

use super::image::{Image, Memory};
use crate::table::Process;

/// The path of a module of `process` that may call a runtime through an address from `dlsym`.
pub fn holder(process: &Process, code: &Code) -> Option<String> {
    let memory = Memory::open(process.about.pid).ok()?;
    let modules = || {
        let placed = |index| Some((&**code.module(index), process.calls.sites.space.bias(index)?));
        process.loaded.iter().filter_map(move |loaded| placed(loaded.module))
    };
    let own = || modules().filter(|(module, _)| module.part_of.is_none() && !module.is_inline_library);
    let functions = modules().flat_map(|(module, bias)| {
        module.entries().iter().map(move |entry| bias.wrapping_add(entry.address))
    });
    let functions: FxHashSet<_> = functions.collect();
    let has_copy = |module: &Module, bias: u64| {
        let image = Image::read(&memory, bias.wrapping_add(module.elf.address_at(0)?), bias)?;
        // The slots of its imports are patched, so only other places count.
        let slots: FxHashSet<_> = image.slots(|_| true).into_iter().collect();
        Some(image.data().any(|(place, word)| functions.contains(&word) && !slots.contains(&place)))
    };
    // A runtime that no module names as a dependency was opened by `dlopen`, and so is called by `dlsym`.
    let is_opened = |(runtime, bias): (&Module, u64)| {
        let image = |module: &Module, bias: u64| {
            Image::read(&memory, bias.wrapping_add(module.elf.address_at(0)?), bias)
        };
        let name = image(runtime, bias).and_then(|image| image.soname());
        let mut needed =
            modules().filter_map(|(module, bias)| image(module, bias)).flat_map(|it| it.needed());
        !needed.any(|needed| Some(needed) == name)
    };
    let has_opened_runtime = modules().filter(|(module, _)| !module.apis.is_empty()).any(is_opened);
    // A program such as an interpreter may keep addresses anywhere on its heap, which is too large to search.
    let may_hold = |&(module, bias): &(&Module, u64)| {
        module.elf.imports().any(|name| name == "dlsym")
            && (has_opened_runtime || module.is_program() || has_copy(module, bias).unwrap_or(true))
    };
    own().find(may_hold).map(|(module, _)| module.elf.path().into())
}
