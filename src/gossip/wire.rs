//! Encodes packets as protocol buffers. Fields are tagged, so adjacent releases can share a cluster.
//!
//! Decoding validates every field, so the state machine never sees a partly valid packet.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use prost::{Enumeration, Message};

use super::member::MAX_APP_ERROR_SIZE;
use super::{Body, Contact, Damping, Member, Packet, Profile, StoreProfile, Update};
use crate::config::{MAX_WEIGHT, Name};

/// The exclusive bound on incarnations, epochs and store ids. No real cluster reaches the bound, so a higher number
/// means corruption. Incrementing a lower number cannot overflow.
const MAX_COUNT: u64 = 1 << 53;

#[derive(Clone, PartialEq, Message)]
pub struct WirePacket {
    #[prost(message, optional, tag = "1")]
    from: Option<WireContact>,
    #[prost(fixed64, tag = "2")]
    checksum: u64,
    #[prost(enumeration = "Kind", tag = "3")]
    kind: i32,
    /// The body's numeric field, if it has one: a probe id, an uptime in microseconds, or a boolean.
    #[prost(uint64, tag = "4")]
    number: u64,
    /// The target of a ping-req, or the subject of a flap vote.
    #[prost(message, optional, tag = "5")]
    target: Option<WireContact>,
    #[prost(message, repeated, tag = "6")]
    updates: Vec<WireUpdate>,
    #[prost(uint64, tag = "7")]
    store: u64,
}

/// The variant of a [`Body`].
#[derive(Clone, Copy, Debug, Enumeration)]
enum Kind {
    Gossip = 0,
    Ping = 1,
    Ack = 2,
    PingReq = 3,
    Nack = 4,
    Sync = 5,
    SyncReply = 6,
    Challenge = 7,
    ChallengeReply = 8,
    FlapPoll = 9,
    FlapVote = 10,
    Drain = 11,
}

#[derive(Clone, PartialEq, Message)]
struct WireContact {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(fixed64, tag = "2")]
    instance: u64,
    #[prost(bytes, tag = "3")]
    address: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
struct WireUpdate {
    #[prost(message, optional, tag = "1")]
    contact: Option<WireContact>,
    #[prost(uint64, tag = "2")]
    incarnation: u64,
    #[prost(int32, tag = "3")]
    state: i32,
    #[prost(bytes, tag = "4")]
    gateway: Vec<u8>,
    #[prost(bytes, tag = "5")]
    api: Vec<u8>,
    #[prost(uint32, tag = "6")]
    weight: u32,
    #[prost(string, tag = "7")]
    version: String,
    #[prost(int32, tag = "8")]
    app: i32,
    #[prost(string, repeated, tag = "9")]
    suspected_by: Vec<String>,
    #[prost(uint64, tag = "10")]
    listed_for_ms: u64,
    #[prost(bool, tag = "11")]
    is_drained: bool,
    #[prost(bool, tag = "12")]
    is_stopping: bool,
    #[prost(fixed32, tag = "13")]
    routes_checksum: u32,
    #[prost(uint64, tag = "14")]
    damping_epoch: u64,
    #[prost(bool, tag = "15")]
    is_damped: bool,
    #[prost(float, tag = "16")]
    flap_score: f32,
    #[prost(message, required, tag = "17")]
    store: StoreProfile,
    #[prost(bool, tag = "18")]
    is_app_hung: bool,
    #[prost(bool, tag = "19")]
    is_retired: bool,
    #[prost(bool, tag = "20")]
    is_stuck: bool,
    #[prost(string, tag = "21")]
    app_error: String,
    #[prost(string, tag = "22")]
    untrusted_proxy: String,
}

impl Packet {
    pub fn encode(&self) -> Vec<u8> {
        WirePacket::from(self).encode_to_vec()
    }

    pub fn decode(bytes: &[u8]) -> Option<Self> {
        WirePacket::decode(bytes).ok()?.validate()
    }
}

impl Update {
    /// The encoded size of this update in a packet, including its tag and length.
    pub(super) fn size(&self) -> usize {
        prost::encoding::message::encoded_len(6, &WireUpdate::from(self))
    }
}

impl From<&Packet> for WirePacket {
    fn from(packet: &Packet) -> Self {
        let (kind, number, target) = match &packet.body {
            Body::Gossip => (Kind::Gossip, 0, None),
            Body::Ping { probe } => (Kind::Ping, *probe, None),
            Body::Ack { probe } => (Kind::Ack, *probe, None),
            Body::PingReq { probe, target } => (Kind::PingReq, *probe, Some(target.into())),
            Body::Nack { probe } => (Kind::Nack, *probe, None),
            Body::FlapPoll { subject } => (Kind::FlapPoll, 0, Some(subject.into())),
            Body::FlapVote { subject } => (Kind::FlapVote, 0, Some(subject.into())),
            Body::Drain { is_drained } => (Kind::Drain, (*is_drained).into(), None),
            Body::Sync => (Kind::Sync, 0, None),
            Body::SyncReply => (Kind::SyncReply, 0, None),
            Body::Challenge { uptime } => (Kind::Challenge, uptime.as_micros() as u64, None),
            Body::ChallengeReply { challenger_stays } => {
                (Kind::ChallengeReply, (*challenger_stays).into(), None)
            }
        };
        let updates = packet.updates.iter().map(Into::into).collect();
        Self {
            from: Some((&packet.from).into()),
            checksum: packet.checksum,
            store: packet.store,
            kind: kind.into(),
            number,
            target,
            updates,
        }
    }
}

