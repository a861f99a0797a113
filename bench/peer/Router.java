import com.fasterxml.jackson.databind.JsonNode;
import io.debezium.engine.ChangeEvent;
import io.debezium.engine.DebeziumEngine;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.connect.source.SourceRecord;
import org.apache.kafka.connect.storage.SimpleHeaderConverter;
import org.apache.kafka.connect.storage.StringConverter;

/** Writes what Debezium's outbox router gives to Kafka, as Kafka Connect would with its StringConverter. */
final class Router implements DebeziumEngine.ChangeConsumer<ChangeEvent<SourceRecord, SourceRecord>> {
    private final StringConverter text = new StringConverter();
    private final SimpleHeaderConverter headers = new SimpleHeaderConverter();
    private final KafkaProducer<byte[], byte[]> producer;
    /** Null if sent rows stay. */
    private final Settler<String> settler;

    Router(JsonNode settings) throws Exception {
        Map<String, Object> tuned = Map.of(
            "bootstrap.servers", settings.get("brokers").asText(),
            "acks", "all",
            "enable.idempotence", true,
            "linger.ms", 0,
            "batch.size", 131072);
        producer = new KafkaProducer<>(tuned, new ByteArraySerializer(), new ByteArraySerializer());
        settler = !settings.get("deletes").asBoolean() ? null : new Settler<>(
            List.of(Peer.connect(settings), Peer.connect(settings)),
            ids -> ids.stream().collect(Collectors.joining("','", "DELETE outbox FROM outbox FORCE INDEX (PRIMARY) WHERE id IN ('", "')")));
    }

    @Override
    public void handleBatch(
            List<ChangeEvent<SourceRecord, SourceRecord>> events,
            DebeziumEngine.RecordCommitter<ChangeEvent<SourceRecord, SourceRecord>> committer)
            throws InterruptedException {
        if (events.isEmpty()) {
            return;
        }
        events.forEach(event -> send(event.value()));
        committer.markProcessed(events.get(events.size() - 1));
        committer.markBatchFinished();
    }

    private void send(SourceRecord source) {
        String topic = source.topic();
        var record = new ProducerRecord<>(
            topic,
            text.fromConnectData(topic, source.keySchema(), source.key()),
            text.fromConnectData(topic, source.valueSchema(), source.value()));
        source.headers().forEach(header ->
            record.headers().add(header.key(), headers.fromConnectHeader(topic, header.key(), header.schema(), header.value())));
        String id = new String(record.headers().lastHeader("id").value(), StandardCharsets.UTF_8);
        producer.send(record, (metadata, error) -> {
            if (error != null) {
                Peer.die(error);
            } else if (settler != null) {
                settler.accepted(id);
            }
        });
    }
}
