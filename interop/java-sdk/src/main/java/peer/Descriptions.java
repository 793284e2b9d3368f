package peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.node.JsonNodeFactory;
import io.cloudevents.CloudEvent;
import io.cloudevents.core.builder.CloudEventBuilder;
import java.io.IOException;
import java.time.OffsetDateTime;
import java.time.format.DateTimeFormatter;

/** Turns the tests' description of an event into the SDK's event, and back. */
final class Descriptions {
    private Descriptions() {
    }

    static CloudEvent toEvent(JsonNode description) throws IOException {
        var event = CloudEventBuilder.v1();
        description.get("attributes").fields().forEachRemaining(attribute -> {
            String name = attribute.getKey();
            JsonNode value = attribute.getValue();
            if (value.isBoolean()) {
                event.withExtension(name, value.booleanValue());
            } else if (value.isInt()) {
                event.withExtension(name, value.intValue());
            } else if (!name.equals("specversion")) {
                event.withContextAttribute(name, value.textValue());
            }
        });
        if (description.has("base64")) {
            event.withData(description.get("base64").binaryValue());
        } else if (description.has("text")) {
            event.withData(description.get("text").textValue().getBytes(UTF_8));
        } else if (description.has("json")) {
            event.withData(description.get("json").toString().getBytes(UTF_8));
        }
        return event.build();
    }

    static JsonNode of(CloudEvent event) {
        var description = JsonNodeFactory.instance.objectNode();
        var attributes = description.putObject("attributes");
        for (String name : event.getAttributeNames()) {
            Object value = event.getAttribute(name);
            attributes.put(name, value instanceof OffsetDateTime time
                    ? DateTimeFormatter.ISO_OFFSET_DATE_TIME.format(time)
                    : value.toString());
        }
        event.getExtensionNames().forEach(name -> attributes.putPOJO(name, event.getExtension(name)));
        if (event.getData() != null) {
            description.put("base64", event.getData().toBytes());
        }
        return description;
    }
}
