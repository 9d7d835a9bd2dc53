//! Compresses small chunks together, for a sink that holds many in memory. No file contains a bundle.

use prost::Message;

use crate::chunk::{Chunk, MAX_RAW_BYTES};
use crate::schema::{ChunkHeader, ChunkKind};

#[derive(Message)]
struct Bundle {
    #[prost(message, repeated, tag = "1")]
    headers: Vec<ChunkHeader>,
    #[prost(bytes = "vec", repeated, tag = "2")]
    bodies: Vec<Vec<u8>>,
}

impl Chunk {
    /// One chunk that holds `chunks`, which are undamaged and unpack to well under [`MAX_RAW_BYTES`] in all.
    pub fn bundle(chunks: impl IntoIterator<Item = Self>) -> Self {
        let (mut bundle, mut zstd) = (Bundle::default(), zstd::bulk::Decompressor::new().ok());
        for Self { mut header, mut body } in chunks {
            // Compressed bodies and checksums have nothing in common with their neighbours.
            let size = (header.raw_size as usize).min(MAX_RAW_BYTES);
            if size > 0
                && let Some(raw) = zstd.as_mut().and_then(|zstd| zstd.decompress(&body, size).ok())
            {
                (header.raw_size, body) = (0, raw);
            }
            bundle.headers.push(ChunkHeader { body_crc: 0, ..header });
            bundle.bodies.push(body);
        }
        Self::of(ChunkKind::Unspecified, &bundle)
    }

    /// The chunks that [`Self::bundle`] was given, with their bodies unpacked.
    pub fn unbundle(&self) -> impl Iterator<Item = Self> + use<> {
        let Bundle { headers, bodies } = self.message().unwrap_or_default();
        let seal = |(header, body): (_, Vec<u8>)| Self {
            header: ChunkHeader { body_crc: crc32fast::hash(&body), ..header },
            body,
        };
        headers.into_iter().zip(bodies).map(seal)
    }
}
