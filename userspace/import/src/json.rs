//! Streams the events of a profile's JSON, plain or gzipped.

use std::cell::Cell;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::Value;
use serde_json::value::RawValue;
use weft_proto::Progress;

use crate::error::Fault;

const MAX_FILE_BYTES: u64 = 256 << 30;
const MAX_EVENT_BYTES: usize = 64 << 20;
const GZIP: &[u8] = b"\x1f\x8b";
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// A string, which the profiler does not always keep to UTF-8.
#[derive(Default)]
pub struct Text(pub String);

impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        struct Bytes;
        impl Visitor<'_> for Bytes {
            type Value = Text;

            fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
                out.write_str("a string")
            }

            fn visit_bytes<E>(self, bytes: &[u8]) -> Result<Text, E> {
                Ok(Text(String::from_utf8_lossy(bytes).into()))
            }
        }
        input.deserialize_bytes(Bytes)
    }
}

/// One of `traceEvents`. Its times are kept as text, since a double cannot hold them to the nanosecond.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Event {
    pub ph: Text,
    pub cat: Text,
    pub name: Text,
    pub pid: Value,
    pub tid: Value,
    pub ts: Option<Box<RawValue>>,
    pub dur: Option<Box<RawValue>>,
    pub args: Option<Box<Arguments>>,
}

/// Their types differ between releases and vendors.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Arguments {
    pub name: Value,
    pub correlation: Value,
    pub device: Value,
    pub stream: Value,
    pub bytes: Value,
    pub grid: Value,
    pub block: Value,
    pub wait_on_stream: Value,
    pub wait_on_cuda_event_record_corr_id: Value,
    #[serde(rename = "Collective name")]
    pub collective: Value,
    #[serde(rename = "Process Group Name")]
    pub group: Value,
    #[serde(rename = "Process Group Ranks")]
    pub ranks: Value,
    #[serde(rename = "In msg nelems")]
    pub elements: Value,
    pub dtype: Value,
}

/// What a profile has besides its events.
#[derive(Default)]
pub struct Header {
    pub distributed: Value,
    pub devices: Value,
    pub base_time: Value,
}

/// A time in microseconds, as nanoseconds.
pub fn nanoseconds(number: &RawValue) -> Option<i64> {
    let text = number.get().trim_matches('"');
    if text.contains(['e', 'E', '-']) {
        return text
            .parse::<f64>()
            .ok()
            .map(|micro| micro * 1e3)
            .filter(|ns| ns.abs() < 1e19)
            .map(|ns| ns as i64);
    }
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = fraction
        .chars()
        .chain(['0'; 3])
        .take(3)
        .try_fold(0, |sum, digit| Some(sum * 10 + digit.to_digit(10)?));
    whole.parse::<i64>().ok()?.checked_mul(1000)?.checked_add(digits?.into())
}

/// The size of the file at `path`, unless that or its two ends already show a fault.
pub fn check_whole(path: &Path) -> Result<u64, Fault> {
    let about = path.metadata().map_err(Fault::Unreadable)?;
    if about.len() > MAX_FILE_BYTES {
        return Err(Fault::Oversized("the limit is 256 GiB"));
    }
    if about.is_file() {
        let (file, mut ends) = (File::open(path).map_err(Fault::Unreadable)?, [[b' '; 64]; 2]);
        for (end, offset) in ends.iter_mut().zip([0, about.len().saturating_sub(64)]) {
            file.read_at(end, offset).map_err(Fault::Unreadable)?;
        }
        if ends[0].starts_with(b"{") && ends[1].trim_ascii_end().last().is_some_and(|last| *last != b'}') {
            return Err(Fault::Cut);
        }
    }
    Ok(about.len())
}

/// Calls `note` with the length of each read, and fails if that does.
struct Watched<R, F>(R, F);

impl<R: Read, F: FnMut(usize) -> io::Result<()>> Read for Watched<R, F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).and_then(|count| (self.1)(count).map(|()| count))
    }
}

struct Reader<'a> {
    /// The bytes since the last event.
    pending: &'a Cell<usize>,
    /// Returns whether to go on.
    each: &'a mut dyn FnMut(Event) -> bool,
    has_events: bool,
}

