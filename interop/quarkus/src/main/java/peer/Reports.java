package peer;

import io.vertx.core.json.JsonObject;

final class Reports {
    private Reports() {
    }

    /** As bytes, because the encoding of standard output depends on the locale. */
    static synchronized void print(JsonObject report) {
        System.out.writeBytes(report.toBuffer().appendString("\n").getBytes());
        System.out.flush();
    }
}
