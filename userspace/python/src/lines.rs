//! Decodes a code object's table of lines, which has had three formats.

/// The line of the instruction `offset` bytes into a code object of Python 3.`minor`. `None` if it has none.
pub fn line_at(minor: u32, table: &[u8], first_line: i32, offset: i32) -> Option<u32> {
    let line = match minor {
        // The frame has yet to start.
        _ if offset < 0 => first_line,
        9 => in_lnotab(table, first_line, offset),
        10 => in_ranges(table, first_line, offset)?,
        _ => in_locations(table, first_line, offset)?,
    };
    line.try_into().ok()
}

/// Each pair moves on by so many bytes, and then by so many lines.
fn in_lnotab(table: &[u8], mut line: i32, mut left: i32) -> i32 {
    for &[bytes, lines] in table.as_chunks().0 {
        left -= i32::from(bytes);
        if left < 0 {
            break;
        }
        line = line.wrapping_add((lines as i8).into());
    }
    line
}

/// Each pair is a range of so many bytes, and how far its line is from the one before.
fn in_ranges(table: &[u8], mut line: i32, mut left: i32) -> Option<i32> {
    for &[bytes, lines] in table.as_chunks().0 {
        let step = Some(lines as i8).filter(|&step| step != i8::MIN);
        (line, left) = (line.wrapping_add(step.unwrap_or(0).into()), left - i32::from(bytes));
        if left < 0 {
            return step.and(Some(line));
        }
    }
    None
}

/// Each entry starts with the only byte that has its top bit set, and covers one to eight 2-byte code units.
fn in_locations(table: &[u8], mut line: i32, mut left: i32) -> Option<i32> {
    const NO_LOCATION: u8 = 15;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        let (head, rest) = entry.split_first()?;
        let form = head >> 3 & 15;
        line = line.wrapping_add(match form {
            10..=12 => i32::from(form) - 10,
            13 | 14 => signed_varint(rest),
            _ => 0,
        });
        left -= 2 * (i32::from(head & 7) + 1);
        if left < 0 {
            return (form != NO_LOCATION).then_some(line);
        }
    }
    None
}

/// Six bits a byte, lowest first, of which the very lowest is the sign.
fn signed_varint(bytes: &[u8]) -> i32 {
    let length = bytes.iter().take_while(|&&byte| byte & 64 != 0).count() + 1;
    let value = bytes.iter().take(length).rev().fold(0u32, |value, byte| value << 6 | u32::from(byte & 63));
    (value >> 1) as i32 * if value & 1 == 0 { 1 } else { -1 }
}

#[test]
fn each_format_gives_its_lines() {
    let lines =
        |minor, table: &[u8]| [-2, 0, 2, 4, 6, 8].map(|at| line_at(minor, table, 50, at).unwrap_or(0));
    assert_eq!(lines(9, &[0, 1, 4, 127, 0, 3, 2, 0xfe]), [50, 51, 51, 181, 179, 179]);
    assert_eq!(lines(10, &[2, 1, 2, 0x80, 0, 127, 4, 0xff]), [50, 51, 0, 177, 177, 0]);
    assert_eq!(lines(11, &[0xd8, 4, 9, 0xf8, 0xf0, 0x48, 3, 0, 1, 1, 0xe8, 3]), [50, 51, 0, 151, 150, 0]);
}
