-- A JSON object of texts, which a webhook gets as HTTP headers. As the last column, it is added with no copy of the table.
ALTER TABLE outbox ADD COLUMN headers JSON NULL;
