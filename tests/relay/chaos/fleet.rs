//! The three relays. They share a configuration but for their MySQL user, proxy and fake destination.

use std::any::Any;
use std::cell::{Ref, RefCell};

use testkit::{Database, Proxy, Relay, RelayCommand};

use super::history::{History, Slot};
use super::{BACKOFF, DATABASE_TIMEOUT, HEAD_START, LEASE, TIMEOUT, TTL, audit};

pub const SLOTS: usize = 3;

pub struct Station {
    pub slot: Slot,
    pub proxy: Proxy,
    command: RelayCommand,
    /// The last one runs. The others are kept for their logs.
    relays: RefCell<Vec<Relay>>,
    _fake: Box<dyn Any>,
}

impl Station {
    /// `command` points at `fake`.
    pub async fn start(db: &Database, slot: Slot, command: RelayCommand, fake: Box<dyn Any>) -> Self {
        let proxy = Proxy::to(db.server().address());
        let user = audit::user_of(slot);
        copy_user(db, &user).await;
        let command = command
            .set("database.url", format!("mysql://{user}:{}@{}/{}", Database::PASSWORD, proxy.address(), db.name()))
            .set("database.timeout", format!("{DATABASE_TIMEOUT:?}"))
            .set("dispatch.lease", format!("{LEASE:?}"))
            .set("dispatch.timeout", format!("{TIMEOUT:?}"))
            .set("dispatch.max_in_flight", 100)
            .set("poller.head_start", format!("{HEAD_START:?}"))
            .set("retry.ttl", format!("{TTL:?}"))
            .set("retry.slow_lane", "0s")
            .set("retry.backoff", format!("{:?}", BACKOFF.map(|step| format!("{step:?}"))));
        let relays = RefCell::new(vec![command.start().await]);
        Self { slot, proxy, command, relays, _fake: fake }
    }

    pub fn relay(&self) -> Ref<'_, Relay> {
        Ref::map(self.relays.borrow(), |relays| relays.last().expect("a relay"))
    }

    /// Does not wait for it to be ready: MySQL may be away.
    pub fn start_again(&self) {
        self.relays.borrow_mut().push(self.command.spawn(&["run"]));
    }

    /// Waits for the relay to have recovered, and stops it in order, so that it writes every result that it holds.
    pub async fn finish(self, history: &mut History) {
        let relays = self.relays.into_inner();
        for relay in &relays {
            if let Some(status) = relay.exit_status().filter(|status| !was_killed(*status)) {
                let log = relay.logs();
                let last_line = log.lines().last().unwrap_or_default();
                history.unplanned_exits.push(format!("relay {}, {status}: {last_line}", self.slot));
            }
        }
        if let Some(relay) = relays.last().filter(|relay| relay.exit_status().is_none()) {
            relay.wait_until_ready().await;
            relay.wait_for_metric("binlog_connected", &[], 1.0).await;
            assert!(relay.terminate().await.success());
        }
        history.logs.extend(relays.iter().map(|relay| (self.slot, relay.logs())));
    }
}

fn was_killed(status: std::process::ExitStatus) -> bool {
    std::os::unix::process::ExitStatusExt::signal(&status) == Some(testkit::Signal::SIGKILL as i32)
}

/// Makes a user with the grants of the database's own.
async fn copy_user(db: &Database, user: &str) {
    db.execute(&format!("CREATE USER {user} IDENTIFIED BY '{}'", Database::PASSWORD)).await;
    for grant in db.query::<String>(&format!("SHOW GRANTS FOR {}", db.name())).await {
        db.execute(&grant.replace(&format!("TO `{}`@", db.name()), &format!("TO `{user}`@"))).await;
    }
}
