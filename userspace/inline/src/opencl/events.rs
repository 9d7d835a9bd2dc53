//! Writes what the OpenCL layer reports into the calling thread's log.

use weft_gpu_bridge::record::{Record, Work, command_id};
use weft_wire::log::Cell;
use weft_wire::mpi::{UNKNOWN_BYTES, mix};
use weft_wire::note::{Note, Template};

use crate::call::on_thread;
use crate::cells::Cells;
use crate::thread::Thread;

#[derive(Default)]
pub struct Local {
    enqueues: Cells<2, 16>,
    size: Cell<6>,
    depends: Cell<1>,
    queues: Cells<0, 4>,
}

/// Writes a record of the layer, and returns whether it was kept.
pub fn write(time: u64, words: &[u64]) -> bool {
    let write = |Thread { log, opencl, polls, .. }: &mut Thread| {
        polls.flush(log);
        match Record::decode(words) {
            Some(Record::Enqueue { queue, command, work, blocking, name }) => {
                let fields = [command_id(command).into(), work.bytes.unwrap_or(UNKNOWN_BYTES)];
                // The first word has the queue and the kind of work, and the last ones have the name.
                let name_words = &words[words.len() - name.len().div_ceil(8)..];
                let cell = opencl.enqueues.get(mix(words[..1].iter().chain(name_words).copied()));
                let record = &mut Vec::new();
                log.event(cell, time, fields, |_| {
                    let (work, record) = (Work { bytes: None, size: None, ..work }, record);
                    *record =
                        Record::Enqueue { queue, command: 0, work, blocking, name }.encode(<[u64]>::to_vec);
                    Template::Enqueue { record }
                });
                if let Some(size) = work.size {
                    let ([x, y, z], [a, b, c]) = (size.global, size.local);
                    log.event(&mut opencl.size, time, [x, y, z, a, b, c], |_| Template::WorkSize);
                }
            }
            Some(Record::Depends(commands)) => {
                for &command in commands {
                    log.event(&mut opencl.depends, time, [command_id(command).into()], |_| Template::Depends);
                }
            }
            Some(Record::AwaitQueue { queue }) => {
                log.event(opencl.queues.get(u64::from(queue) + 1), time, [], |_| Template::AwaitQueue {
                    queue,
                })
            }
            _ => log.note(time, Note::Layer { time, record: words }),
        }
        log.publish();
        Some(!log.is_losing())
    };
    on_thread(write).unwrap_or(false)
}
