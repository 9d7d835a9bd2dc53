//! Gathers the events inside a call into its slice's arguments.

use weft_proto::{ANY_TAG, Bytes, CommId, Kind, Memory, Pattern, WorldRank};

use super::Canvas;
use super::packets::{Packets, Strings};
use crate::labels;

/// How many of a call's peers are listed.
const MAX_PEERS: usize = 8;

/// The messages that one call sends, posts or receives.
struct Messages {
    count: u64,
    peers: Vec<WorldRank>,
    /// Their tag, if they have the same one.
    tag: Option<i32>,
    bytes: Option<u64>,
}

impl Messages {
    fn add(messages: &mut Option<Self>, peer: WorldRank, tag: i32, bytes: Bytes) {
        let all =
            messages.get_or_insert(Self { count: 0, peers: Vec::new(), tag: Some(tag), bytes: Some(0) });
        all.count += 1;
        if all.peers.len() <= MAX_PEERS && !all.peers.contains(&peer) {
            all.peers.push(peer);
        }
        all.tag = all.tag.filter(|&first| first == tag);
        all.bytes = all.bytes.zip(bytes.known()).map(|(sum, bytes)| sum.saturating_add(bytes));
    }

    fn describe(&self, packets: &mut Packets, [peer, tag, count]: [&str; 3]) {
        let spell = |rank: &WorldRank| match *rank {
            WorldRank::ANY => "any".into(),
            rank => rank.known().map_or("unknown".into(), |rank| rank.to_string()),
        };
        if let [WorldRank(rank @ 0..)] = self.peers[..] {
            packets.number(peer, rank);
        } else {
            let more = (self.peers.len() > MAX_PEERS).then(|| "…".into());
            let listed: Vec<_> = self.peers.iter().take(MAX_PEERS).map(spell).chain(more).collect();
            packets.text(peer, &listed.join(", "));
        }
        if let Some(value) = self.tag.filter(|&tag| tag != ANY_TAG) {
            packets.number(tag, value);
        }
        if self.count > 1 {
            packets.number(count, self.count);
        }
    }
}

#[derive(Default)]
pub(super) struct Details {
    pub result: i32,
    comm: Option<CommId>,
    sent: Option<Messages>,
    posted: Option<Messages>,
    received: Option<Messages>,
    completed: u64,
    /// The event that says what any other kind of call did.
    operation: Option<Kind>,
}

impl Details {
    pub fn add(&mut self, kind: Kind) {
        match kind {
            Kind::Send { comm, peer, tag, bytes, .. } => {
                self.comm = Some(comm);
                Messages::add(&mut self.sent, peer, tag, bytes);
            }
            Kind::Post { comm, peer, tag, .. } => {
                self.comm = Some(comm);
                Messages::add(&mut self.posted, peer, tag, Bytes::UNKNOWN);
            }
            Kind::Received { peer, tag, bytes, .. } => Messages::add(&mut self.received, peer, tag, bytes),
            Kind::Completed { .. } => self.completed += 1,
            Kind::Depends { .. } => {}
            Kind::Collective { comm, .. } | Kind::Probed { comm, .. } => {
                (self.comm, self.operation) = (Some(comm), Some(kind));
            }
            _ => self.operation = self.operation.or(Some(kind)),
        }
    }

    /// Gives the next event these arguments.
    pub fn describe(&self, canvas: &mut Canvas) {
        let (definitions, packets) = (canvas.definitions, &mut canvas.packets);
        if self.result != 0 {
            packets.number("error", self.result);
        }
        if let Some(comm) = self.comm {
            let name = || packets.intern(Strings::ArgumentValues, &labels::communicator(definitions, comm));
            let name = *canvas.communicators.entry(comm).or_insert_with(name);
            packets.interned_text("communicator", name);
        }
        if let Some(sent) = &self.sent {
            sent.describe(packets, ["to", "tag", "sends"]);
            packets.known("bytes", sent.bytes);
        }
        // A call that both sends and receives needs two sets of names.
        let [tag, bytes] =
            if self.sent.is_some() { ["received_tag", "received_bytes"] } else { ["tag", "bytes"] };
        if let Some(messages) = self.received.as_ref().or(self.posted.as_ref()) {
            messages.describe(packets, ["from", tag, "receives"]);
        }
        if let Some(received) = &self.received {
            packets.known(bytes, received.bytes);
        }
        if self.completed > 0 {
            packets.number("completed", self.completed);
        }
        match self.operation {
            Some(Kind::Collective { pattern, root, sent, received, .. }) => {
                if matches!(pattern, Pattern::OneToAll | Pattern::AllToOne) {
                    packets.known("root", root.known());
                }
                if pattern != Pattern::Barrier {
                    packets.known("sent_bytes", sent.known()).known("received_bytes", received.known());
                }
            }
            Some(Kind::Probed { peer, tag: tag @ ANY_TAG.., .. }) => {
                _ = packets.known("found_from", peer.known()).number("found_tag", tag)
            }
            Some(Kind::Moved { bytes }) => _ = packets.known("bytes", bytes.known()),
            Some(Kind::Dropped { cancelled, .. }) => {
                packets.text("request", if cancelled { "cancelled" } else { "freed" });
            }
            Some(Kind::Control { level }) => _ = packets.number("level", level),
            Some(Kind::Fork { body, requested, .. }) => {
                packets.text("region", &labels::site(definitions, body));
                if requested != 0 {
                    packets.number("num_threads", requested);
                }
            }
            Some(Kind::Lock { lock }) => _ = packets.text("lock", &format!("{lock:#x}")),
            Some(Kind::Enqueue { queue, kind, name, bytes, memory, blocking, .. }) => {
                packets.text("command", labels::command(definitions, kind, name));
                packets
                    .number("queue", definitions.queues[queue].index)
                    .number("blocking", u8::from(blocking));
                transfer(packets, bytes, memory);
            }
            Some(Kind::AwaitQueue { queue }) => _ = packets.number("queue", definitions.queues[queue].index),
            _ => {}
        }
    }
}

/// Gives the next event what is known of a command's data.
pub(super) fn transfer(packets: &mut Packets, bytes: Bytes, memory: Memory) {
    if let Some(bytes @ 1..) = bytes.known() {
        packets.number("bytes", bytes);
    }
    if memory != Memory::Unknown {
        packets.text("memory", memory.name());
    }
}
