//! The demo: a few rentals go through the real relay, and each is followed to its end.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use mysql_async::TxOpts;

use crate::{FakeFcm, Mysql, Push, RentalDb, Reply, Stack, Status};

const BACKOFF: &str = r#"["1s","2s","4s"]"#;
const TIMED_RENTALS: usize = 100;

/// Prints the story as it happens, and fails if a row ends otherwise than the story says.
pub async fn run(relay_binary: &str) -> Result<()> {
    println!("\nStarting MySQL, a fake FCM and the relay…");
    let server = Mysql::try_shared().await?;
    let db = RentalDb::on(&server).await;
    let demo = Demo(Stack { db, fcm: FakeFcm::start(), binary: relay_binary.into() });
    let command = demo.0.relay().set("retry.backoff", BACKOFF);
    let relay = command.start().await;
    println!("  MySQL {} on {}, with the rental service's tables", server.version(), server.address());
    println!("  fake FCM on {}", demo.0.fcm.address());
    println!("  outbox-relay run --config config/rental.toml, with retry.backoff = {BACKOFF}");
    println!("Times run from the start of the COMMIT to the request's arrival at FCM.");

    println!("\n1. A member applies for an umbrella: one transaction tells the member and an admin.");
    demo.application().await?;

    println!("\n2. The next application is rolled back.");
    let rolled_back = demo.rollback().await?;

    println!("\n3. FCM is unavailable twice for an approval's push.");
    demo.recovery().await?;

    println!("\n4. A member has uninstalled the app, so the token is dead.");
    demo.dead_token().await?;

    println!("\n5. A return is completed while the relay is down. The relay starts again.");
    let exit = relay.terminate().await;
    ensure!(exit.success(), "the relay did not stop cleanly: {exit}");
    let member = demo.0.db.add_member("phone-5").await;
    let missed = demo.commit(&[Push::to(member).kind("USER_RETURN_COMPLETED")]).await?;
    let relay = command.start().await;
    demo.follow(&missed, Status::Sent).await;

    println!("\n6. {TIMED_RENTALS} more rentals, one after another.");
    demo.latency().await?;

    relay.terminate().await;
    ensure!(demo.0.fcm.requests_for(rolled_back).is_empty(), "the rolled-back row was sent");
    let (sent, failed) = (demo.0.db.count(Status::Sent).await, demo.0.db.count(Status::Failed).await);
    println!("\n{sent} rows are SENT and {failed} FAILED. The rolled-back row {rolled_back} never reached FCM.");
    println!("Everything that the demo started ends with it.");
    Ok(())
}

struct Demo(Stack);

struct Commit {
    ids: Vec<u64>,
    started: Instant,
}

impl Demo {
    async fn application(&self) -> Result<()> {
        let member = self.0.db.add_member("phone-1").await;
        let admin = self.0.db.add_member("admin-phone").await;
        let pushes = [
            Push::to(member).kind("USER_RENTAL_APPLY"),
            Push::to(admin).kind("ADMIN_RENTAL_APPLY").values("member 1,20260001,14:30,우산"),
        ];
        self.follow(&self.commit(&pushes).await?, Status::Sent).await;
        Ok(())
    }

    async fn rollback(&self) -> Result<u64> {
        let member = self.0.db.add_member("phone-2").await;
        let mut conn = self.0.db.conn().await;
        let mut transaction = conn.start_transaction(TxOpts::new()).await?;
        let id = Push::to(member).kind("USER_RENTAL_APPLY").write(&mut transaction).await?;
        transaction.rollback().await?;
        println!("   row {id}: written, then rolled back");
        Ok(id)
    }

    async fn recovery(&self) -> Result<()> {
        let member = self.0.db.add_member("phone-3").await;
        self.0.fcm.reply_to("phone-3", [Reply::unavailable(), Reply::unavailable()]);
        self.follow(&self.commit(&[Push::to(member)]).await?, Status::Sent).await;
        Ok(())
    }

    async fn dead_token(&self) -> Result<()> {
        let member = self.0.db.add_member("phone-4").await;
        self.0.fcm.always_reply_to("phone-4", Reply::unregistered());
        self.follow(&self.commit(&[Push::to(member)]).await?, Status::Failed).await;
        crate::eventually("the token is cleared", async || self.0.db.token_of(member).await.is_none()).await;
        println!("     the member's fcm_token is now NULL");
        Ok(())
    }

    async fn latency(&self) -> Result<()> {
        let mut latencies = Vec::new();
        for member in self.0.db.add_members(TIMED_RENTALS).await {
            let commit = self.commit(&[Push::to(member)]).await?;
            latencies.push(self.0.fcm.wait_for_request(commit.ids[0]).await.arrived - commit.started);
        }
        self.0.db.wait_until_none_pending().await;
        latencies.sort();
        let (median, slowest) = (latencies[TIMED_RENTALS / 2], latencies[TIMED_RENTALS - 1]);
        let build = if cfg!(debug_assertions) { " (an unoptimised build)" } else { "" };
        println!("   median {}, slowest {}{build}", readable(median), readable(slowest));
        Ok(())
    }

    async fn commit(&self, pushes: &[Push]) -> Result<Commit> {
        let mut conn = self.0.db.pooled().await;
        let mut transaction = conn.start_transaction(TxOpts::new()).await?;
        let ids = Push::write_all(pushes, &mut transaction).await?;
        let started = Instant::now();
        transaction.commit().await?;
        Ok(Commit { ids, started })
    }

    /// Waits for each row's end, then prints its attempts.
    async fn follow(&self, commit: &Commit, expected: Status) {
        for &id in &commit.ids {
            let row = self.0.db.wait_for_status(id, expected).await;
            let attempts = self.0.fcm.requests_for(id);
            let first = &attempts[0];
            println!("   row {id} to {}: [{}] {}", first.token, first.data["title"], first.data["body"]);
            for attempt in &attempts {
                let status = attempt.reply.status_code().unwrap_or_default();
                println!("     after {:>7}, FCM answers {status}", readable(attempt.arrived - commit.started));
            }
            let error = row.last_error.map(|error| format!(", last_error {error:?}")).unwrap_or_default();
            println!("     {}, retry_count {}{error}", row.status, row.retry_count);
        }
    }
}

fn readable(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ 1.0.. => format!("{seconds:.1} s"),
        seconds => format!("{:.1} ms", seconds * 1000.0),
    }
}
