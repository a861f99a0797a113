import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.debezium.embedded.Connect;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.io.File;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.SQLException;
import java.time.LocalDateTime;
import java.time.ZoneId;
import java.util.Collection;
import java.util.HashSet;
import java.util.List;
import java.util.Properties;
import java.util.Set;
import java.util.StringJoiner;
import org.apache.kafka.connect.data.Struct;
import org.apache.kafka.connect.source.SourceRecord;

/** The rental job, or else {@link Router}, on Debezium's embedded engine. Its one argument is the settings file that the benchmark writes. */
public final class Peer implements DebeziumEngine.ChangeConsumer<ChangeEvent<SourceRecord, SourceRecord>> {
    static final ObjectMapper JSON = new ObjectMapper();
    static final ZoneId ZONE = ZoneId.of("Asia/Seoul");
    static final String ID = "notification_push_outbox_id";
    private static final String LOAD = """
        SELECT o.notification_push_outbox_id, n.type, n.format_values, m.fcm_token, o.created_at
        FROM notification_push_outbox o
        JOIN notifications n ON n.notification_id = o.notification_id
        JOIN member m ON m.member_id = o.receiver_id
        WHERE o.notification_push_outbox_id IN\s""";

    private final Connection database;
    private final Messages messages;
    private final Sender sender;

    private Peer(JsonNode settings) throws Exception {
        database = connect(settings);
        messages = new Messages(settings.get("templates"));
        var settler = new Settler<Long>(List.of(connect(settings), connect(settings)), ids ->
            "UPDATE notification_push_outbox FORCE INDEX (PRIMARY) SET delivery_status = 'SENT', updated_at = '"
                + LocalDateTime.now(ZONE) + "' WHERE " + ID + " IN " + list(ids));
        var account = new ServiceAccount(new File(settings.get("key_file").asText()));
        sender = new Sender(settings.get("endpoint").asText(), account, settings.get("in_flight").asInt(), settler::accepted);
    }

    public static void main(String[] arguments) throws Exception {
        Thread.setDefaultUncaughtExceptionHandler((thread, error) -> die(error));
        JsonNode settings = JSON.readTree(new File(arguments[0]));
        DebeziumEngine.create(Connect.class)
            .using(JSON.treeToValue(settings.get("debezium"), Properties.class))
            .notifying(settings.has("brokers") ? new Router(settings) : new Peer(settings))
            .using((success, message, error) -> die(new IllegalStateException(message, error)))
            .build()
            .run();
    }

    @Override
    public void handleBatch(
            List<ChangeEvent<SourceRecord, SourceRecord>> events,
            DebeziumEngine.RecordCommitter<ChangeEvent<SourceRecord, SourceRecord>> committer)
            throws InterruptedException {
        if (events.isEmpty()) {
            return;
        }
        Set<Long> ids = new HashSet<>();
        for (var event : events) {
            if (event.value().key() instanceof Struct key && key.schema().field(ID) != null) {
                ids.add(key.getInt64(ID));
            }
        }
        loadAndSend(ids, "");
        // An event can arrive before its row is visible. A locking read waits for the commit.
        loadAndSend(ids, " FOR SHARE OF o, n");
        committer.markProcessed(events.get(events.size() - 1));
        committer.markBatchFinished();
    }

    /** Removes from {@code ids} those that it found. */
    private void loadAndSend(Set<Long> ids, String locking) {
        if (ids.isEmpty()) {
            return;
        }
        try (var statement = database.createStatement(); var rows = statement.executeQuery(LOAD + list(ids) + locking)) {
            while (rows.next()) {
                long id = rows.getLong(1);
                long createdAt = rows.getObject(5, LocalDateTime.class).atZone(ZONE).toEpochSecond();
                ids.remove(id);
                sender.send(id, messages.render(id, rows.getString(2), rows.getString(3), rows.getString(4), createdAt));
            }
        } catch (Exception error) {
            die(error);
        }
    }

    static String list(Collection<Long> ids) {
        var list = new StringJoiner(",", "(", ")");
        ids.forEach(id -> list.add(id.toString()));
        return list.toString();
    }

    static Connection connect(JsonNode settings) throws SQLException {
        var connection = DriverManager.getConnection(settings.get("jdbc_url").asText());
        connection.setTransactionIsolation(Connection.TRANSACTION_READ_COMMITTED);
        return connection;
    }

    /** The peer retries nothing, so a failure ends the run and cannot pass for a slow one. */
    static void die(Throwable error) {
        error.printStackTrace();
        Runtime.getRuntime().halt(1);
    }
}
