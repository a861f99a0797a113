//! `outbox-relay doctor`: checks the set-up and changes nothing. A failed check skips only those that build on it.

mod destinations;
mod findings;
mod messages;
mod overdue;
mod server;
mod table;
mod zone;

use self::findings::Findings;
use super::{Exit, output::Format};
use crate::{
    config::Config,
    destination,
    message::MessageBuilder,
    relay::Outputs,
    store::{Access, Pool},
};

/// So many of the newest rows are looked at, and as many of those that wait.
const SAMPLE: usize = 500;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,
}

pub async fn run(config: &Config, args: Args) -> anyhow::Result<Exit> {
    let mut findings = Findings::default();

    let destinations = findings.explained("destinations", destination::from_config(config)).unwrap_or_default();
    let outputs = MessageBuilder::new(config)
        .and_then(|message_builder| Outputs::join(config, message_builder, destinations.clone()));
    let outputs = findings.explained("templates", outputs);
    if let Err(needed) = check_database(config, outputs.as_ref(), &mut findings).await {
        findings.skip("others", format!("the remaining checks of the database need {needed}"));
    }
    for (name, destination) in &destinations {
        destinations::check(name, destination.as_ref(), config, &mut findings).await;
    }
    args.format.print(&findings)?;
    Ok(findings.exit())
}

/// Fails with what it would need to go on.
async fn check_database(
    config: &Config,
    outputs: Option<&Outputs>,
    findings: &mut Findings,
) -> Result<(), &'static str> {
    let pool = findings.explained("connection", Pool::configure(config, Access::Read)).ok_or("a connection")?;
    let server = server::connect(&pool, config, findings).await.ok_or("a connection")?;
    server::check(&pool, &server, config, findings).await;

    let store = table::check(&pool, &server, config, findings).await.ok_or("a table that fits")?;
    let samples = tokio::try_join!(store.recent_rows(SAMPLE), store.waiting_rows(SAMPLE));
    let (mut rows, mut waiting) = findings.explained("table", samples).ok_or("the table's rows")?;
    waiting.retain(|row| rows.iter().all(|recent| recent.id != row.id));
    rows.extend(waiting);
    zone::check(&store, &rows, findings).await;

    let store = messages::check_statements(pool, &server.account, config, findings).await.ok_or("the load query")?;
    overdue::check(&store, config, findings).await;
    messages::check_rows(&store, config, outputs.ok_or("the templates")?, &rows, findings).await;
    Ok(())
}
