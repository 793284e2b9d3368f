package peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import com.fasterxml.jackson.databind.JsonNode;
import com.fasterxml.jackson.databind.ObjectMapper;
import io.cloudevents.CloudEvent;
import io.cloudevents.jackson.JsonFormat;
import io.cloudevents.kafka.CloudEventDeserializer;
import io.cloudevents.kafka.CloudEventSerializer;
import io.cloudevents.kafka.PartitionKeyExtensionInterceptor;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.time.Duration;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.errors.RecordDeserializationException;
import org.apache.kafka.common.serialization.StringDeserializer;
import org.apache.kafka.common.serialization.StringSerializer;

/** Carries out the orders on standard input until it ends. interop/peers.py describes them. */
public class Main {
    private static final String BROKER = System.getenv("PEER_HOST") + ":" + System.getenv("PEER_PORT");
    private static final ObjectMapper JSON = new ObjectMapper();
    private static final PrintStream REPORTS = new PrintStream(System.out, true, UTF_8);

    public static void main(String[] arguments) throws IOException {
        var receiver = new Thread(Main::receive);
        receiver.setDaemon(true);
        receiver.start();

        var orders = new BufferedReader(new InputStreamReader(System.in, UTF_8));
        try (var binary = producer("BINARY"); var structured = producer("STRUCTURED")) {
            for (String line = orders.readLine(); line != null; line = orders.readLine()) {
                JsonNode order = JSON.readTree(line);
                var producer = order.get("mode").asText().equals("binary") ? binary : structured;
                producer.send(new ProducerRecord<>(System.getenv("PEER_OUT"), Descriptions.toEvent(order)));
            }
        }
    }

    private static KafkaProducer<String, CloudEvent> producer(String encoding) {
        var settings = new HashMap<String, Object>(Map.of(
                "bootstrap.servers", BROKER,
                "key.serializer", StringSerializer.class,
                "value.serializer", CloudEventSerializer.class,
                "interceptor.classes", PartitionKeyExtensionInterceptor.class.getName(),
                CloudEventSerializer.ENCODING_CONFIG, encoding));
        if (encoding.equals("STRUCTURED")) {
            settings.put(CloudEventSerializer.EVENT_FORMAT_CONFIG, JsonFormat.CONTENT_TYPE);
        }
        return new KafkaProducer<>(settings);
    }

    private static void receive() {
        var consumer = new KafkaConsumer<String, CloudEvent>(Map.of(
                "bootstrap.servers", BROKER,
                "group.id", System.getenv("PEER_IN"),
                "auto.offset.reset", "earliest",
                "key.deserializer", StringDeserializer.class,
                "value.deserializer", CloudEventDeserializer.class));
        consumer.subscribe(List.of(System.getenv("PEER_IN")));
        while (true) {
            try {
                for (var record : consumer.poll(Duration.ofSeconds(1))) {
                    REPORTS.println(record.value() == null
                            ? refusal("the deserializer gave null")
                            : Descriptions.of(record.value()));
                }
            } catch (RecordDeserializationException error) {
                REPORTS.println(refusal(error.getCause().toString()));
                consumer.seek(error.topicPartition(), error.offset() + 1);
            }
        }
    }

    private static JsonNode refusal(String cause) {
        return JSON.createObjectNode().put("refused", cause);
    }
}
