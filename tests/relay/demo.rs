//! The story that `cargo demo` tells.

use crate::support::BINARY;

#[tokio::test]
async fn every_row_of_the_demo_ends_as_its_story_says() {
    testkit::demo::run(BINARY).await.unwrap();
}
