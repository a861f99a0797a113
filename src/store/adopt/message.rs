//! How an adopted table's rows become messages. A table made for Debezium's outbox router gives what that router does.

use super::{Adoption, Mapping};
use crate::store::{
    sql::{identifier, literal},
    table::schema::Column,
};

impl Adoption {
    /// The query for `message.load`.
    pub fn load_query(&self) -> String {
        let Mapping { id, payload, kind, key, .. } = &self.mapping;
        let id = identifier(id);
        let payload = payload.as_deref().map_or_else(|| self.whole_row(), identifier);
        let mut columns = format!("{id} AS id, {payload} AS payload");
        columns.extend(kind.iter().map(|kind| format!(", {} AS kind", identifier(kind))));
        let router = self.router_columns();
        let key = router.map(|(_, key)| key.quoted()).or(key.as_deref().map(identifier));
        columns.extend(key.map(|key| format!(", {key} AS `key`")));
        if let Some((aggregate_type, _)) = router {
            let is_binary = self.schema.primary_key().is_some_and(|id| id.type_name().ends_with("binary"));
            let message_id = if is_binary { format!("TO_BASE64({id})") } else { id.clone() };
            columns += &format!(
                ",\n       CONCAT('outbox.event.', {}) AS topic, {message_id} AS message_id",
                aggregate_type.quoted()
            );
        }
        format!("SELECT {columns}\nFROM {}\nWHERE {id} IN (:ids)\n", identifier(&self.schema.name))
    }

    /// For `message.compact_json`.
    pub fn compacts_json(&self) -> bool {
        let payload = self.mapping.payload.as_ref().and_then(|name| self.schema.find(name));
        self.router_columns().is_some() && payload.is_some_and(|column| column.type_name() == "json")
    }

    /// Those that the router takes the topic and the key from.
    fn router_columns(&self) -> Option<(&Column, &Column)> {
        self.schema.find("aggregatetype").zip(self.schema.find("aggregateid"))
    }

    fn whole_row(&self) -> String {
        let visible = self.schema.columns.iter().filter(|column| !column.is_invisible());
        // JSON has no bytes.
        let value = |column: &Column| match column.type_name() {
            "bit" => format!("{} + 0", column.quoted()),
            name if name.ends_with("binary") || name.ends_with("blob") => format!("HEX({})", column.quoted()),
            _ => column.quoted(),
        };
        let members = visible.map(|column| format!("{}, {}", literal(&column.name), value(column)));
        format!("JSON_OBJECT({})", members.collect::<Vec<_>>().join(", "))
    }
}
