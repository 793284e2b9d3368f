package peer;

import io.smallrye.reactive.messaging.ce.IncomingCloudEventMetadata;
import io.vertx.core.json.JsonObject;
import jakarta.enterprise.context.ApplicationScoped;
import jakarta.inject.Inject;
import java.time.format.DateTimeFormatter;
import java.util.Base64;
import java.util.concurrent.CompletionStage;
import org.eclipse.microprofile.reactive.messaging.Incoming;
import org.eclipse.microprofile.reactive.messaging.Message;

/** Reports each event as SmallRye presents it to an application. */
@ApplicationScoped
public class Receiver {
    @Inject
    Approvals approvals;

    @Incoming("flow-in")
    CompletionStage<Void> receive(Message<?> message) {
        IncomingCloudEventMetadata<?> event = message.getMetadata(IncomingCloudEventMetadata.class).orElseThrow();
        var report = new JsonObject().put("attributes", attributesOf(event));
        if (event.getData() instanceof byte[] bytes) {
            report.put("base64", Base64.getEncoder().encodeToString(bytes));
        } else if (event.getData() != null) {
            report.put(event.getData() instanceof String ? "text" : "json", event.getData());
        }
        Reports.print(report);
        approvals.resume(event);
        return message.ack();
    }

    private static JsonObject attributesOf(IncomingCloudEventMetadata<?> event) {
        var attributes = new JsonObject()
                .put("specversion", event.getSpecVersion())
                .put("id", event.getId())
                .put("source", event.getSource().toString())
                .put("type", event.getType());
        event.getSubject().ifPresent(subject -> attributes.put("subject", subject));
        event.getTimeStamp().ifPresent(time -> attributes.put("time", DateTimeFormatter.ISO_OFFSET_DATE_TIME.format(time)));
        event.getDataSchema().ifPresent(schema -> attributes.put("dataschema", schema.toString()));
        event.getDataContentType().ifPresent(type -> attributes.put("datacontenttype", type));
        event.getExtensions().forEach((name, value) -> {
            // SmallRye also lists this header as an extension, where no application would look for it.
            if (!name.equals("datacontenttype")) {
                attributes.put(name, value);
            }
        });
        return attributes;
    }
}
