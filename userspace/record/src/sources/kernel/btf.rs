//! Reads the kernel's BTF once, and cuts it down to the types that the programs use. libbpf would search all of it for
//! each of them, which takes longer than verifying the programs.

use std::ffi::CStr;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;

use libbpf_rs::btf::{BtfKind as Kind, BtfType};
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::fs::{MemfdFlags, memfd_create};

pub const PATH: &str = "/sys/kernel/btf/vmlinux";
/// The words of a type before those that depend on its kind: its name, its kind and count, and its size or type.
const HEAD_WORDS: usize = 3;
/// The words of a file's header: its magic number, its size, and the offset and size of its types and of its strings.
const HEADER_WORDS: u32 = 6;

type Word = [u8; 4];

#[derive(Clone, Copy)]
struct Type<'a> {
    kind: Kind,
    words: &'a [Word],
}

/// How many words follow a type's head once, and how many for each of its members.
fn tail_words(kind: Kind) -> (usize, usize) {
    match kind {
        Kind::Int | Kind::Var | Kind::DeclTag => (1, 0),
        Kind::Array => (3, 0),
        Kind::Enum | Kind::FuncProto => (0, 2),
        Kind::Struct | Kind::Union | Kind::DataSec | Kind::Enum64 => (0, 3),
        _ => (0, 0),
    }
}

impl<'a> Type<'a> {
    /// Takes the type at the start of `words`.
    fn take(words: &mut &'a [Word]) -> Option<Self> {
        let info = u32::from_ne_bytes(*words.get(1)?);
        let kind = Kind::try_from(info >> 24 & 0x7f).ok()?;
        let (once, each) = tail_words(kind);
        Some(Self { kind, words: words.split_off(..HEAD_WORDS + once + each * (info as usize & 0xff_ffff))? })
    }

    /// Where each of its members begins, with the member's name.
    fn members(self) -> impl Iterator<Item = usize> {
        let each = tail_words(self.kind).1;
        (HEAD_WORDS..if each == 0 { 0 } else { self.words.len() }).step_by(each.max(1))
    }

    /// Which of its words are the ids of the types that it contains.
    fn contained(self) -> Vec<usize> {
        match self.kind {
            Kind::Struct | Kind::Union => self.members().map(|member| member + 1).collect(),
            Kind::Array => vec![HEAD_WORDS, HEAD_WORDS + 1],
            Kind::Typedef | Kind::Const | Kind::Volatile | Kind::Restrict | Kind::TypeTag => vec![2],
            _ => Vec::new(),
        }
    }
}

/// A kernel's types.
pub struct Btf<'a> {
    magic: Word,
    /// Their ids count from 1.
    types: Vec<Type<'a>>,
    strings: &'a [u8],
}

impl<'a> Btf<'a> {
    /// `None` if `bytes` are damaged, or hold a kind of type that is newer than weft.
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let header: &[Word; HEADER_WORDS as usize] = bytes.as_chunks().0.first_chunk()?;
        let [_, start, types_at, types_size, strings_at, strings_size] =
            header.map(|word| u32::from_ne_bytes(word) as usize);
        let section = |at, size| bytes.get(start + at..start + at + size);
        let (mut words, strings) =
            (section(types_at, types_size)?.as_chunks().0, section(strings_at, strings_size)?);
        let mut types = Vec::with_capacity(words.len() / HEAD_WORDS);
        types.extend(std::iter::from_fn(|| Type::take(&mut words)));
        words.is_empty().then_some(Self { magic: header[0], types, strings })
    }

    fn string(&self, offset: Word) -> &'a [u8] {
        let rest = self.strings.get(u32::from_ne_bytes(offset) as usize..).unwrap_or_default();
        CStr::from_bytes_until_nul(rest).unwrap_or_default().to_bytes()
    }

    /// The types of `kinds`, with their ids and names.
    fn named(&self, kinds: &[Kind]) -> impl Iterator<Item = (u32, &'a [u8], Type<'a>)> {
        let of_kinds = (1..).zip(&self.types).filter(|(_, it)| kinds.contains(&it.kind));
        of_kinds.map(|(id, it)| (id, self.string(it.words[0]), *it))
    }

    /// Whether the enumeration `name` has `value`.
    pub fn has_value(&self, name: &str, value: &str) -> bool {
        let mut enumerations = self.named(&[Kind::Enum]).filter(|(_, own, _)| *own == name.as_bytes());
        enumerations
            .any(|(.., it)| it.members().any(|member| self.string(it.words[member]) == value.as_bytes()))
    }

    pub fn has_function(&self, name: &str) -> bool {
        self.named(&[Kind::Func]).any(|(_, own, _)| own == name.as_bytes())
    }

    /// The tracepoints' names, with the ids of their types.
    pub fn tracepoints(&self) -> impl Iterator<Item = (&'a [u8], u32)> {
        self.named(&[Kind::Typedef]).filter_map(|(id, name, _)| Some((name.strip_prefix(b"btf_trace_")?, id)))
    }

    /// The BTF of the types that have one of `names`, and of those that they contain. Every pointer is to `void`.
    fn extract(&self, names: &FxHashSet<&[u8]>) -> Option<Vec<u8>> {
        let roots = self.named(&[Kind::Struct, Kind::Union, Kind::Enum, Kind::Enum64, Kind::Typedef]);
        let mut ids: Vec<_> = roots.filter(|(_, name, _)| names.contains(name)).map(|(id, ..)| id).collect();
        let mut new_ids: FxHashMap<_, _> = ids.iter().copied().zip(1..).chain([(0, 0)]).collect();
        let (mut types, mut strings, mut done) = (Vec::new(), vec![0], 0);
        while let Some(&id) = ids.get(done) {
            let original = *self.types.get(id as usize - 1)?;
            let mut words = original.words.to_vec();
            for at in original.members().chain([0]).filter(|at| original.words[*at] != [0; 4]) {
                let name =
                    self.string(std::mem::replace(&mut words[at], (strings.len() as u32).to_ne_bytes()));
                strings.extend(name.iter().chain(&[0]));
            }
            for at in original.contained() {
                let id = u32::from_ne_bytes(words[at]);
                let add = || {
                    ids.push(id);
                    ids.len() as u32
                };
                words[at] = new_ids.entry(id).or_insert_with(add).to_ne_bytes();
            }
            if original.kind == Kind::Ptr {
                words[2] = [0; 4];
            }
            types.extend(words.into_flattened());
            done += 1;
        }
        let [types_size, strings_size] = [&types, &strings].map(|section| section.len() as u32);
        let header = [4 * HEADER_WORDS, 0, types_size, types_size, strings_size].map(u32::to_ne_bytes);
        Some([&self.magic[..], header.as_flattened(), &types, &strings].concat())
    }
}

