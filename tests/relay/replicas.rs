//! Writable servers that replicate.

use testkit::{Mysql, Proxy, Relay, RentalDb, Stack, eventually};

use crate::{commands::doctor::doctor, outbox::refusal, probes::*, support::stack_on};

/// Two servers with the same empty tables. The stack is on the first.
async fn two_servers() -> (Stack, RentalDb) {
    let start = || Mysql::dedicated().flag("--loose-gtid-mode=OFF").start();
    let (first, second) = tokio::join!(start(), start());
    let stack = stack_on(&first).await;
    let twin = stack.db.twin_on(&second).await;
    if first.is_mariadb() {
        for db in [&stack.db, &twin] {
            db.grant("SLAVE MONITOR, REPLICATION MASTER ADMIN ON *.*").await;
        }
    }
    (stack, twin)
}

async fn wait_until_unready(relay: &Relay) {
    eventually("the relay is not ready", async || !relay.is_ready().await).await;
}

#[tokio::test]
async fn a_writable_replica_is_refused_unless_it_is_allowed() {
    let (stack, primary) = two_servers().await;
    stack.db.server().replicate_from(primary.server()).await;
    let source = format!("replica of {}", primary.server().address());

    let said = refusal(&stack.relay()).await;
    assert!(said.contains(&source) && said.contains("database.allow_replica"), "{said}");
    assert!(doctor(&stack.relay()).await.finds("error", "replication", &source).contains("the primary"));
    assert_eq!(stack.relay().output(&["purge"]).await.code, Some(1));
    stack.relay().output(&["status"]).await.expect_success();

    let allowed = stack.relay().set("database.allow_replica", true);
    doctor(&allowed).await.assert_clean();
    allowed.start().await.terminate().await;

    let privilege = if primary.server().is_mariadb() { "SLAVE MONITOR" } else { "REPLICATION CLIENT" };
    stack.db.revoke(&format!("{privilege} ON *.*")).await;
    doctor(&stack.relay()).await.finds("skipped", "replication", &format!("GRANT {privilege}"));
    stack.relay().start().await.terminate().await;
}

#[tokio::test]
async fn a_primary_that_replicates_other_tables_is_half_of_a_pair_or_has_lost_its_source_delivers() {
    let (stack, other) = two_servers().await;
    let (here, there) = (stack.db.server(), other.server());
    let member = stack.db.add_member("token").await;
    other.add_member("token").await;
    let filter = async |databases: &str| {
        let set = match here.is_mariadb() {
            true => format!("SET GLOBAL replicate_do_db = '{databases}'"),
            false => format!("CHANGE REPLICATION FILTER REPLICATE_DO_DB = ({databases})"),
        };
        here.execute(&format!("STOP REPLICA SQL_THREAD; {set}; START REPLICA SQL_THREAD")).await;
    };
    let delivers = async || {
        let relay = without_polling(&stack).start().await;
        assert_fast_path(&relay, &stack.db, member).await;
        relay.terminate().await;
    };
    here.replicate_from(there).await;

    filter("crm").await;
    delivers().await;
    filter("").await;
    refusal(&stack.relay()).await;

    there.replicate_from(here).await;
    delivers().await;

    there.kill().await;
    delivers().await;
}

#[tokio::test]
async fn a_running_relay_waits_while_its_address_leads_to_a_replica() {
    let (stack, standby) = two_servers().await;
    standby.server().replicate_from(stack.db.server()).await;
    let member = stack.db.add_member("token").await;
    let proxy = Proxy::to(stack.db.server().address());
    let relay = via(without_polling(&stack), &stack.db, proxy.address()).start().await;

    proxy.retarget(standby.server().address());
    wait_until_unready(&relay).await;
    relay.wait_for_log("a running replica").await;

    standby.execute("STOP REPLICA").await;
    assert_fast_path(&relay, &standby, member).await;

    // The same server becomes a replica again, with no connection closed.
    standby.execute("START REPLICA").await;
    wait_until_unready(&relay).await;
}
