//! The tests that the docs name must exist.

use std::fs;
use std::path::{Path, PathBuf};

/// Tests' names are sentences. These words tell one from a metric, a column or a server's variable.
const SMALL_WORDS: [&str; 8] = ["a", "an", "and", "are", "is", "its", "of", "the"];

fn files_under(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.flat_map(|path| if path.is_dir() { files_under(&path, extension) } else { vec![path] });
    paths.filter(|path| path.extension().is_some_and(|its| its == extension)).collect()
}

/// Every test under `folder`, with its module's path.
fn tests_under(folder: &Path) -> Vec<String> {
    let mut tests = Vec::new();
    for file in files_under(folder, "rs") {
        let module = file.strip_prefix(folder).unwrap().with_extension("");
        let module = module.to_str().unwrap().trim_end_matches("/mod").replace('/', "::");
        let source = fs::read_to_string(&file).unwrap();
        let after_attributes = source.split("#[test]").skip(1).chain(source.split("#[tokio::test").skip(1));
        let names = after_attributes.filter_map(|rest| rest.split_once("fn ")?.1.split('(').next());
        tests.extend(names.map(|name| format!("{module}::{name}")));
    }
    tests
}

fn is_citation(word: &str, end_to_end_tests: &[String]) -> bool {
    let parts: Vec<_> = word.rsplit(':').next().unwrap_or_default().split('_').collect();
    let is_sentence = parts.len() > 3 && parts.iter().any(|part| SMALL_WORDS.contains(part));
    let is_in_a_test_module = word.split_once("::").is_some_and(|(module, name)| {
        name.contains('_') && end_to_end_tests.iter().any(|test| test.split("::").next() == Some(module))
    });
    is_sentence || is_in_a_test_module
}

#[test]
fn every_test_that_the_docs_cite_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let (end_to_end, unit) = (tests_under(&root.join("tests/relay")), tests_under(&root.join("src")));
    let exists =
        |cited: &str| end_to_end.iter().chain(&unit).any(|test| test == cited || test.ends_with(&format!("::{cited}")));

    let (mut citations, mut missing) = (0, Vec::new());
    for page in files_under(&root.join("docs"), "md") {
        let text = fs::read_to_string(&page).unwrap();
        let words = text.split(|c: char| !c.is_ascii_alphanumeric() && !"_:".contains(c));
        for cited in words.map(|word| word.trim_matches(':')).filter(|word| is_citation(word, &end_to_end)) {
            citations += 1;
            if !exists(cited) {
                missing.push(format!("{}: {cited}", page.display()));
            }
        }
    }
    assert!(missing.is_empty(), "no such tests:\n{}", missing.join("\n"));
    assert!(citations > 0, "no citation was found");
}
