//! Which relay this is.

use std::sync::LazyLock;

/// The host's name and the process id, as in `web-1/4711`.
pub static RELAY_NAME: LazyLock<String> =
    LazyLock::new(|| format!("{}/{}", gethostname::gethostname().display(), std::process::id()));
