import com.fasterxml.jackson.core.JsonGenerator;
import com.fasterxml.jackson.databind.JsonNode;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;

/** Writes the message that the relay would send, from the relay's own templates. */
final class Messages {
    private static final long TTL_SECONDS = 600;

    /** Literal parts, with the index of the value that follows each but the last. */
    private record Text(List<String> literals, List<Integer> slots) {
        static Text parse(String template, List<String> names) {
            var text = new Text(new ArrayList<>(), new ArrayList<>());
            String[] parts = template.split("\\{\\{ | }}", -1);
            for (int i = 0; i < parts.length; i++) {
                if (i % 2 == 0) {
                    text.literals.add(parts[i]);
                } else {
                    text.slots.add(names.indexOf(parts[i]));
                }
            }
            return text;
        }

        String fill(String[] values) {
            var text = new StringBuilder(literals.get(0));
            for (int i = 0; i < slots.size(); i++) {
                text.append(values[slots.get(i)]).append(literals.get(i + 1));
            }
            return text.toString();
        }
    }

    private record Template(int valueCount, String title, Text body, String link) {}

    private final Map<String, Template> templates = new HashMap<>();

    Messages(JsonNode kinds) {
        for (var kind : kinds.properties()) {
            JsonNode fields = kind.getValue();
            List<String> names = new ArrayList<>();
            fields.get("values").forEach(name -> names.add(name.asText()));
            Text body = Text.parse(fields.get("body").asText(), names);
            templates.put(kind.getKey(), new Template(names.size(), fields.get("title").asText(), body, fields.get("link").asText()));
        }
    }

    byte[] render(long id, String kind, String values, String token, long createdAt) throws IOException {
        Template template = templates.get(kind);
        long expiresAt = createdAt + TTL_SECONDS;
        long ttl = expiresAt - System.currentTimeMillis() / 1000;
        var bytes = new ByteArrayOutputStream(768);
        try (JsonGenerator json = Peer.JSON.getFactory().createGenerator(bytes)) {
            json.writeStartObject();
            json.writeObjectFieldStart("message");
            json.writeStringField("token", token);

            json.writeObjectFieldStart("data");
            json.writeStringField("title", template.title);
            json.writeStringField("body", template.body.fill(values.split(",", template.valueCount)).replace('\n', ' '));
            json.writeStringField("link", template.link);
            json.writeStringField("outbox_id", Long.toString(id));
            json.writeEndObject();

            json.writeObjectFieldStart("android");
            json.writeStringField("priority", "HIGH");
            json.writeStringField("ttl", ttl + "s");
            json.writeEndObject();

            json.writeObjectFieldStart("webpush");
            json.writeObjectFieldStart("headers");
            json.writeStringField("Urgency", "high");
            json.writeStringField("TTL", Long.toString(ttl));
            json.writeEndObject();
            json.writeEndObject();

            json.writeObjectFieldStart("apns");
            json.writeObjectFieldStart("headers");
            json.writeStringField("apns-priority", "5");
            json.writeStringField("apns-expiration", Long.toString(expiresAt));
            // Closing the generator closes the objects that are still open.
        }
        return bytes.toByteArray();
    }
}
