//! The rental service's application: pushes, and members who change their token or leave.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use chrono_tz::Asia::Seoul;
use fastrand::Rng;
use futures_util::future::join_all;
use mysql_async::prelude::Queryable;
use mysql_async::{Conn, Result};
use testkit::{Push, RentalDb};
use tokio::sync::RwLock;
use tokio::time::sleep;

use super::application::{Application, WRITERS, choose_expiry};
use super::audit::Outbox;
use super::history::Recipient;
use super::receiver::DEAD_TOKEN_PREFIX;
use super::{HEAD_START, TTL};

pub const OUTBOX: Outbox = Outbox {
    table: "notification_push_outbox",
    id: "notification_push_outbox_id",
    status: "delivery_status",
    hours_ahead_of_utc: 9,
};

/// A few members get many of the pushes and most of the changes, so that the two meet.
const BUSY_MEMBERS: usize = 5;

struct Rental<'a> {
    application: &'a Application,
    /// Locked for writing during a deletion. With that, and with one task changing members, the application's
    /// transactions cannot deadlock among themselves: any deadlock has a relay in it.
    members: RwLock<Vec<u64>>,
    deleted: RefCell<HashSet<u64>>,
}

/// Writes until the run stops. Returns the members whose deletion was asked for.
pub async fn write(db: &RentalDb, application: &Application, rng: &mut Rng) -> HashSet<u64> {
    let members = RwLock::new(db.add_members(application.plan.recipients).await);
    let rental = &Rental { application, members, deleted: RefCell::default() };
    let pushes = join_all((0..WRITERS).map(|_| {
        let mut rng = rng.fork();
        application.repeat(async move |[conn]| rental.push(conn, &mut rng).await)
    }));
    tokio::join!(pushes, application.repeat(async |[conn]| rental.change_member(conn, rng).await));
    rental.deleted.take()
}

impl Rental<'_> {
    async fn push(&self, conn: &mut Conn, rng: &mut Rng) -> Result<()> {
        let count = self.application.next_batch(rng).await;
        let members = self.members.read().await;
        let receivers: Vec<_> = (0..count).map(|_| members[choose_place(rng, 0.1, members.len())]).collect();
        let expires_at = choose_expiry(rng);
        let created_at = (expires_at - TTL).with_timezone(&Seoul).naive_local();
        // A notice to the admins names no member, so deleting one only cascades.
        let push = Push::to_all(&receivers).kind("ADMIN_RETURN_APPLY").values("member 1,1,umbrella");

        conn.query_drop("BEGIN").await?;
        let first_id = push.created_at(created_at).next_retry_at(created_at + HEAD_START).write(conn).await?;
        let rows = self.application.inserted(first_id, receivers.into_iter().map(Recipient::Member), expires_at);
        if rng.u8(..10) == 0 {
            sleep(Duration::from_millis(rng.u64(..200))).await;
        }
        self.application.finish(conn, rows, rng).await
    }

    async fn change_member(&self, conn: &mut Conn, rng: &mut Rng) -> Result<()> {
        sleep(Duration::from_millis(rng.u64(..60))).await;
        let place = choose_place(rng, 0.9, self.application.plan.recipients);
        let token = match rng.u8(..100) {
            0..3 => return self.replace_member(conn, place, rng).await,
            3..5 => None,
            5..25 => Some(format!("{DEAD_TOKEN_PREFIX}{}", rng.u64(..))),
            _ => Some(format!("live-{}", rng.u64(..))),
        };
        let member = self.members.read().await[place];
        conn.exec_drop("UPDATE member SET fcm_token = ? WHERE member_id = ?", (token, member)).await
    }

    async fn replace_member(&self, conn: &mut Conn, place: usize, rng: &mut Rng) -> Result<()> {
        let mut members = self.members.write().await;
        let sql = "INSERT INTO member (name, student_id, role, fcm_token, created_at, updated_at) \
                   VALUES ('new member', UUID(), 'USER', ?, NOW(), NOW())";
        conn.exec_drop(sql, (format!("live-{}", rng.u64(..)),)).await?;
        let leaver = std::mem::replace(&mut members[place], conn.last_insert_id().expect("the member's id"));
        self.deleted.borrow_mut().insert(leaver);
        conn.exec_drop("DELETE FROM member WHERE member_id = ?", (leaver,)).await
    }
}

fn choose_place(rng: &mut Rng, busy_share: f64, members: usize) -> usize {
    let among = if rng.f64() < busy_share { BUSY_MEMBERS } else { members };
    rng.usize(..among)
}
