//! What a configuration makes before any row is touched.

use std::{sync::Arc, time::Duration};

use crate::{
    config::Config,
    destination::{self, Destination},
    health::Health,
    logging::LogOnChange,
    message::MessageBuilder,
    store::{self, Access, Pool, Store},
};

const BETWEEN_TRIES: Duration = Duration::from_millis(500);

/// A configuration whose files have all been read.
pub struct Setup {
    pub config: Config,
    pub outputs: Outputs,
    pool: Arc<Pool>,
}

impl Setup {
    pub fn new(config: Config) -> anyhow::Result<Self> {
        Ok(Self { pool: Pool::configure(&config, Access::Write)?, outputs: Outputs::new(&config)?, config })
    }

    pub fn table_name(&self) -> String {
        self.pool.qualify(&self.config.outbox.table)
    }

    /// Has MySQL check all that the relay will ask of it.
    pub async fn open_store(&self) -> store::Result<Store> {
        let store = Store::open(self.pool.clone(), &self.config).await?;
        store.check_claims().await?;
        store.check_receipts(&self.config).await?;
        store.check_history(&self.config).await?;
        Ok(store)
    }

    /// Waits for a server that is not up yet. Any other error ends the wait.
    pub async fn wait_for_store(&self, health: &Health) -> store::Result<Store> {
        let mut warning = LogOnChange::default();
        loop {
            match self.open_store().await {
                Err(error) if error.is_temporary() => {
                    if warning.is_new(&error) {
                        tracing::warn!(%error, "waiting for MySQL");
                    }
                    health.set_database(Err(error));
                }
                result => return result,
            }
            tokio::time::sleep(BETWEEN_TRIES).await;
        }
    }
}

/// What makes and sends the messages. It needs no MySQL.
pub struct Outputs {
    pub message_builder: MessageBuilder,
    pub destinations: Vec<(String, Arc<dyn Destination>)>,
}

impl Outputs {
    pub fn new(config: &Config) -> anyhow::Result<Self> {
        Self::join(config, MessageBuilder::new(config)?, destination::from_config(config)?)
    }

    /// Checks that the templates suit the destinations.
    pub fn join(
        config: &Config,
        message_builder: MessageBuilder,
        destinations: Vec<(String, Arc<dyn Destination>)>,
    ) -> anyhow::Result<Self> {
        for (_, destination) in &destinations {
            message_builder.check_templates(|template| destination.check_template(template, config.acks.is_some()))?;
        }
        Ok(Self { message_builder, destinations })
    }

    /// Checks that the load query selects what the templates and the destinations need.
    pub fn check_columns(&self, store: &Store) -> anyhow::Result<()> {
        let (columns, has_templates) = (store.source_columns(), self.message_builder.has_templates());
        self.message_builder.check_columns(columns)?;
        self.destinations.iter().try_for_each(|(_, destination)| destination.check_columns(columns, has_templates))
    }
}
