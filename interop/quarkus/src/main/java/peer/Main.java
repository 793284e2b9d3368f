package peer;

import static java.nio.charset.StandardCharsets.UTF_8;

import io.quarkus.runtime.QuarkusApplication;
import io.quarkus.runtime.annotations.QuarkusMain;
import io.vertx.core.json.JsonObject;
import jakarta.inject.Inject;
import java.io.BufferedReader;
import java.io.InputStreamReader;

/** Carries out the orders on standard input until it ends. interop/peers.py describes them. */
@QuarkusMain
public class Main implements QuarkusApplication {
    @Inject
    Sender sender;

    @Inject
    Approvals approvals;

    @Override
    public int run(String... arguments) {
        new BufferedReader(new InputStreamReader(System.in, UTF_8)).lines().map(JsonObject::new).forEach(order -> {
            if (order.containsKey("approve")) {
                approvals.start(order.getInteger("approve"));
            } else {
                sender.send(order);
            }
        });
        return 0;
    }
}
