package bisectrepro.agent;

import java.io.BufferedOutputStream;
import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Array;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The file to which this process sends its messages. bisect_repro/feeds/messages.py declares them. */
final class Feed {
    private static final long PROCESS = ProcessHandle.current().pid();
    private static final String NAME = "java-" + PROCESS + "-" + System.nanoTime();
    // A stream and no channel, which would close when the user interrupts a thread.
    private static volatile OutputStream file;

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
        StringBuilder line = new StringBuilder();
        json(line, message);
        byte[] bytes = line.append('\n').toString().getBytes(StandardCharsets.UTF_8);
        write(bytes, bytes.length);
    }

    /** To keep several writes together, hold the lock of this class. */
    static synchronized void write(byte[] bytes, int length) {
        try {
            if (file != null) file.write(bytes, 0, length);
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
    }

    /** Let the launcher see the step that has ended, and end the process if it needs no more. */
    static synchronized void endStep() {
        try {
            if (file != null) file.flush();
        } catch (IOException error) {
            throw new UncheckedIOException(error);
        }
        if (new File(Orders.FEEDS, NAME + ".stop").exists()) Runtime.getRuntime().halt(0);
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
            json(out, ((List<?>) value).toArray());
        } else if (value.getClass().isArray()) {
            out.append('[');
            for (int index = 0; index < Array.getLength(value); index++) json(separated(out), Array.get(value, index));
            out.append(']');
        } else if (value instanceof Boolean || (value instanceof Number && Double.isFinite(((Number) value).doubleValue()))) {
            out.append(value);
        } else {
            out.append('"');
            for (char character : value.toString().toCharArray()) {
                if (character < ' ' || character == '"' || character == '\\') out.append(String.format("\\u%04x", (int) character));
                else out.append(character);
            }
            out.append('"');
        }
    }

    private static StringBuilder separated(StringBuilder out) {
        char last = out.charAt(out.length() - 1);
        return last == '{' || last == '[' ? out : out.append(',');
    }
}
