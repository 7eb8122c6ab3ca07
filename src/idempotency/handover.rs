//! Lets an actor's owner store a request's reply, in one step with the turn's save.
//!
//! The entry node claims the key as for any request, and describes the claim in a header. If the turn commits a save,
//! the owner says so in the reply, and the entry node has nothing left to store.

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Response};

use super::machine::{Claim, Ending, TurnOutcome};
use super::reply::read_ending;
use crate::proxy::{Failure, Reply};
use crate::resilience::Account;

/// The header that carries a [`TurnClaim`] to the actor's owner. No app sees it.
pub const RINGWAY_CLAIM: HeaderName = HeaderName::from_static("ringway-claim");
/// The header with which the owner says that it has stored the reply. Its value is the claim's token, so an app cannot
/// forge it.
const RINGWAY_COMMITTED: HeaderName = HeaderName::from_static("ringway-committed");

/// What an actor's owner needs to know of a claim. The header holds the fields in order, separated by spaces.
pub struct TurnClaim {
    row: String,
    fingerprint: Bytes,
    token: u64,
    reply_room: u64,
}

impl Claim {
    pub(super) fn to_header(&self, reply_room: u64) -> HeaderValue {
        let fingerprint = BASE64_STANDARD.encode(&self.fingerprint);
        format!("{} {fingerprint} {} {reply_room}", self.row, self.token).try_into().expect("plain text")
    }

    /// Whether the actor's owner has stored this reply. The header that says so is removed.
    pub(super) fn is_committed_by(&self, reply: &mut Response<Reply>) -> bool {
        reply
            .headers_mut()
            .remove(RINGWAY_COMMITTED)
            .is_some_and(|token| token == HeaderValue::from(self.token))
    }
}

impl TurnClaim {
    /// Removes the claim from a request's headers.
    pub fn take(headers: &mut HeaderMap) -> Option<Self> {
        let header = headers.remove(RINGWAY_CLAIM)?;
        let mut words = header.to_str().ok()?.split(' ');
        Some(Self {
            row: words.next()?.into(),
            fingerprint: BASE64_STANDARD.decode(words.next()?).ok()?.into(),
            token: words.next()?.parse().ok()?,
            reply_room: words.next()?.parse().ok()?,
        })
    }

    /// Reads as much of a successful reply as can be stored. Returns the outcome to commit, and the reply to send once
    /// that is committed.
    pub async fn read_outcome(
        self,
        reply: Response<Reply>,
        memory: &Account,
    ) -> Result<(TurnOutcome, Response<Reply>), Failure> {
        let (ending, result) = read_ending(Ok(reply), self.reply_room, memory).await;
        let mut reply = result?;
        reply.headers_mut().insert(RINGWAY_COMMITTED, self.token.into());
        let ending = ending.unwrap_or(Ending::Unknown);
        Ok((TurnOutcome { row: self.row, fingerprint: self.fingerprint, ending }, reply))
    }
}
