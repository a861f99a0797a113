import com.fasterxml.jackson.databind.ObjectMapper;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.internals.BuiltInPartitioner;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.acl.AccessControlEntry;
import org.apache.kafka.common.acl.AclBinding;
import org.apache.kafka.common.acl.AclOperation;
import org.apache.kafka.common.acl.AclPermissionType;
import org.apache.kafka.common.resource.PatternType;
import org.apache.kafka.common.resource.ResourcePattern;
import org.apache.kafka.common.resource.ResourceType;
import org.apache.kafka.common.serialization.ByteArrayDeserializer;

/** What the tests need of Java's own clients: {@code BROKERS read TOPIC} and {@code BROKERS allow TOPIC USER OPERATION}. */
public final class Tool {
    public static void main(String[] arguments) throws Exception {
        Map<String, Object> settings = Map.of("bootstrap.servers", arguments[0]);
        if (arguments[1].equals("read")) {
            read(settings, arguments[2]);
        } else {
            allow(settings, arguments[2], arguments[3], AclOperation.fromString(arguments[4]));
        }
    }

    /** Prints each record that the topic has now, as a line of JSON. */
    private static void read(Map<String, Object> settings, String topic) throws Exception {
        var json = new ObjectMapper();
        try (var consumer = new KafkaConsumer<>(settings, new ByteArrayDeserializer(), new ByteArrayDeserializer())) {
            var partitions = consumer.partitionsFor(topic).stream().map(it -> new TopicPartition(topic, it.partition())).toList();
            consumer.assign(partitions);
            consumer.seekToBeginning(partitions);
            var ends = consumer.endOffsets(partitions);
            while (partitions.stream().anyMatch(partition -> consumer.position(partition) < ends.get(partition))) {
                for (var record : consumer.poll(Duration.ofMillis(100))) {
                    var headers = new ArrayList<List<String>>();
                    record.headers().forEach(header -> headers.add(List.of(header.key(), text(header.value()))));
                    var line = new HashMap<String, Object>(Map.of("partition", record.partition(), "headers", headers));
                    line.put("key", text(record.key()));
                    line.put("value", text(record.value()));
                    if (record.key() != null) {
                        line.put("javas_partition", BuiltInPartitioner.partitionForKey(record.key(), partitions.size()));
                    }
                    System.out.writeBytes(json.writeValueAsBytes(line));
                    System.out.println();
                }
            }
            System.out.flush();
            // Closing would wait for the last fetch.
            Runtime.getRuntime().halt(0);
        }
    }

    private static String text(byte[] bytes) {
        return bytes == null ? null : new String(bytes, StandardCharsets.UTF_8);
    }

    private static void allow(Map<String, Object> settings, String topic, String user, AclOperation operation) throws Exception {
        try (var admin = Admin.create(settings)) {
            var entry = new AccessControlEntry("User:" + user, "*", operation, AclPermissionType.ALLOW);
            var resource = new ResourcePattern(ResourceType.TOPIC, topic, PatternType.LITERAL);
            admin.createAcls(List.of(new AclBinding(resource, entry))).all().get();
        }
    }
}
