//! Finds where the frames of a WebSocket end (RFC 6455, section 5.2), without looking at their payloads.

const CLOSE_OPCODE: u8 = 8;
/// The close code that asks a client to reconnect, which is registered as "Service Restart".
const SERVICE_RESTART: u16 = 1012;
const MAX_HEADER_SIZE: usize = 14;

/// The position within one direction of a WebSocket.
#[derive(Default)]
pub struct Frames {
    /// The bytes that have been seen of an incomplete header.
    header: Vec<u8>,
    /// The bytes of the current frame's payload that have yet to be seen.
    payload_left: u64,
    /// Whether a close frame has begun.
    pub has_closed: bool,
}

impl Frames {
    pub fn is_between_frames(&self) -> bool {
        self.header.is_empty() && self.payload_left == 0
    }

    /// Advances over `bytes` up to the end of one frame at most, and returns how many bytes that is.
    pub fn advance(&mut self, bytes: &[u8]) -> usize {
        let mut seen = 0;
        while self.payload_left == 0 && seen < bytes.len() {
            self.header.reserve_exact(MAX_HEADER_SIZE - self.header.len());
            self.header.push(bytes[seen]);
            seen += 1;
            if let Some(length) = payload_length(&self.header) {
                self.has_closed |= self.header[0] & 0x0f == CLOSE_OPCODE;
                self.header.clear();
                self.payload_left = length;
                break;
            }
        }
        let payload = self.payload_left.min((bytes.len() - seen) as u64);
        self.payload_left -= payload;
        seen + payload as usize
    }
}

/// Returns the length of a frame's payload, or `None` if `header` is not complete yet.
fn payload_length(header: &[u8]) -> Option<u64> {
    let second = *header.get(1)?;
    let mask_size = if second & 0x80 == 0 { 0 } else { 4 };
    let length_size = match second & 0x7f {
        126 => 2,
        127 => 8,
        _ => 0,
    };
    let extended = header.get(2..2 + length_size + mask_size)?[..length_size].iter();
    Some(match length_size {
        0 => (second & 0x7f).into(),
        _ => extended.fold(0, |length, byte| length << 8 | u64::from(*byte)),
    })
}

/// Returns a close frame with the code 1012. A frame for a server must have a `mask`.
pub fn restart_frame(mask: Option<[u8; 4]>) -> Vec<u8> {
    let [high, low] = SERVICE_RESTART.to_be_bytes();
    match mask {
        None => vec![0x80 | CLOSE_OPCODE, 2, high, low],
        Some(mask) => {
            [&[0x80 | CLOSE_OPCODE, 0x80 | 2][..], &mask, &[high ^ mask[0], low ^ mask[1]]].concat()
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio_tungstenite::tungstenite::protocol::frame::Frame;
    use tokio_tungstenite::tungstenite::protocol::frame::coding::{Data, OpCode};

    use super::*;

    #[test]
    fn every_frames_end_is_found_however_the_bytes_are_split() {
        let mut bytes = Vec::new();
        let mut ends = Vec::new();
        for (size, mask) in
            [0, 1, 125, 126, 65_535, 65_536].into_iter().flat_map(|size| [(size, None), (size, Some([1; 4]))])
        {
            let mut frame = Frame::message(vec![0x88; size], OpCode::Data(Data::Binary), true);
            frame.header_mut().mask = mask;
            frame.format(&mut bytes).unwrap();
            ends.push(bytes.len());
        }
        for piece_size in [1, 3, 7, 4096, bytes.len()] {
            let (mut frames, mut seen, mut found) = (Frames::default(), 0, Vec::new());
            while seen < bytes.len() {
                seen += frames.advance(&bytes[seen..bytes.len().min(seen + piece_size)]);
                found.extend(frames.is_between_frames().then_some(seen));
            }
            assert!(found == ends && !frames.has_closed);
            frames.advance(&restart_frame(Some([9; 4])));
            assert!(frames.has_closed && frames.is_between_frames());
        }
    }
}
