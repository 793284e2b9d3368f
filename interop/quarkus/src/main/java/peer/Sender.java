package peer;

import io.smallrye.reactive.messaging.ce.OutgoingCloudEventMetadata;
import io.vertx.core.json.JsonObject;
import jakarta.enterprise.context.ApplicationScoped;
import java.net.URI;
import java.time.ZonedDateTime;
import java.util.Base64;
import org.eclipse.microprofile.reactive.messaging.Channel;
import org.eclipse.microprofile.reactive.messaging.Emitter;
import org.eclipse.microprofile.reactive.messaging.Message;
import org.eclipse.microprofile.reactive.messaging.OnOverflow;

/** Sends events. A Kafka channel has one mode and one serializer, so there is a channel for each. */
@ApplicationScoped
public class Sender {
    @Channel("flow-out")
    @OnOverflow(OnOverflow.Strategy.UNBOUNDED_BUFFER)
    Emitter<Object> strings;

    @Channel("bytes-out")
    Emitter<Object> bytes;

    @Channel("objects-out")
    Emitter<Object> objects;

    @Channel("structured-out")
    Emitter<Object> structured;

    void send(JsonObject order) {
        Object payload = payloadOf(order);
        var metadata = metadataOf(order.getJsonObject("attributes"));
        emitterFor(order.getString("mode"), payload).send(Message.of(payload).addMetadata(metadata));
    }

    private Emitter<Object> emitterFor(String mode, Object payload) {
        if (mode.equals("structured")) {
            return structured;
        }
        if (payload == null || payload instanceof String) {
            return strings;
        }
        return payload instanceof byte[] ? bytes : objects;
    }

    private static Object payloadOf(JsonObject order) {
        if (order.containsKey("base64")) {
            return Base64.getDecoder().decode(order.getString("base64"));
        }
        if (order.containsKey("text")) {
            return order.getString("text");
        }
        // Binary mode takes a plain Map or List. Structured mode over AMQP needs a JsonObject.
        return order.getString("mode").equals("binary") ? order.getMap().get("json") : order.getValue("json");
    }

    static OutgoingCloudEventMetadata<?> metadataOf(JsonObject attributes) {
        var metadata = OutgoingCloudEventMetadata.builder();
        attributes.getMap().forEach((name, value) -> {
            String text = value.toString();
            switch (name) {
                case "specversion" -> metadata.withSpecVersion(text);
                case "id" -> metadata.withId(text);
                case "source" -> metadata.withSource(URI.create(text));
                case "type" -> metadata.withType(text);
                case "subject" -> metadata.withSubject(text);
                case "time" -> metadata.withTimestamp(ZonedDateTime.parse(text));
                case "dataschema" -> metadata.withDataSchema(URI.create(text));
                case "datacontenttype" -> metadata.withDataContentType(text);
                default -> metadata.withExtension(name, value);
            }
        });
        return metadata.build();
    }
}