impl WirePacket {
    pub fn validate(self) -> Option<Packet> {
        let number = self.number;
        let body = match Kind::try_from(self.kind).ok()? {
            Kind::Gossip => Body::Gossip,
            Kind::Ping => Body::Ping { probe: number },
            Kind::Ack => Body::Ack { probe: number },
            Kind::PingReq => Body::PingReq { probe: number, target: self.target?.validate()? },
            Kind::Nack => Body::Nack { probe: number },
            Kind::FlapPoll => Body::FlapPoll { subject: self.target?.validate()? },
            Kind::FlapVote => Body::FlapVote { subject: self.target?.validate()? },
            Kind::Drain => Body::Drain { is_drained: number != 0 },
            Kind::Sync => Body::Sync,
            Kind::SyncReply => Body::SyncReply,
            Kind::Challenge => Body::Challenge { uptime: Duration::from_micros(number) },
            Kind::ChallengeReply => Body::ChallengeReply { challenger_stays: number != 0 },
        };
        let updates = self.updates.into_iter().map(WireUpdate::validate).collect::<Option<_>>()?;
        Some(Packet {
            from: self.from?.validate()?,
            checksum: self.checksum,
            store: Some(self.store).filter(|id| *id < MAX_COUNT)?,
            body,
            updates,
        })
    }
}

impl From<&Contact> for WireContact {
    fn from(contact: &Contact) -> Self {
        Self {
            name: contact.name.to_string(),
            instance: contact.instance,
            address: encode_address(contact.address),
        }
    }
}

impl WireContact {
    fn validate(self) -> Option<Contact> {
        Some(Contact {
            name: self.name.parse().ok()?,
            instance: self.instance,
            address: decode_address(&self.address)?,
        })
    }
}

impl From<&Update> for WireUpdate {
    fn from(Update { member, suspected_by, listed_for, damping }: &Update) -> Self {
        let profile = &member.profile;
        Self {
            contact: Some((&member.contact()).into()),
            incarnation: member.incarnation,
            state: member.state.into(),
            gateway: encode_address(profile.gateway),
            api: encode_address(profile.api),
            weight: profile.weight,
            version: profile.version.clone(),
            app: profile.app.into(),
            suspected_by: suspected_by.iter().map(Name::to_string).collect(),
            listed_for_ms: listed_for.as_millis() as u64,
            is_app_hung: profile.is_app_hung,
            is_drained: profile.is_drained,
            is_retired: profile.is_retired,
            is_stuck: profile.is_stuck,
            app_error: profile.app_error.clone(),
            untrusted_proxy: profile.untrusted_proxy.map(|address| address.to_string()).unwrap_or_default(),
            is_stopping: profile.is_stopping,
            routes_checksum: profile.routes_checksum,
            store: profile.store,
            damping_epoch: damping.epoch,
            is_damped: damping.is_damped,
            flap_score: if damping.is_damped { damping.score as f32 } else { 0.0 },
        }
    }
}

impl WireUpdate {
    fn validate(self) -> Option<Update> {
        let Contact { name, instance, address } = self.contact?.validate()?;
        let is_printable =
            |text: &String| text.len() <= 64 && text.bytes().all(|byte| byte.is_ascii_graphic());
        let profile = Profile {
            peer: address,
            gateway: decode_address(&self.gateway)?,
            api: decode_address(&self.api)?,
            weight: Some(self.weight).filter(|weight| (1..=MAX_WEIGHT).contains(weight))?,
            version: Some(self.version).filter(is_printable)?,
            app: self.app.try_into().ok()?,
            is_app_hung: self.is_app_hung,
            is_drained: self.is_drained,
            is_retired: self.is_retired,
            is_stuck: self.is_stuck,
            app_error: Some(self.app_error).filter(|error| error.len() <= MAX_APP_ERROR_SIZE)?,
            untrusted_proxy: self.untrusted_proxy.parse().ok(),
            is_stopping: self.is_stopping,
            routes_checksum: self.routes_checksum,
            store: self.store,
        };
        let incarnation = Some(self.incarnation).filter(|incarnation| *incarnation < MAX_COUNT)?;
        Some(Update {
            member: Member { name, instance, incarnation, state: self.state.try_into().ok()?, profile }
                .into(),
            suspected_by: self.suspected_by.iter().map(|name| name.parse().ok()).collect::<Option<_>>()?,
            listed_for: Duration::from_millis(self.listed_for_ms),
            damping: Damping {
                epoch: Some(self.damping_epoch).filter(|epoch| *epoch < MAX_COUNT)?,
                is_damped: self.is_damped,
                score: Some(self.flap_score.into()).filter(|score: &f64| score.is_finite())?,
            },
        })
    }
}

/// Encodes an address as its 4 or 16 octets, followed by the port in big-endian order.
fn encode_address(address: SocketAddr) -> Vec<u8> {
    let port = address.port().to_be_bytes();
    match address.ip() {
        IpAddr::V4(ip) => [&ip.octets()[..], &port].concat(),
        IpAddr::V6(ip) => [&ip.octets()[..], &port].concat(),
    }
}

fn decode_address(bytes: &[u8]) -> Option<SocketAddr> {
    let (ip, port) = bytes.split_last_chunk()?;
    let ip =
        <[u8; 4]>::try_from(ip).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(ip).map(IpAddr::from));
    Some(SocketAddr::new(ip.ok()?, u16::from_be_bytes(*port)))
}