/// The kernel's types that the programs name, in a file.
pub struct KernelTypes(File);

impl KernelTypes {
    pub fn of(kernel: &Btf) -> libbpf_rs::Result<Self> {
        let own = libbpf_rs::Btf::from_raw("weft", weft_ebpf_probes::PROGRAMS)?;
        let names =
            own.iter().flat_map(|own| own.type_by_kind::<BtfType>()).filter_map(|it| it.name()?.to_str());
        // libbpf ignores what follows three underscores.
        let names = names.filter_map(|name| name.split("___").next()).map(str::as_bytes).collect();
        let bytes = kernel.extract(&names).ok_or_else(|| io::Error::other("its BTF is damaged"))?;
        let mut file = File::from(memfd_create("weft-btf", MemfdFlags::CLOEXEC).map_err(io::Error::from)?);
        file.write_all(&bytes)?;
        Ok(Self(file))
    }

    /// Where libbpf can read them.
    pub fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.0.as_raw_fd())
    }
}

#[cfg(test)]
mod tests {
    use libbpf_rs::btf::types::{Enum, Struct, StructMember, Typedef};

    use super::*;

    #[test]
    fn libbpf_finds_the_same_members_among_a_fiftieth_of_the_types() {
        let types = KernelTypes::of(&Btf::parse(&std::fs::read(PATH).unwrap()).unwrap()).unwrap();
        let [small, whole] = [&types.path(), PATH].map(|path| libbpf_rs::Btf::from_path(path).unwrap());
        let members = |btf: &libbpf_rs::Btf, name| {
            let describe = |member: StructMember| {
                let inner = btf.type_by_id::<BtfType>(member.ty).unwrap().skip_mods_and_typedefs();
                format!("{:?} {:?} {:?} {:?}", member.name, member.attr, inner.kind(), inner.name())
            };
            btf.type_by_name::<Struct>(name).unwrap().iter().map(describe).collect::<Vec<_>>()
        };
        for name in ["task_struct", "mm_struct", "thread_struct", "upid", "irqaction"] {
            assert_eq!(members(&small, name), members(&whole, name));
        }
        assert!(small.type_by_name::<Enum>("bpf_func_id").is_some());
        assert!(small.len() * 50 < whole.len(), "{} of {}", small.len(), whole.len());
    }

    #[test]
    fn names_and_ids_are_those_that_libbpf_reads() {
        let (bytes, whole) = (std::fs::read(PATH).unwrap(), libbpf_rs::Btf::from_path(PATH).unwrap());
        let btf = Btf::parse(&bytes).unwrap();
        let id = whole.type_by_name::<Typedef>("btf_trace_sched_switch").unwrap().type_id();
        assert!(btf.tracepoints().any(|tracepoint| tracepoint == (b"sched_switch", id.into())));
        assert!(
            btf.has_value("bpf_map_type", "BPF_MAP_TYPE_HASH") && !btf.has_value("bpf_map_type", "BPF_MAP")
        );
        assert!(btf.has_function("schedule") && !btf.has_function("task_struct"));
        assert!(Btf::parse(&bytes[..bytes.len() / 2]).is_none());
    }
}
