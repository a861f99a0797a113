//! Guesses what an outbox table's columns mean, from the names that libraries and applications give them.
//!
//! Each list has the likeliest name first, in lower case and without underscores.

use crate::{
    config::OnSent,
    store::{
        sql::literal,
        table::schema::{Column, Schema},
    },
};

const PAYLOADS: &str = "payload payloadjson eventpayload messagepayload body messagebody eventbody eventjson \
                        serializedevent eventdata message content data invocation event";
const KINDS: &str = "eventtype type kind eventname messagetype messageabletype";
const KEYS: &str = "orderingkey aggregateid aggregateidentifier partitionkey messagekey eventkey key entityid streamid";
const STATUSES: &str = "status state deliverystatus publishstatus sendstatus outboxstatus eventstatus";
const SENT_FLAGS: &str = "published processed sent dispatched delivered completed done ispublished isprocessed issent";
const SENT_TIMES: &str = "publishedat processedat sentat dispatchedat completedat completiondate processedon \
                          processedonutc processeddate publisheddate sendsuccesstime senttime";
const WRITTEN_TIMES: &str = "createdat created createtime creationtime createdon createddate occurredat occurredon \
                             occurredonutc timestamp added insertedat queuedat publicationdate";
const SCHEDULED_TIMES: &str = "deliverat availableat scheduledat sendat notbefore";
const UNSENT_WORDS: &str = "pending new wait waiting queued ready readytopublish created init started scheduled \
                            unsent unpublished todo retry retrying processing publishing sending";
const SENT_WORDS: &str = "completed sent published processed done success sendsuccess succeeded delivered dispatched";

pub(super) struct Guesser<'a> {
    /// Those that the application sees.
    columns: Vec<&'a Column>,
    /// The values in the status column, commonest first.
    pub statuses: Vec<(String, u64)>,
    /// Those that unsent rows have. In some libraries PUBLISHED is one.
    pub unsent_statuses: Vec<(String, u64)>,
}

/// The name's place in the list.
fn rank(list: &str, name: &str) -> Option<usize> {
    let name = name.replace('_', "").to_lowercase();
    list.split_whitespace().position(|word| word == name)
}

impl<'a> Guesser<'a> {
    pub fn new(schema: &'a Schema) -> Self {
        Self {
            columns: schema.columns.iter().filter(|column| !column.is_invisible()).collect(),
            statuses: Vec::new(),
            unsent_statuses: Vec::new(),
        }
    }

