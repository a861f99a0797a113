//! A table's columns and indexes, as the server describes them.

use crate::{
    problem::problem,
    store::{
        Error, Result,
        connection::pool::Session,
        sql::{identifier, literal},
        table::keyset::SortedIndex,
    },
};

pub(in crate::store) struct Schema {
    pub name: String,
    pub engine: String,
    pub columns: Vec<Column>,
    pub indexes: Vec<Index>,
}

#[derive(Debug, Clone)]
pub(in crate::store) struct Column {
    pub name: String,
    pub position: usize,
    /// As in `bigint unsigned`, `varchar(500)` or `enum('NEW','SENT')`.
    pub definition: String,
    pub nullable: bool,
    pub default: Option<String>,
    extra: String,
}

pub(in crate::store) struct Index {
    pub name: String,
    pub is_unique: bool,
    /// As a FULLTEXT or SPATIAL index is not.
    pub is_btree: bool,
    /// `None` for a part that cannot give rows in the column's order: a prefix, an expression, a descending one.
    pub parts: Vec<Option<String>>,
}

impl Schema {
    pub async fn read(session: &mut Session, table: &str) -> Result<Self> {
        let described = session.rows(&format!("SHOW COLUMNS FROM {}", identifier(table))).await?;
        let columns = described.into_iter().enumerate().map(|(position, mut row)| {
            let (name, definition, nullable) = (row.text(), row.text(), row.text());
            let (_key, default, extra) = (row.bytes(), row.text(), row.text());
            Column {
                name: name.unwrap_or_default(),
                position,
                definition: definition.unwrap_or_default(),
                nullable: nullable.as_deref() == Some("YES"),
                default,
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
                    is_btree: text("Index_type").as_deref() == Some("BTREE"),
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

    pub fn find(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name.eq_ignore_ascii_case(name))
    }

    pub fn column(&self, name: &str) -> Result<&Column> {
        self.find(name).ok_or_else(|| {
            Error::from(
                problem!("table `{}` has no column `{name}`", self.name; "name one of: {}", self.column_names()),
            )
        })
    }

    pub fn column_names(&self) -> String {
        self.columns.iter().map(|column| column.name.as_str()).collect::<Vec<_>>().join(", ")
    }

    /// `None` if there is no primary key, or it is not one whole column.
    pub fn primary_key(&self) -> Option<&Column> {
        match self.indexes.iter().find(|index| index.name == "PRIMARY")?.parts.as_slice() {
            [Some(name)] => self.find(name),
            _ => None,
        }
    }

    /// The narrowest index that starts with `columns`, among those that can be paged along.
    pub fn index_on(&self, columns: &[&str], id: &str) -> Option<SortedIndex> {
        let is = |part: &Option<String>, name: &str| part.as_ref().is_some_and(|part| part.eq_ignore_ascii_case(name));
        let fit = |index: &Index| {
            let (start, rest) = index.parts.split_at_checked(columns.len())?;
            start.iter().zip(columns).all(|(part, name)| is(part, name)).then_some(())?;
            let tail = rest.iter().take_while(|part| !is(part, id)).map(|part| {
                self.find(part.as_ref()?).filter(|column| column.sorts_as_it_compares()).map(Column::quoted)
            });
            Some(SortedIndex { name: identifier(&index.name), tail: tail.collect::<Option<_>>()? })
        };
        self.indexes.iter().filter_map(fit).min_by_key(|index| index.tail.len())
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

    /// Empty for another type. A word with a quote in it comes apart.
    pub fn enum_words(&self) -> impl Iterator<Item = &str> {
        self.definition.strip_prefix("enum(").unwrap_or_default().split('\'').skip(1).step_by(2)
    }

    pub fn is_time(&self) -> bool {
        matches!(self.type_name(), "datetime" | "timestamp")
    }

    /// An ENUM sorts by its number and compares by its word, and a FLOAT equals no literal.
    fn sorts_as_it_compares(&self) -> bool {
        self.integer_bits().is_some()
            || self.is_time()
            || matches!(self.type_name(), "char" | "varchar" | "binary" | "varbinary" | "date" | "decimal")
    }

    pub fn is_auto_increment(&self) -> bool {
        self.extra.contains("auto_increment")
    }

    pub fn is_invisible(&self) -> bool {
        self.extra.contains("invisible")
    }

    pub fn is_generated(&self) -> bool {
        self.extra.contains(" generated")
    }

    pub fn changes_on_update(&self) -> bool {
        self.extra.contains("on update")
    }
}
