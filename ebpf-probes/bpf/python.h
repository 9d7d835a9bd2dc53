// SPDX-License-Identifier: MIT OR GPL-2.0-only
// Copies the running thread's Python frames. The first time that a process is seen in a code object, its
// names and lines are copied too: by the recorder's next round, the object or the process may be gone.
//
// The functions are global so that the verifier checks each once, and not for each turn of its caller's loop.
#pragma once

#include "common.h"

#define THREADS_AT_ONCE 16
#define MAX_THREADS 256
#define KNOWN_CODES 32768
#define SHORT_LINES_BYTES 1024
#define LONG_LINES_BYTES 32768
// A thread's id is its descriptor, which lies at its thread pointer or just below.
#define DESCRIPTOR_BYTES 4096
#define OBJECT_LENGTH 16
#define OBJECT_CONTENTS 32
#define STRING_COMPACT 32
#define STRING_ASCII 64
#define FIRST_SHIM_OWNER 3
#define FRAME_WORDS 16
#define CODE_OF_FUNCTION 1
#define HASHED_WORDS 16
#define ODD 0x9e3779b97f4a7c15ULL

struct interpreter {
    u64 runtime;
    // Differs for each program image.
    u64 serial;
    // The fields of `weft_python::Layout`.
    u32 minor, main_interpreter, first_thread, next_thread, thread_id, thread_frame, cframe_frame;
    u32 frame_previous, frame_code, frame_instruction, frame_owner;
    u32 code_file, code_name, code_first_line, code_flags, code_lines, code_bytecode;
    u32 ascii_characters, other_characters, frame_bytes;
};

// By the number in a process's flags.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, MAX_INTERPRETERS);
    __type(key, u32);
    __type(value, struct interpreter);
} interpreters SEC(".maps");

// Fingerprints of the code objects that the recorder has, by a hash of their process and address.
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY);
    __uint(max_entries, KNOWN_CODES);
    __type(key, u32);
    __type(value, u64);
} known_codes SEC(".maps");

static __always_inline struct interpreter *interpreter_of(u32 flags) {
    u32 number = flags >> INTERPRETER_SHIFT;
    return bpf_map_lookup_elem(&interpreters, &number);
}

// It is 0 if it cannot be read.
static __always_inline u64 user_word(u64 address) {
    u64 word = 0;
    bpf_probe_read_user(&word, sizeof(word), (void *)address);
    return word;
}

// Looks through some threads' states from `state` on. Returns the running thread's plus 1, or else the next.
__noinline u64 find_python_thread(u32 flags, u64 state, u64 thread_pointer) {
    struct interpreter *python = interpreter_of(flags);
    for (int i = 0; i < THREADS_AT_ONCE && python && state; i++) {
        if (thread_pointer - user_word(state + python->thread_id) < DESCRIPTOR_BYTES) {
            return state | 1;
        }
        state = user_word(state + python->next_thread);
    }
    return state;
}

// Fills a block that has `room` bytes, and returns whether it could.
static __always_inline bool copy_block(u64 *block, u64 position, u64 from, u64 bytes, u64 room) {
    barrier_var(bytes);
    bool is_copied = bytes <= room && bpf_probe_read_user(block + 1, bytes, (void *)from) == 0;
    block[0] = room / 8 << 32 | (is_copied ? bytes << 8 : 0) | position;
    return is_copied;
}

// The same for a string object. Returns the width of its characters.
static __always_inline u64 copy_string(const struct interpreter *python, u64 *block, u64 position,
                                       u64 string) {
    u64 state = user_word(string + OBJECT_CONTENTS);
    u64 width = state & STRING_COMPACT ? state >> 2 & 7 : 0;
    u64 bytes = user_word(string + OBJECT_LENGTH) * width;
    u64 start = string + (state & STRING_ASCII ? python->ascii_characters : python->other_characters);
    copy_block(block, position, start, bytes < PYTHON_TEXT_BYTES ? bytes : PYTHON_TEXT_BYTES,
               PYTHON_TEXT_BYTES);
    return width;
}

static __always_inline bool copy_code(const struct interpreter *python, u64 ids, u64 code, u64 time,
                                      u64 room) {
    enum { TEXT_WORDS = 1 + PYTHON_TEXT_BYTES / 8 };
    u64 *body = begin_record(ids, PYTHON_CODE, 0, 0, 2 + 2 * TEXT_WORDS + 1 + room / 8);
    if (!body) {
        return 0;
    }
    u64 name_width = copy_string(python, body + 2, 0, user_word(code + python->code_name));
    u64 file_width = copy_string(python, body + 2 + TEXT_WORDS, 1, user_word(code + python->code_file));
    u64 lines = user_word(code + python->code_lines);
    u64 has_lines = copy_block(body + 2 + 2 * TEXT_WORDS, 2, lines + OBJECT_CONTENTS,
                               user_word(lines + OBJECT_LENGTH), room);
    body[-1] = time;
    body[0] = code;
    body[1] = (u32)user_word(code + python->code_first_line) | (u64)python->minor << 32 | name_width << 40 |
              file_width << 48 | has_lines << 56;
    submit(body);
    return 1;
}

