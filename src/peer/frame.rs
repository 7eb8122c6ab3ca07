//! The one framing of messages between nodes and in backups: a length of four big-endian bytes, and then the message.

use std::io;

use prost::Message;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::{Framed, LengthDelimitedCodec};

use super::stream::Stream;

pub fn encode_frame(message: &impl Message) -> Vec<u8> {
    let size = message.encoded_len();
    let mut frame = Vec::with_capacity(4 + size);
    frame.extend((size as u32).to_be_bytes());
    message.encode(&mut frame).expect("a vector grows as needed");
    frame
}

pub async fn write_frame(stream: &mut Stream, message: &impl Message) -> io::Result<()> {
    stream.write_all(&encode_frame(message)).await?;
    stream.flush().await
}

/// Reads one frame and no byte after it, so that the link can then be used in another way.
pub async fn read_frame<M: Message + Default>(stream: &mut Stream, max_size: u32) -> io::Result<M> {
    let size = stream.read_u32().await?;
    if size > max_size {
        let message = format!("a frame of {size} bytes is over the limit of {max_size}");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    let mut frame = vec![0; size as usize];
    stream.read_exact(&mut frame).await?;
    Ok(M::decode(bytes::Bytes::from(frame))?)
}

/// Turns the rest of a link into frames. Many frames can then share one read or write.
pub fn framed(link: Stream, max_size: u32) -> Framed<Stream, LengthDelimitedCodec> {
    LengthDelimitedCodec::builder().max_frame_length(max_size as usize).new_framed(link)
}
