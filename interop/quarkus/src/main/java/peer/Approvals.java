package peer;

import io.smallrye.reactive.messaging.ce.IncomingCloudEventMetadata;
import io.smallrye.reactive.messaging.ce.OutgoingCloudEventMetadata;
import io.vertx.core.buffer.Buffer;
import io.vertx.core.json.JsonObject;
import jakarta.enterprise.context.ApplicationScoped;
import java.net.URI;
import java.util.Map;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import org.eclipse.microprofile.reactive.messaging.Channel;
import org.eclipse.microprofile.reactive.messaging.Emitter;
import org.eclipse.microprofile.reactive.messaging.Message;
import org.eclipse.microprofile.reactive.messaging.OnOverflow;

/** Workflows that ask for an order's approval, and wait for the reply that names their instance. */
@ApplicationScoped
public class Approvals {
    private final Map<String, Integer> waiting = new ConcurrentHashMap<>();

    @Channel("flow-out")
    @OnOverflow(OnOverflow.Strategy.UNBOUNDED_BUFFER)
    Emitter<Object> requests;

    void start(int order) {
        String instance = UUID.randomUUID().toString();
        waiting.put(instance, order);
        var request = OutgoingCloudEventMetadata.builder()
                .withSource(URI.create("/approvals"))
                .withType("com.acme.approval.requested")
                .withDataContentType("application/json")
                .withExtension("flowinstanceid", instance)
                .withExtension("flowtaskid", "do/0/ask")
                .build();
        // JSON in a String, which is how Quarkus Flow hands its data to SmallRye.
        requests.send(Message.<Object>of(JsonObject.of("order", order).encode()).addMetadata(request));
    }

    void resume(IncomingCloudEventMetadata<?> reply) {
        reply.<String>getExtension("flowinstanceid").map(waiting::remove).ifPresent(order -> {
            Object answer = reply.getData() instanceof byte[] json ? Buffer.buffer(json).toJson() : reply.getData();
            Object task = reply.getExtensions().get("flowtaskid");
            Reports.print(JsonObject.of("resumed", order, "task", task, "answer", answer));
        });
    }
}
