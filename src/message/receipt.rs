//! Receipts that only a holder of `acks.secrets` can make, and that any holder can check with no other state.
//!
//! A receipt is base64url of a signature, the send time in microseconds, and the row's id as text.

use anyhow::ensure;
use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use secrecy::ExposeSecret;

use crate::{
    config::{self, Acks},
    problem::problem,
    row::{RowId, Time},
};

const SHORTEST_SECRET: usize = 32;
/// In bytes: what the side table holds.
const LONGEST_ID: usize = 767;

/// The first half of an HMAC-SHA256. The whole would take more of a message's 4,096 bytes.
pub type Signature = [u8; 16];

/// What a true receipt says.
#[derive(Debug, PartialEq)]
pub struct Verified {
    pub signature: Signature,
    pub id: String,
    pub sent_at: Time,
}

pub struct ReceiptSigner {
    keys: Vec<hmac::Key>,
    /// Signed but not sent, so that a receipt from another outbox confirms no row of this one.
    scope: String,
}

impl ReceiptSigner {
    pub fn new(acks: &Acks, table: &str, id_prefix: &str) -> anyhow::Result<Self> {
        let mut keys = Vec::new();
        for secret in config::secrets("acks", &acks.secrets, acks.secrets_file.as_deref())? {
            let secret = secret.expose_secret().trim();
            ensure!(
                secret.len() >= SHORTEST_SECRET,
                problem!("acks.secrets: a secret needs at least {SHORTEST_SECRET} characters"; "make one with: openssl rand -base64 32")
            );
            keys.push(hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()));
        }
        Ok(Self { keys, scope: format!("outbox-relay receipt 1\0{table}\0{id_prefix}\0") })
    }

    /// `None` for an id that is too long to record.
    pub fn sign(&self, id: &RowId, sent_at: Time) -> Option<String> {
        let id = Some(id.to_string()).filter(|id| id.len() <= LONGEST_ID)?;
        let facts = [&sent_at.timestamp_micros().to_be_bytes(), id.as_bytes()].concat();
        let signature = self.signature(self.keys.first()?, &facts);
        Some(BASE64_URL_SAFE_NO_PAD.encode([signature.as_slice(), &facts].concat()))
    }

    pub fn verify(&self, receipt: &[u8]) -> Option<Verified> {
        let bytes = BASE64_URL_SAFE_NO_PAD.decode(receipt).ok()?;
        let (signature, facts): (&Signature, _) = bytes.split_first_chunk()?;
        self.keys.iter().find(|key| verify_slices_are_equal(&self.signature(key, facts), signature).is_ok())?;
        let (micros, id) = facts.split_first_chunk()?;
        let sent_at = Time::from_timestamp_micros(i64::from_be_bytes(*micros))?;
        Some(Verified { signature: *signature, id: String::from_utf8(id.to_vec()).ok()?, sent_at })
    }

    fn signature(&self, key: &hmac::Key, facts: &[u8]) -> Signature {
        let mut signer = hmac::Context::with_key(key);
        signer.update(self.scope.as_bytes());
        signer.update(facts);
        let tag = signer.sign();
        std::array::from_fn(|index| tag.as_ref()[index])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SENT_AT: Time = Time::from_timestamp(1_800_000_000, 123_456_000).unwrap();

    /// Each letter stands for a secret.
    fn receipt_signer(letters: &str, table: &str, id_prefix: &str) -> ReceiptSigner {
        let secrets = letters.chars().map(|letter| letter.to_string().repeat(32).into()).collect();
        ReceiptSigner::new(&Acks { secrets, ..Acks::default() }, table, id_prefix).unwrap()
    }

    /// Devices hold receipts across an upgrade. The value is from Python's `hmac`.
    #[test]
    fn the_format_is_stable() {
        assert_eq!(
            receipt_signer("a", "outbox", "").sign(&RowId::Integer(7), SENT_AT).unwrap(),
            "oGoBEqa4MsMPjnEzFuIRiQAGZRcommJANw"
        );
    }

    #[test]
    fn a_receipt_holds_only_unchanged_in_its_own_outbox_and_under_a_listed_secret() {
        let signer = receipt_signer("ab", "outbox", "");
        let receipt = signer.sign(&RowId::Integer(7), SENT_AT).unwrap().into_bytes();

        let verified = receipt_signer("ca", "outbox", "").verify(&receipt).unwrap();
        assert_eq!((&*verified.id, verified.sent_at), ("7", SENT_AT));
        for other in
            [receipt_signer("b", "outbox", ""), receipt_signer("a", "events", ""), receipt_signer("a", "outbox", "eu-")]
        {
            assert_eq!(other.verify(&receipt), None);
        }
        for index in 0..receipt.len() {
            assert_eq!(signer.verify(&receipt[..index]), None);
            for byte in (0..=255).filter(|byte| *byte != receipt[index]) {
                let mut changed = receipt.clone();
                changed[index] = byte;
                assert_eq!(signer.verify(&changed), None);
            }
        }
    }

    #[test]
    fn an_id_that_the_table_cannot_hold_gets_no_receipt() {
        let sign = |length| receipt_signer("a", "outbox", "").sign(&RowId::Text("x".repeat(length).into()), SENT_AT);
        assert!(sign(LONGEST_ID).is_some());
        assert_eq!(sign(LONGEST_ID + 1), None);
    }
}