// A hash of the end of a code object's file name, and of the length of its table of lines.
__noinline u64 hash_python_source(u32 flags, u64 code) {
    struct interpreter *python = interpreter_of(flags);
    if (!python) {
        return 0;
    }
    u64 file = user_word(code + python->code_file);
    u64 start = file + python->ascii_characters;
    u64 end = start + user_word(file + OBJECT_LENGTH);
    u64 hash = user_word(user_word(code + python->code_lines) + OBJECT_LENGTH);
    for (int i = 0; i < HASHED_WORDS && end > start; i++) {
        end -= sizeof(u64);
        hash = hash * ODD + user_word(end);
    }
    return hash;
}

// Copies a code object, unless the recorder has it.
__noinline int record_python_code(u32 flags, u64 ids, u64 code, u64 seed, u64 time) {
    struct interpreter *python = interpreter_of(flags);
    u32 index = ((code ^ seed) * ODD >> 40) % KNOWN_CODES;
    u64 *known = bpf_map_lookup_elem(&known_codes, &index);
    // Its file, its name and the pointer after that tell it from an earlier one at its address.
    u64 parts[3];
    if (!python || !known || !code ||
        bpf_probe_read_user(parts, sizeof(parts), (void *)(code + python->code_file))) {
        return 0;
    }
    u64 fingerprint = (((code ^ seed) * ODD + parts[0]) * ODD + parts[1]) * ODD + parts[2];
    if (!(user_word(code + python->code_flags) & CODE_OF_FUNCTION)) {
        fingerprint ^= hash_python_source(flags, code);
    }
    if (*known == fingerprint) {
        return 0;
    }
    bool is_short = user_word(user_word(code + python->code_lines) + OBJECT_LENGTH) <= SHORT_LINES_BYTES;
    if (is_short ? copy_code(python, ids, code, time, SHORT_LINES_BYTES)
                 : copy_code(python, ids, code, time, LONG_LINES_BYTES)) {
        *known = fingerprint;
    }
    return 0;
}

// The word at `offset` in a copy of a frame.
static __always_inline u64 frame_word(const u64 *copy, u32 offset) {
    return copy[offset / 8 % FRAME_WORDS] >> offset % 8 * 8;
}

// Records some frames from `frame` outwards, and returns the next. `head` has the record's `extra` and
// `function`.
__noinline u64 record_python_frames(u32 flags, u32 head, u64 frame, u64 seed, u64 time) {
    struct interpreter *python = interpreter_of(flags);
    u64 ids = current_ids();
    enum { WORDS = 3 + 2 * PYTHON_FRAMES_AT_ONCE };
    u64 *body = python ? begin_record(ids, PYTHON_FRAMES, head, head >> 8, WORDS + FRAME_WORDS) : 0;
    if (!body) {
        return 0;
    }
    // Each read of the program's memory is dear, and older verifiers allow no indexing of the stack.
    u64 *copy = body + WORDS;
    u64 count = 0;
    for (; count < PYTHON_FRAMES_AT_ONCE && frame; count++) {
        bpf_probe_read_user(copy, python->frame_bytes % (FRAME_WORDS * 8), (void *)frame);
        // Python 3.14 keeps tags in the low bits.
        u64 code = frame_word(copy, python->frame_code) & ~7ULL;
        u64 instruction = frame_word(copy, python->frame_instruction);
        u8 owner = frame_word(copy, python->frame_owner);
        u64 is_entry = 1;
        if (python->minor < 11) {
            instruction <<= python->minor - 9;
        } else {
            instruction -= code + python->code_bytecode;
            is_entry = owner >= (python->minor == 11 ? 1 : FIRST_SHIM_OWNER);
            code = is_entry && python->minor > 11 ? 0 : code;
        }
        body[3 + 2 * count] = code | is_entry;
        body[4 + 2 * count] = instruction;
        frame = frame_word(copy, python->frame_previous);
        record_python_code(flags, ids, code, seed, time);
    }
    body[0] = count;
    body[1] = frame;
    body[2] = bpf_ktime_get_ns() - time;
    body[-1] = time;
    submit(body);
    return frame;
}

// Records the running thread's frames as of `time`.
__noinline int record_python_stack(u32 flags, u32 purpose, u64 time) {
    struct interpreter *python = interpreter_of(flags);
    // Frames must not take the room that events need.
    if (!python || ring_is_past(6)) {
        count_loss(1);
        return 0;
    }
    struct task_struct *task = current_task();
    u64 state = user_word(user_word(python->runtime + python->main_interpreter) + python->first_thread);
    u64 thread_pointer = THREAD_POINTER(task);
    for (int i = 0; i < MAX_THREADS / THREADS_AT_ONCE && state && !(state & 1); i++) {
        state = find_python_thread(flags, state, thread_pointer);
    }
    u64 frame = state & 1 ? user_word(state - 1 + python->thread_frame) : 0;
    if (python->minor == 11 || python->minor == 12) {
        frame = user_word(frame + python->cframe_frame);
    }
    u64 seed = (BPF_CORE_READ(task, group_leader, start_time) + python->serial) * ODD;
    for (u32 part = 0; part < MAX_PYTHON_FRAMES / PYTHON_FRAMES_AT_ONCE && frame; part++) {
        frame = record_python_frames(flags, purpose << 8 | part, frame, seed, time);
    }
    return 0;
}

// The same if the process has an interpreter whose stacks may be read, as of `earlier_ns` ago.
static __always_inline void record_python(u32 flags, u32 purpose, u64 earlier_ns) {
    if (flags >> INTERPRETER_SHIFT && flags & STACKS) {
        record_python_stack(flags, purpose, bpf_ktime_get_ns() - earlier_ns);
    }
}
