//! A table's columns and indexes, as the server describes them.

use super::{
    Error, Result,
    pool::Session,
    sql::{identifier, literal},
};

pub(super) struct Schema {
    pub name: String,
    pub engine: String,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
}

#[derive(Debug, Clone)]
pub(super) struct Column {
    pub name: String,
    pub position: usize,
    /// In lower case, as in `bigint unsigned` or `varchar(500)`.
    pub definition: String,
    pub nullable: bool,
    extra: String,
}

pub(super) struct Index {
    pub name: String,
    pub is_unique: bool,
    /// `None` for a part that cannot give rows in the column's order: a prefix, an expression, a descending one.
    pub parts: Vec<Option<String>>,
}

impl Schema {
    pub async fn read(session: &mut Session, table: &str) -> Result<Self> {
        let described = session.rows(&format!("SHOW COLUMNS FROM {}", identifier(table))).await?;
        let columns = described.into_iter().enumerate().map(|(position, mut row)| {
            let (name, definition, nullable) = (row.text(), row.text(), row.text());
            let (_key, _default, extra) = (row.bytes(), row.bytes(), row.text());
            Column {
                name: name.unwrap_or_default(),
                position,
                definition: definition.unwrap_or_default().to_lowercase(),
                nullable: nullable.as_deref() == Some("YES"),
                extra: extra.unwrap_or_default().to_lowercase(),
            }
        });

        let mut indexes: Vec<Index> = Vec::new();
        let add_part = |row: mysql_async::Row| {
            let text = |column: &str| row.get_opt::<String, _>(column).and_then(|value| value.ok());
            // MySQL's and MariaDB's words for an index that queries may not use.
            if text("Visible").as_deref() == Some("NO") || text("Ignored").as_deref() == Some("YES") {
                return;
            }
            let name = text("Key_name").unwrap_or_default();
            let part =
                text("Column_name").filter(|_| text("Sub_part").is_none() && text("Collation").as_deref() == Some("A"));
            match indexes.last_mut() {
                Some(index) if index.name == name => index.parts.push(part),
                _ => indexes.push(Index {
                    name,
                    is_unique: text("Non_unique").as_deref() == Some("0"),
                    parts: vec![part],
                }),
            }
        };
        session.each_row(&format!("SHOW INDEX FROM {}", identifier(table)), add_part).await?;

        let sql = format!(
            "SELECT engine FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = {}",
            literal(table)
        );
        let engine = session.rows(&sql).await?.pop().and_then(|mut row| row.text()).unwrap_or_default();
        Ok(Self { name: table.to_owned(), engine, columns: columns.collect(), indexes })
    }

    /// The column that `outbox.columns.{key}` names.
    pub fn column(&self, key: &str, name: &str) -> Result<&Column> {
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name)).ok_or_else(|| {
            let names: Vec<_> = self.columns.iter().map(|column| column.name.as_str()).collect();
            Error::Unfit(format!(
                "table `{}` has no column `{name}`; set outbox.columns.{key} to one of: {}",
                self.name,
                names.join(", ")
            ))
        })
    }

    /// The quoted name of an index that gives rows in the order of `columns`, and then of the primary key `id`.
    pub fn index_on(&self, columns: &[&Column], id: &Column) -> Option<String> {
        let is = |part: &Option<String>, column: &Column| {
            part.as_ref().is_some_and(|part| part.eq_ignore_ascii_case(&column.name))
        };
        let fits = |index: &&Index| {
            let wanted = columns.iter().copied().chain([id]);
            (columns.len().max(1)..=columns.len() + 1).contains(&index.parts.len())
                && index.parts.iter().zip(wanted).all(|(part, column)| is(part, column))
        };
        self.indexes.iter().find(fits).map(|index| identifier(&index.name))
    }
}

impl Column {
    pub fn quoted(&self) -> String {
        identifier(&self.name)
    }

    /// The type's name alone, as in `varchar`.
    pub fn type_name(&self) -> &str {
        self.definition.split(['(', ' ']).next().unwrap_or_default()
    }

    /// The number in the type's brackets.
    pub fn size(&self) -> Option<usize> {
        self.definition.split(['(', ')']).nth(1)?.parse().ok()
    }

    pub fn integer_bits(&self) -> Option<u32> {
        Some(match self.type_name() {
            "tinyint" => 8,
            "smallint" => 16,
            "mediumint" => 24,
            "int" => 32,
            "bigint" => 64,
            _ => return None,
        })
    }

    pub fn is_unsigned(&self) -> bool {
        self.definition.contains("unsigned")
    }

    /// How many characters the column holds for certain, if it is one for text.
    pub fn text_length(&self) -> Option<usize> {
        match self.type_name() {
            "char" | "varchar" => self.size(),
            "tinytext" => Some(63),
            "text" | "mediumtext" | "longtext" => Some(16_000),
            _ => None,
        }
    }

    pub fn is_generated(&self) -> bool {
        self.extra.contains(" generated")
    }

    pub fn changes_on_update(&self) -> bool {
        self.extra.contains("on update")
    }
}
