//! Protobuf written field by field into one buffer. An export has millions of small messages, and building
//! each as a tree of structs first would cost more than all the rest.

#[inline(always)]
fn encode_varint(mut value: u64, bytes: &mut Vec<u8>) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

#[derive(Default)]
pub(crate) struct Wire {
    pub bytes: Vec<u8>,
}

impl Wire {
    #[inline(always)]
    fn key(&mut self, field: u32, wire_type: u32) {
        encode_varint((field << 3 | wire_type).into(), &mut self.bytes);
    }

    #[inline(always)]
    pub fn uint(&mut self, field: u32, value: impl Into<u64>) -> &mut Self {
        self.key(field, 0);
        encode_varint(value.into(), &mut self.bytes);
        self
    }

    pub fn fixed(&mut self, field: u32, value: u64) -> &mut Self {
        self.key(field, 1);
        self.bytes.extend(value.to_le_bytes());
        self
    }

    pub fn text(&mut self, field: u32, value: impl AsRef<[u8]>) -> &mut Self {
        let value = value.as_ref();
        self.key(field, 2);
        encode_varint(value.len() as u64, &mut self.bytes);
        self.bytes.extend_from_slice(value);
        self
    }

    pub fn packed(&mut self, field: u32, values: impl IntoIterator<Item = u64>) -> &mut Self {
        self.message(field, |list| {
            values.into_iter().for_each(|value| encode_varint(value, &mut list.bytes));
            list
        })
    }

    /// Appends the message that `fill` writes.
    #[inline(always)]
    pub fn message(&mut self, field: u32, fill: impl FnOnce(&mut Self) -> &mut Self) -> &mut Self {
        self.key(field, 2);
        // Nearly every message is short enough for a length of one byte.
        let at = self.bytes.len();
        self.bytes.push(0);
        fill(self);
        match self.bytes.len() - at - 1 {
            length @ 0..128 => self.bytes[at] = length as u8,
            length => {
                let mut prefix = Vec::new();
                encode_varint(length as u64, &mut prefix);
                self.bytes.splice(at..=at, prefix);
            }
        }
        self
    }

    /// Appends fields that were written elsewhere.
    pub fn append(&mut self, fields: &Self) -> &mut Self {
        self.bytes.extend_from_slice(&fields.bytes);
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nested_lengths_are_right_on_both_sides_of_one_byte() {
        for size in [0, 125, 126, 127, 128, 20_000] {
            let (mut inner, mut nested, mut flat) = (Wire::default(), Wire::default(), Wire::default());
            inner.text(1, vec![7; size]);
            nested.message(300, |message| message.append(&inner));
            flat.text(300, &inner.bytes);
            assert_eq!(nested.bytes, flat.bytes);
        }
    }
}
