/// With glibc's allocator, a quarter of a drain's CPU time goes to allocation.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> std::process::ExitCode {
    // The MySQL driver keeps up to 128 buffers of 4 MB once large rows have passed through them, and takes another
    // size only from the environment. No other thread runs yet.
    let _ = dotenvy::from_read("MYSQL_ASYNC_BUFFER_SIZE_CAP=131072".as_bytes());
    outbox_relay::cli::main()
}
