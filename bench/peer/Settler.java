import java.sql.Connection;
import java.sql.SQLException;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.function.Function;

/** Records sent rows in batches, on one thread for each connection. */
final class Settler<Id> {
    private static final int BATCH = 1000;
    /** Fewer commits leave the disk to the application, which shortens the peer's latency. */
    private static final long LINGER_MILLIS = 25;

    private final BlockingQueue<Id> accepted = new LinkedBlockingQueue<>();
    private final Function<List<Id>, String> statementFor;

    Settler(List<Connection> connections, Function<List<Id>, String> statementFor) {
        this.statementFor = statementFor;
        for (var connection : connections) {
            new Thread(() -> run(connection), "settler").start();
        }
    }

    void accepted(Id id) {
        accepted.add(id);
    }

    private void run(Connection connection) {
        try (var statement = connection.createStatement()) {
            while (true) {
                statement.executeUpdate(statementFor.apply(nextBatch()));
            }
        } catch (SQLException | InterruptedException error) {
            Peer.die(error);
        }
    }

    private synchronized List<Id> nextBatch() throws InterruptedException {
        List<Id> batch = new ArrayList<>(List.of(accepted.take()));
        if (accepted.size() < BATCH) {
            Thread.sleep(LINGER_MILLIS);
        }
        accepted.drainTo(batch, BATCH - 1);
        return batch;
    }
}
