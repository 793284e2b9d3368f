package peer;

import com.fasterxml.jackson.databind.ObjectMapper;
import com.sun.management.OperatingSystemMXBean;
import io.smallrye.mutiny.Multi;
import io.smallrye.reactive.messaging.ce.IncomingCloudEventMetadata;
import io.vertx.core.json.JsonObject;
import jakarta.enterprise.context.ApplicationScoped;
import jakarta.inject.Inject;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.lang.management.ManagementFactory;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CompletionStage;
import java.util.concurrent.atomic.AtomicLong;
import org.eclipse.microprofile.reactive.messaging.Incoming;
import org.eclipse.microprofile.reactive.messaging.Message;
import org.eclipse.microprofile.reactive.messaging.Outgoing;

/** Publishes or consumes rounds of events at full speed, and reports the process's clocks after each round. */
@ApplicationScoped
public class Load {
    private final int rounds = Integer.getInteger("load.rounds", 0);
    private final int roundSize = Integer.getInteger("load.round-size", 0);
    private final AtomicLong finished = new AtomicLong();

    @Inject
    ObjectMapper json;

    /** The messages are made beforehand, as in flowbridge's benchmark, and their data is serialised when sent. */
    @Outgoing("load-out")
    Multi<Message<Object>> publish() {
        return Multi.createFrom().deferred(() -> {
            List<Message<Object>> messages = read(Path.of(System.getProperty("load.events")));
            return Multi.createFrom().range(0, rounds * roundSize).map(number -> messages.get(number % messages.size()));
        });
    }

    @Incoming("load-in")
    CompletionStage<Void> consume(Message<byte[]> message) throws IOException {
        IncomingCloudEventMetadata<?> event = message.getMetadata(IncomingCloudEventMetadata.class).orElseThrow();
        if (json.readValue(message.getPayload(), Map.class).isEmpty()) {
            throw new IllegalStateException("the event " + event.getId() + " has no data");
        }
        count();
        return message.ack();
    }

    private List<Message<Object>> read(Path descriptions) {
        try (var lines = Files.lines(descriptions)) {
            return lines.map(JsonObject::new).map(this::messageOf).toList();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    private Message<Object> messageOf(JsonObject description) {
        return Message.of(description.getMap().get("json"))
                .addMetadata(Sender.metadataOf(description.getJsonObject("attributes")))
                .withAck(() -> {
                    count();
                    return CompletableFuture.completedFuture(null);
                });
    }

    private void count() {
        if (finished.incrementAndGet() % roundSize == 0) {
            long cpu = ManagementFactory.getPlatformMXBean(OperatingSystemMXBean.class).getProcessCpuTime();
            Reports.print(JsonObject.of("cpu", cpu / 1e9, "wall", System.nanoTime() / 1e9));
        }
    }
}
