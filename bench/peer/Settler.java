import java.sql.Connection;
import java.sql.SQLException;
import java.time.LocalDateTime;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;

/** Writes SENT in batches, on one thread for each connection. */
final class Settler {
    private static final int BATCH = 1000;
    /** Fewer commits leave the disk to the application, which shortens the peer's latency. */
    private static final long LINGER_MILLIS = 25;

    private final BlockingQueue<Long> accepted = new LinkedBlockingQueue<>();

    Settler(List<Connection> connections) {
        for (var connection : connections) {
            new Thread(() -> run(connection), "settler").start();
        }
    }

    void accepted(long id) {
        accepted.add(id);
    }

    private void run(Connection connection) {
        try (var statement = connection.createStatement()) {
            while (true) {
                String ids = Peer.list(nextBatch());
                statement.executeUpdate("UPDATE notification_push_outbox FORCE INDEX (PRIMARY) SET delivery_status = 'SENT', updated_at = '"
                    + LocalDateTime.now(Peer.ZONE) + "' WHERE " + Peer.ID + " IN " + ids);
            }
        } catch (SQLException | InterruptedException error) {
            Peer.die(error);
        }
    }

    private synchronized List<Long> nextBatch() throws InterruptedException {
        List<Long> batch = new ArrayList<>(List.of(accepted.take()));
        if (accepted.size() < BATCH) {
            Thread.sleep(LINGER_MILLIS);
        }
        accepted.drainTo(batch, BATCH - 1);
        return batch;
    }
}
