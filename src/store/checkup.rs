//! What `doctor` asks the server.
