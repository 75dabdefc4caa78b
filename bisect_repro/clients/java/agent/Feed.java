package bisectrepro.agent;

import java.io.BufferedOutputStream;
import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.concurrent.locks.LockSupport;

/** The file to which this process sends its messages. bisect_repro/feeds/messages.py declares them. */
final class Feed {
    static final long OPENED_MILLIS = System.currentTimeMillis(), OPENED_NANOS = System.nanoTime();
    private static final long PROCESS = ProcessHandle.current().pid();
    private static final String NAME = "java-" + PROCESS + "-" + OPENED_NANOS;
    private static final File STOP = new File(Orders.FEEDS, NAME + ".stop"), READ = new File(Orders.FEEDS, NAME + ".read");
    private static final long MOST_UNREAD = 1 << 25, PATIENCE_NANOS = 60_000_000_000L, PAUSE_NANOS = 5_000_000;
    // A stream and no channel, which would close when the user interrupts a thread.
    private static volatile OutputStream file;
    private static long written;

    private Feed() {}

    static void open() throws IOException {
        file = new BufferedOutputStream(new FileOutputStream(new File(Orders.FEEDS, NAME + ".feed")), 1 << 16);
        ProcessHandle.Info process = ProcessHandle.current().info();
        List<String> command = new ArrayList<>(List.of(process.command().orElse("java")));
        command.addAll(List.of(process.arguments().orElse(new String[0])));
        send("start", "hooks", "dl4j", "process", PROCESS, "command", command, "folder", System.getProperty("user.dir"),
                "sources", System.getProperty("bisectrepro.sources", ""), "digest", Tensors.DIGEST);
        Facts.note("Java", System.getProperty("java.vm.name") + " " + Runtime.version());
    }

    static boolean isOpen() {
        return file != null;
    }

    /** Send a message from the calling thread, given the names and values of its fields. */
    static void send(String type, Object... fields) {
        Map<String, Object> message = map("type", type, "thread", Track.current().number);
        message.putAll(map(fields));
        StringBuilder line = new StringBuilder(1024);
        json(line, message);
        byte[] bytes = line.append('\n').toString().getBytes(StandardCharsets.UTF_8);
        write(bytes, bytes.length);
    }

    /** To keep several writes together, hold the lock of this class. */
    static synchronized void write(byte[] bytes, int length) {
        try {
            if (file != null) file.write(bytes, 0, length);
            written += length;
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Let the launcher see what has been sent, and end the process if it needs no more. */
    static synchronized void handOver() {
        try {
            if (file != null) file.flush();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        awaitReader();
        if (STOP.exists()) Runtime.getRuntime().halt(0);
    }

    private static void awaitReader() {
        long read = -1, since = 0;
        while (file != null && written - READ.length() > MOST_UNREAD && !STOP.exists()) {
            if (READ.length() != read) {
                read = READ.length();
                since = System.nanoTime();
            }
            if (System.nanoTime() - since > PATIENCE_NANOS) throw new IllegalStateException("nothing reads the recording");
            LockSupport.parkNanos(PAUSE_NANOS);
        }
    }

    /** Send a last message. */
    static synchronized void close(String type, Object... fields) {
        try (OutputStream closing = file) {
            if (closing != null) send(type, fields);
        } catch (IOException | UncheckedIOException ignored) {
            // without its last message, the recording counts as cut short
        } finally {
            file = null;
        }
    }

    static Map<String, Object> map(Object... namesAndValues) {
        Map<String, Object> map = new LinkedHashMap<>();
        for (int index = 0; index < namesAndValues.length; index += 2) {
            if (namesAndValues[index + 1] != null) map.put((String) namesAndValues[index], namesAndValues[index + 1]);
        }
        return map;
    }

    private static void json(StringBuilder out, Object value) {
        if (value instanceof Map) {
            out.append('{');
            ((Map<?, ?>) value).forEach((name, item) -> {
                json(separated(out), name);
                json(out.append(':'), item);
            });
            out.append('}');
        } else if (value instanceof List) {
            out.append('[');
            for (Object item : (List<?>) value) json(separated(out), item);
            out.append(']');
        } else if (value instanceof long[]) {
            out.append(Arrays.toString((long[]) value));
        } else if (value instanceof Boolean || (value instanceof Number && Double.isFinite(((Number) value).doubleValue()))) {
            out.append(value);
        } else {
            quote(out, value.toString());
        }
    }

    private static void quote(StringBuilder out, String text) {
        out.append('"');
        int plainFrom = 0;
        for (int index = 0; index < text.length(); index++) {
            char character = text.charAt(index);
            if (character >= ' ' && character != '"' && character != '\\') continue;
            out.append(text, plainFrom, index).append(String.format("\\u%04x", (int) character));
            plainFrom = index + 1;
        }
        out.append(plainFrom == 0 ? text : text.substring(plainFrom)).append('"');
    }

    private static StringBuilder separated(StringBuilder out) {
        char last = out.charAt(out.length() - 1);
        return last == '{' || last == '[' ? out : out.append(',');
    }
}
