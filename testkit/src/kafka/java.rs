//! Kafka's jars from Maven Central, and the kit's own Java program.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use anyhow::Result;

use crate::mysql::source::run;
use crate::scratch_dir;

static CLASS_PATH: LazyLock<String> = LazyLock::new(|| {
    maven_class_path(&Path::new(env!("CARGO_MANIFEST_DIR")).join("kafka"), "Tool.java").expect("Java 25 and Maven 3.10")
});

/// Fetches the jars of a folder's `pom.xml`, and compiles `main` there against them.
pub fn maven_class_path(project: &Path, main: &str) -> Result<String> {
    let classes = scratch_dir().keep();
    let jar_list = classes.join("jars.txt");
    run(Command::new("mvn")
        .current_dir(project)
        .args(["--batch-mode", "--quiet", "dependency:build-classpath"])
        .arg(format!("-Dmdep.outputFile={}", jar_list.display())))?;
    let class_path = format!("{}:{}", classes.display(), fs::read_to_string(jar_list)?);
    run(Command::new("javac")
        .current_dir(project)
        .args(["--release", "25", "-proc:none", "-sourcepath", ".", "-cp", &class_path, main, "-d"])
        .arg(classes))?;
    Ok(class_path)
}

/// A small JVM that starts quickly. One that is to be timed needs its full JIT.
pub(super) fn java(is_timed: bool) -> Command {
    let mut java = Command::new("java");
    java.args(["-Xmx512m", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", &CLASS_PATH]);
    if !is_timed {
        java.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]);
    }
    java
}