    fn named(&self, list: &str, fits: impl Fn(&Column) -> bool) -> Option<&'a Column> {
        let ranked = self.columns.iter().filter_map(|column| Some((rank(list, &column.name)?, *column)));
        ranked.filter(|(_, column)| fits(column)).min_by_key(|(rank, _)| *rank).map(|(_, column)| column)
    }

    pub fn payload(&self) -> Option<&'a Column> {
        let is_long = |column: &Column| {
            ["json", "text", "blob"].iter().any(|end| column.type_name().ends_with(end))
                || (column.type_name().starts_with("var") && column.size() > Some(255))
        };
        let has_the_word =
            || self.columns.iter().copied().find(|it| it.name.to_lowercase().contains("payload") && is_long(it));
        (self.named(PAYLOADS, is_long).or_else(has_the_word)).or_else(|| self.named("payload body", |_| true))
    }

    pub fn kind(&self) -> Option<&'a Column> {
        self.named(KINDS, |_| true)
    }

    pub fn key(&self) -> Option<&'a Column> {
        self.named(KEYS, |_| true)
    }

    pub fn headers(&self) -> Option<&'a Column> {
        self.named("headers", |_| true)
    }

    pub fn deliver_at(&self) -> Option<&'a Column> {
        self.named(SCHEDULED_TIMES, |column| column.is_time() && !column.changes_on_update())
    }

    pub fn written_at(&self) -> Option<&'a Column> {
        self.named(WRITTEN_TIMES, |column| column.is_time() || column.integer_bits().is_some())
    }

    pub fn status_column(&self) -> Option<&'a Column> {
        self.named(STATUSES, |_| true)
    }

    fn sent_flag(&self) -> Option<&'a Column> {
        self.named(SENT_FLAGS, |column| column.integer_bits().is_some() || column.type_name() == "bit")
    }

    fn sent_time(&self) -> Option<&'a Column> {
        self.named(SENT_TIMES, |column| column.is_time() && column.nullable)
    }

    /// The words that the status column has or may have, among those in the list.
    fn status_words(&self, list: &str) -> Vec<String> {
        let Some(column) = self.status_column() else { return Vec::new() };
        let seen = self.statuses.iter().map(|(word, _)| word.as_str());
        let mut words: Vec<&str> = Vec::new();
        for word in seen.chain(column.default.as_deref()).chain(column.enum_words()) {
            if rank(list, word).is_some() && !words.iter().any(|other| other.eq_ignore_ascii_case(word)) {
                words.push(word);
            }
        }
        words.sort_by_key(|word| rank(list, word));
        words.into_iter().map(String::from).collect()
    }

    /// For a status that is a number: a new row's, and a sent one's if a row has that.
    fn status_numbers(&self) -> Option<(i64, Option<i64>)> {
        let column = self.status_column().filter(|column| column.integer_bits().is_some())?;
        let seen = || self.statuses.iter().filter_map(|(number, _)| number.parse::<i64>().ok());
        let default = column.default.as_ref().and_then(|number| number.parse().ok());
        let new = default.or(seen().filter(|number| *number >= 0).min()).unwrap_or(0);
        Some((new, seen().find(|number| *number > new)))
    }

    /// A table that marks no row as sent is one whose sender deletes them.
    pub fn pending(&self) -> String {
        let words: Vec<_> = self.status_words(UNSENT_WORDS).iter().map(literal).collect();
        match (self.sent_flag(), self.status_column(), self.sent_time(), self.status_numbers()) {
            (Some(flag), ..) if flag.nullable => format!("{} IS NOT TRUE", flag.name),
            (Some(flag), ..) => format!("{} = FALSE", flag.name),
            (_, Some(status), ..) if words.len() == 1 => format!("{} = {}", status.name, words[0]),
            (_, Some(status), ..) if !words.is_empty() => format!("{} IN ({})", status.name, words.join(", ")),
            (_, _, Some(time), _) => format!("{} IS NULL", time.name),
            (_, Some(status), _, Some((new, _))) => format!("{} = {new}", status.name),
            (_, Some(status), ..) => {
                let sent = self.status_words(SENT_WORDS).into_iter().next().unwrap_or("SENT".into());
                format!("{} <> {}", status.name, literal(sent))
            }
            (None, None, None, _) => "TRUE".to_owned(),
        }
    }

    pub fn on_sent(&self, pending: &str) -> Option<OnSent> {
        let is_sent = |word: &String| self.unsent_statuses.iter().all(|(unsent, _)| unsent != word);
        let sent_word = self.status_words(SENT_WORDS).into_iter().find(is_sent).map(literal);
        let sent_number = self.status_numbers().and_then(|(_, sent)| sent).map(|number| number.to_string());
        let status = self.status_column().zip(sent_word.or(sent_number));
        let assignments = [
            self.sent_flag().map(|flag| format!("{} = TRUE", flag.name)),
            status.map(|(column, value)| format!("{} = {value}", column.name)),
            self.sent_time().map(|time| format!("{} = NOW({})", time.name, time.size().unwrap_or(0))),
        ];
        let assignments: Vec<_> = assignments.into_iter().flatten().collect();
        if !assignments.is_empty() {
            return Some(OnSent::Assign(assignments.join(", ").replace("NOW(0)", "NOW()")));
        }
        (self.status_column().is_none() && pending.eq_ignore_ascii_case("TRUE")).then_some(OnSent::Delete)
    }
}