struct Events<'a, 'b>(&'a mut Reader<'b>);

impl<'de> DeserializeSeed<'de> for Events<'_, '_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Events<'_, '_> {
    type Value = ();

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<(), A::Error> {
        self.0.has_events = true;
        while let Some(event) = list.next_element()? {
            self.0.pending.set(0);
            if !(self.0.each)(event) {
                return Err(de::Error::custom("stopped"));
            }
        }
        Ok(())
    }
}

impl<'de> Visitor<'de> for &mut Reader<'_> {
    type Value = Header;

    fn expecting(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str("an object")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
        let mut header = Header::default();
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "traceEvents" => map.next_value_seed(Events(self))?,
                "distributedInfo" => header.distributed = map.next_value()?,
                "deviceProperties" => header.devices = map.next_value()?,
                "baseTimeNanoseconds" => header.base_time = map.next_value()?,
                _ => _ = map.next_value::<IgnoredAny>()?,
            }
        }
        Ok(header)
    }
}

fn fault_of(error: io::Error) -> Fault {
    match error.kind() {
        io::ErrorKind::UnexpectedEof => Fault::Cut,
        io::ErrorKind::FileTooLarge => Fault::Oversized("one event has over 64 MiB"),
        io::ErrorKind::InvalidData | io::ErrorKind::InvalidInput => Fault::Damaged(error.to_string()),
        _ => Fault::Unreadable(error),
    }
}

/// Gives `each` the events in the file at `path`, until it returns false.
pub fn read(path: &Path, progress: &Progress, each: &mut dyn FnMut(Event) -> bool) -> Result<Header, Fault> {
    let count = |bytes| {
        progress.advance(bytes as u64);
        Ok(())
    };
    let mut file = BufReader::new(Watched(File::open(path).map_err(Fault::Unreadable)?, count));
    let text: Box<dyn Read> = match file.fill_buf().map_err(fault_of)?.starts_with(GZIP) {
        true => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        false => Box::new(file),
    };
    let pending = Cell::new(0);
    let limit = |bytes| {
        pending.set(pending.get() + bytes);
        if pending.get() > MAX_EVENT_BYTES { Err(io::ErrorKind::FileTooLarge.into()) } else { Ok(()) }
    };
    let mut text = BufReader::with_capacity(64 << 10, Watched(text, limit));
    let start = text.fill_buf().map_err(fault_of)?;
    let mark = if start.starts_with(BYTE_ORDER_MARK) { BYTE_ORDER_MARK.len() } else { 0 };
    match start[mark..].trim_ascii_start() {
        [b'{', ..] => text.consume(mark),
        [] => return Err(Fault::Foreign("it is empty")),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => {
            return Err(Fault::Foreign("it has been saved as UTF-16, and must be UTF-8"));
        }
        other if other.starts_with(weft_proto::MAGIC) => {
            return Err(Fault::Foreign("it is weft's own, and needs no import"));
        }
        _ => return Err(Fault::Foreign("it is no JSON object")),
    }
    let (mut input, mut reader) =
        (serde_json::Deserializer::from_reader(text), Reader { pending: &pending, each, has_events: false });
    match input.deserialize_map(&mut reader).and_then(|header| input.end().map(|()| header)) {
        Ok(header) if reader.has_events => Ok(header),
        Err(error) if error.is_io() || error.is_eof() => Err(fault_of(error.into())),
        Err(error) if reader.has_events => Err(Fault::Damaged(error.to_string())),
        _ => Err(Fault::Foreign("it has no list of traceEvents")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_exact_to_the_nanosecond() {
        let read = |text: &str| nanoseconds(&RawValue::from_string(text.into()).unwrap());
        assert_eq!(read("1712867402348256.123"), Some(1_712_867_402_348_256_123));
        assert_eq!(
            ["105.0", "4.96", "0.0009", "1.5e3", "-2", "\"7\""].map(read),
            [105_000, 4960, 0, 1_500_000, -2000, 7000].map(Some)
        );
        assert_eq!(["null", "99999999999999999999", "1e300"].map(read), [None; 3]);
    }
}
