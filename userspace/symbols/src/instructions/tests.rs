use std::process::Command;

use super::Class::*;
use super::*;

/// Assembles lines that are separated by semicolons.
fn assemble(target: &str, source: &str) -> Function {
    let folder = tempfile::tempdir().unwrap();
    let (input, output) = (folder.path().join("code.s"), folder.path().join("code.o"));
    std::fs::write(&input, source.replace(';', "\n") + "\n").unwrap();
    let mut clang = Command::new("clang");
    clang.args(["-c", "-target", target]).args((target == "aarch64").then_some("-march=armv8.2-a+sve"));
    assert!(clang.arg(&input).arg("-o").arg(&output).status().unwrap().success());
    let bytes = std::fs::read(output).unwrap();
    let file = object::read::elf::ElfFile64::<object::LittleEndian>::parse(&*bytes).unwrap();
    let code =
        object::ObjectSection::data(&object::Object::section_by_name(&file, ".text").unwrap()).unwrap();
    Function::new(if target == "aarch64" { aarch64::decode(code, 64) } else { x86_64::decode(code, 64) })
}

/// For a sample at each instruction: the index of the one that stalled, and its class.
fn stalls(function: &Function) -> Vec<(usize, Class)> {
    let stalls = function.code.iter().map(|it| function.stall(it.address).unwrap());
    stalls.map(|stall| (function.index_of(stall.address).unwrap(), stall.class)).collect()
}

#[track_caller]
fn assert_classes(target: &str, expected: &[(&str, Class, u32)]) {
    for &(source, class, bits) in expected {
        let decoded = assemble(target, source).code[0];
        assert_eq!((decoded.class, decoded.bits), (class, bits), "{source}");
    }
}

#[test]
fn x86_instructions_have_their_class_and_width() {
    let expected = [
        ("mov (%rdi,%rdx,8), %rdx", Memory, 0),
        ("mulsd (%rsi), %xmm0", Memory, 64),
        ("rep movsb", Memory, 0),
        ("mulsd 8(%rip), %xmm0", Scalar, 64),
        ("mov 8(%rsp), %rax", Other, 0),
        ("lea 8(%rdi), %rax", Integer, 0),
        ("vfmadd231pd %zmm1, %zmm2, %zmm3", Vector, 512),
        ("vpaddd %ymm1, %ymm2, %ymm3", Vector, 256),
        ("pxor %xmm0, %xmm0", Other, 0),
        ("divpd (%rax), %xmm0", Division, 128),
        ("idiv %rcx", Division, 0),
        ("xchg %eax, (%rdi)", Atomic, 0),
        ("jmp *%rax", Branch, 0),
    ];
    assert_classes("x86_64", &expected);
}

#[test]
fn rbp_addresses_the_stack_only_as_a_frame_pointer() {
    let class = |source| assemble("x86_64", source).code[1].class;
    assert_eq!(
        [class("mov %rsp, %rbp; mov -8(%rbp), %rax"), class("mov %rdi, %rbp; mov -8(%rbp), %rax")],
        [Other, Memory]
    );
}

#[test]
fn arm_instructions_have_their_class_and_width() {
    let expected = [
        ("ldr x1, [x0, x1, lsl #3]", Memory, 0),
        ("ld1d z0.d, p0/z, [x0]", Memory, 0),
        ("ldar w0, [x1]", Memory, 0),
        ("stp x29, x30, [sp, #-16]!", Other, 0),
        ("madd x0, x1, x2, x3", Integer, 0),
        ("fmadd d0, d1, d2, d3", Scalar, 64),
        ("fadd s0, s1, s2", Scalar, 64),
        ("fmla v0.2d, v1.2d, v2.2d", Vector, 128),
        ("fdiv d0, d1, d2", Division, 64),
        ("fsqrt v0.2d, v1.2d", Division, 128),
        ("sdiv x0, x1, x2", Division, 0),
        ("ldaxr x0, [x1]", Atomic, 0),
        ("ldaddal x0, x1, [x2]", Atomic, 0),
        ("1: tbz w0, #1, 1b", Branch, 0),
    ];
    assert_classes("aarch64", &expected);
}

#[test]
fn a_sample_stands_for_the_instruction_before_it() {
    let expected = [(0, Other), (1, Memory), (1, Memory), (2, Integer), (3, Branch)];
    let x86 = assemble("x86_64", "nop; 1: mov (%rdi,%rdx,8), %rdx; dec %rax; jne 1b; ret");
    let arm = assemble("aarch64", "nop; 1: ldr x1, [x0, x1, lsl #3]; subs x2, x2, #1; b.ne 1b; ret");
    assert_eq!([stalls(&x86), stalls(&arm)], [expected; 2]);
}

#[test]
fn the_first_instructions_after_a_branch_stand_for_it() {
    let function =
        assemble("x86_64", "test $1, %al; je 1f; inc %rbx; imul %rbx, %rbx; ret; 1: inc %rcx; ret");
    let branch = (1, Branch);
    assert_eq!(stalls(&function)[2..], [branch, branch, (3, Integer), branch, branch]);
}

#[test]
fn a_loop_spins_only_if_it_gets_nowhere() {
    let class = |target, source| stalls(&assemble(target, source))[1].1;
    assert_eq!(class("x86_64", "1: mov (%rdi), %eax; test %eax, %eax; je 1b"), Spin);
    assert_eq!(class("x86_64", "1: mov (%rdi), %eax; pause; dec %rcx; jne 1b"), Spin);
    assert_eq!(class("x86_64", "1: mov (%rdi), %rdi; test %rdi, %rdi; jne 1b"), Memory);
    assert_eq!(class("aarch64", "1: ldr w1, [x0]; cbz w1, 1b"), Spin);
    assert_eq!(class("aarch64", "1: ldr x0, [x0]; cbnz x0, 1b"), Memory);
    assert_eq!(class("aarch64", "1: ldrb w1, [x0], #1; cbnz w1, 1b"), Memory);
}

#[test]
fn the_loop_is_the_innermost_and_no_jump_from_cold_code() {
    let source = "1: mulsd %xmm1, %xmm0; 2: addpd %xmm1, %xmm0; dec %rax; jne 2b; js 4f; jne 1b; 3: nop; ret; 4: jmp 3b";
    let function = assemble("x86_64", source);
    let around = |index: usize| {
        let stall = function.stall(function.code[index].address).unwrap();
        (stall.loop_branch.and_then(|at| function.index_of(at)), stall.vector_bits)
    };
    assert_eq!([around(2), around(5)], [(Some(3), 128), (Some(5), 128)]);
    assert!(function.loop_around(0).is_some_and(|body| body.len() == 6) && function.loop_around(6).is_none());
}
