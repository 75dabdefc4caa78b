package bisectrepro;

import java.io.BufferedOutputStream;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.ObjectOutputStream;
import java.io.OutputStream;
import java.io.UncheckedIOException;
import java.lang.reflect.Array;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.Paths;
import java.nio.file.StandardOpenOption;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.TreeMap;
import java.util.UUID;
import java.util.function.Supplier;
import java.util.stream.Collectors;

/**
 * Records a training run for bisect-repro, as a stream of JSON lines and raw bytes. Needs Java 11 and nothing else.
 *
 * <pre>
 * try (BisectRepro run = BisectRepro.start()) {
 *     for (float[][] x : batches) {
 *         run.data("batch", x);
 *         run.record("hidden", hidden, Map.of("x", x, "w", w));
 *         run.step(Map.of("w", w));
 *     }
 * }
 * </pre>
 *
 * A value is a number, a primitive array of any depth, a {@link Tensor}, or maps and lists of them.
 */
public final class BisectRepro implements AutoCloseable {
    private static final String SAME_MACHINE = "Run both on the same hardware and versions, or compare with --tolerant.";
    private static final List<String> PHASES = List.of("setup", "data", "forward", "backward", "optimizer");
    private static final List<String> CAUSES = List.of("threads", "platform", "precision", "kernel-choice", "none");
    private static final List<String> LIBRARIES = List.of("java.", "jdk.", "sun.", "com.sun.", "scala.", "kotlin.",
            "org.deeplearning4j.", "org.nd4j.", "org.junit.", "org.apache.maven.", "org.gradle.", "bisectrepro.");
    private static final int MAX_DEPTH = 32, MAX_FRAMES = 32, MAX_TEXT = 4096;

    private final Map<String, Supplier<?>> generators = new LinkedHashMap<>();
    private final Map<String, String> states = new HashMap<>();
    private final Map<String, List<String>> sources = new HashMap<>();
    private final ByteBuffer buffer = ByteBuffer.allocate(1 << 16).order(ByteOrder.LITTLE_ENDIAN);
    private OutputStream lines, bytes; // null while there is nowhere to write
    private boolean closed;
    private long offset, steps, stopAfter = Long.MAX_VALUE;

    /** A flat primitive array with a shape. */
    public static final class Tensor {
        private static final Map<Class<?>, String> DTYPES = Map.of(float.class, "float32", double.class, "float64",
                int.class, "int32", long.class, "int64", short.class, "int16", byte.class, "int8",
                char.class, "uint16", boolean.class, "bool");

        private final List<?> rows; // primitive arrays, one after the other
        private final String dtype, order;
        private final long[] shape;

        private Tensor(List<?> rows, String dtype, long[] shape, String order) {
            this.rows = rows;
            this.dtype = dtype;
            this.shape = shape;
            this.order = order;
        }

        /** The same array, read with its first index changing fastest. */
        public Tensor columnMajor() {
            return new Tensor(rows, dtype, shape, "F");
        }

        /** Null unless the value is a primitive array, or a rectangular nest of them. */
        private static Tensor of(Object value) {
            List<Object> rows = List.of(value);
            List<Long> shape = new ArrayList<>();
            for (Class<?> type = value.getClass(); type.isArray(); type = type.getComponentType()) {
                int length = rows.isEmpty() || rows.get(0) == null ? 0 : Array.getLength(rows.get(0));
                if (rows.stream().anyMatch(row -> row == null || Array.getLength(row) != length)) return null;
                shape.add((long) length);
                String dtype = DTYPES.get(type.getComponentType());
                if (dtype != null) return new Tensor(rows, dtype, shape.stream().mapToLong(n -> n).toArray(), "C");
                rows = rows.stream().flatMap(row -> Arrays.stream((Object[]) row)).collect(Collectors.toList());
            }
            return null;
        }
    }

    /** A flat primitive array in row-major order, with its shape. */
    public static Tensor tensor(Object flat, long... shape) {
        Tensor whole = Tensor.of(flat);
        long size = Arrays.stream(shape).reduce(1, (product, length) -> length < 0 ? -1 : product * length);
        if (whole == null || whole.shape.length != 1 || whole.shape[0] != size) {
            throw new IllegalArgumentException("The shape " + Arrays.toString(shape) + " needs a flat primitive array of that size");
        }
        return new Tensor(whole.rows, whole.dtype, shape.clone(), "C");
    }

    private BisectRepro() {}

    /** Record under {@code bisect-repro capture} or {@code bisect-repro check}, and otherwise do nothing. */
    public static BisectRepro start() {
        return start(null);
    }

    /** As {@link #start()}, but otherwise write to a new file such as a.jsonl, for {@code bisect-repro import}. */
    public static BisectRepro start(String path) {
        BisectRepro run = new BisectRepro();
        String folder = System.getenv().getOrDefault("BISECT_REPRO_STREAMS", "");
        if (!folder.isEmpty() && Files.isDirectory(Paths.get(folder))) {
            path = Paths.get(folder, "java-" + UUID.randomUUID() + ".jsonl").toString();
            String limit = System.getenv().getOrDefault("BISECT_REPRO_STOP_AFTER", "");
            if (limit.matches("[0-9]{1,18}")) run.stopAfter = Long.parseLong(limit);
        }
        if (path != null) run.open(path);
        return run;
    }

    private void open(String path) {
        if (!path.endsWith(".jsonl")) throw new IllegalArgumentException("The path of a stream must end in .jsonl: " + path);
        try {
            lines = create(path);
            bytes = create(path.substring(0, path.length() - "jsonl".length()) + "bin");
        } catch (IOException error) {
            throw new UncheckedIOException("Cannot create " + path + " and its .bin file. Neither may exist yet", error);
        }
        noteUncaughtError(Paths.get(path).toAbsolutePath());
        ProcessHandle.Info process = ProcessHandle.current().info();
        List<String> command = new ArrayList<>(List.of(process.command().orElse("java")));
        command.addAll(Arrays.asList(process.arguments().orElse(new String[0])));
        writing(() -> line(fields("type", "start", "version", 1, "command", command, "folder", System.getProperty("user.dir"))));
        setting("Java", System.getProperty("java.vm.name") + " " + Runtime.version(), "platform", SAME_MACHINE);
        setting("architecture", System.getProperty("os.arch"), "platform", SAME_MACHINE);
        setting("processors", Runtime.getRuntime().availableProcessors(), "threads", "Start Java with -XX:ActiveProcessorCount={}.");
        // Not `close`: a hook cannot tell a finished run from one that was interrupted.
        Runtime.getRuntime().addShutdownHook(new Thread(() -> writing(this::flush)));
    }

    private static OutputStream create(String path) throws IOException {
        return new BufferedOutputStream(Files.newOutputStream(Paths.get(path), StandardOpenOption.CREATE_NEW), 1 << 16);
    }

    /** False where nothing is written, so that a caller can skip copying its arrays. */
    public synchronized boolean isRecording() {
        return lines != null;
    }

    /** Record values that come from outside the model, such as a batch, with one sample to a row. */
    public void data(String name, Object value) {
        emit(fields("type", "data", "name", named(name)), value, Map.of());
    }

    /** Record a result. */
    public void record(String name, Object value) {
        record(name, value, Map.of());
    }

    /** Record a result, and by name the arrays, numbers and strings that it was computed from. */
    public void record(String name, Object value, Map<String, ?> inputs) {
        record(name, value, inputs, "forward");
    }

    /** As above, in the phase "setup", "data", "forward", "backward" or "optimizer". */
    public void record(String name, Object value, Map<String, ?> inputs, String phase) {
        emit(fields("type", "record", "name", named(name), "phase", oneOf(PHASES, phase)), value, inputs);
    }

    /** Record a layer's output. {@code op} is its type, such as "DenseLayer". */
    public void layer(String path, String op, Object output, Map<String, ?> inputs) {
        emit(fields("type", "layer", "name", named(path), "op", op), output, inputs);
    }

    /** Record the gradient of a layer's output. */
    public void layerGradient(String path, String op, Object gradient) {
        emit(fields("type", "layer gradient", "name", named(path), "op", op), gradient, Map.of());
    }

    /** Record what one step leaves for the next: recurrent state, running statistics, an updater's moments. */
    public void state(String name, Object value) {
        emit(fields("type", "state", "name", named(name)), value, Map.of());
    }

    /** Record the weights as they stand, such as before the first step. */
    public void parameters(Object weights) {
        emit(fields("type", "parameters"), weights, Map.of());
    }

    /** Record the weights' gradients, under the same keys as the weights. */
    public void gradients(Object gradients) {
        emit(fields("type", "gradients"), gradients, Map.of());
    }

    /** Note a hyperparameter. One that differs is blamed only once a recorded value differs too. */
    public void config(String name, Object value) {
        Map<String, Object> values = fields(named(name), plain(value));
        writing(() -> line(fields("type", "config", "values", values, "stack", stack())));
    }

    /** Note a fact that changes rounding. Its cause is "threads", "platform", "precision", "kernel-choice" or "none". */
    public void setting(String name, Object value, String cause, String fix) {
        Map<String, Object> fields = fields("type", "setting", "name", named(name),
                "value", value == null ? "unset" : plain(value), "cause", oneOf(CAUSES, cause), "fix", fix);
        writing(() -> line(fields));
    }

    /** Watch a generator from now on. Its state is read by serializing it, which draws nothing. */
    public Random generator(String name, Random random) {
        generator(name, () -> {
            ByteArrayOutputStream state = new ByteArrayOutputStream();
            try (ObjectOutputStream out = new ObjectOutputStream(state)) {
                out.writeObject(random);
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
            return UUID.nameUUIDFromBytes(state.toByteArray());
        });
        return random;
    }

    /** Watch any other generator. {@code state} must draw nothing, and print alike exactly when the states are equal. */
    public void generator(String name, Supplier<?> state) {
        String key = "the generator " + named(name);
        writing(() -> {
            generators.put(key, state);
            writeGenerators(stack());
        });
    }

    /** End a step. */
    public void step() {
        writing(() -> line(fields("type", "step")));
        stepEnded();
    }

    /** End a step, and record the updated weights. */
    public void step(Object weights) {
        emit(fields("type", "step"), weights, Map.of());
        stepEnded();
    }

    private void stepEnded() {
        writing(() -> {
            flush();
            steps++;
        });
        if (isRecording() && steps >= stopAfter) System.exit(0); // `check` needs only so many steps
    }

    /** An error that leaves a try block closes the run as a clean end does. It shows only when nothing catches it. */
    private void noteUncaughtError(Path path) {
        Thread.UncaughtExceptionHandler next = Thread.currentThread().getUncaughtExceptionHandler();
        Thread.currentThread().setUncaughtExceptionHandler((thread, error) -> {
            try {
                String line = json(fields("type", "end", "error", error.getClass().getName())) + "\n";
                if (closed) Files.writeString(path, line, StandardOpenOption.APPEND);
            } catch (IOException ignored) {
                // the stream has been moved or imported
            } finally {
                next.uncaughtException(thread, error);
            }
        });
    }

    /** End the recording. Without this, the run counts as cut short. */
    @Override
    public void close() {
        writing(() -> {
            line(fields("type", "end"));
            bytes.close();
            lines.close();
            closed = true;
            lines = null;
        });
    }

    private void emit(Map<String, Object> fields, Object value, Map<String, ?> inputs) {
        if (!isRecording()) return;
        Map<String, Object> outputs = leaves(value, "", new TreeMap<>(), 0), given = leaves(inputs, "", new TreeMap<>(), 0);
        outputs.replaceAll(BisectRepro::asTensor);
        writing(() -> {
            List<Object> stack = stack();
            writeGenerators(stack);
            for (Map<String, Object> group : List.of(given, outputs)) {
                for (Map.Entry<String, Object> entry : group.entrySet()) {
                    Object leaf = entry.getValue();
                    entry.setValue(leaf instanceof Tensor ? write((Tensor) leaf) : plain(leaf));
                }
            }
            if (!given.isEmpty()) fields.put("inputs", given);
            boolean single = outputs.size() == 1 && outputs.containsKey("");
            fields.put(single ? "value" : "values", single ? outputs.get("") : outputs);
            fields.put("stack", stack);
            line(fields);
        });
    }

    private static Map<String, Object> leaves(Object node, String path, Map<String, Object> found, int depth) {
        if (depth > MAX_DEPTH) throw new IllegalArgumentException("A value is nested too deeply, or contains itself");
        if (node == null) return found;
        Tensor tensor = Tensor.of(node);
        Map<Object, Object> children = new LinkedHashMap<>();
        if (tensor == null && node instanceof Map) {
            children.putAll((Map<?, ?>) node);
        } else if (tensor == null && (node instanceof List || node instanceof Object[])) {
            for (Object child : node instanceof List ? (List<?>) node : Arrays.asList((Object[]) node)) children.put(children.size(), child);
        } else if (found.put(path, tensor == null ? node : tensor) != null) {
            throw new IllegalArgumentException("Cannot record two values that are both called " + path);
        }
        children.forEach((key, child) -> leaves(child, path + (path.isEmpty() ? "" : ".") + key, found, depth + 1));
        return found;
    }

    private static Tensor asTensor(String path, Object leaf) {
        if (leaf instanceof Tensor) return (Tensor) leaf;
        if (leaf instanceof Float) return tensor(new float[] {(Float) leaf});
        if (leaf instanceof Double) return tensor(new double[] {(Double) leaf});
        if (leaf instanceof Boolean) return tensor(new boolean[] {(Boolean) leaf});
        if (isWhole(leaf)) return tensor(new long[] {((Number) leaf).longValue()});
        throw new IllegalArgumentException("Cannot record the " + leaf.getClass().getSimpleName() + " " + path
                + ". Pass a primitive array, or BisectRepro.tensor(flat, shape)");
    }

    private static boolean isWhole(Object value) {
        return value instanceof Long || value instanceof Integer || value instanceof Short || value instanceof Byte;
    }

    private static Object plain(Object value) {
        if (value instanceof Float || value instanceof Double) return ((Number) value).doubleValue();
        return value == null || value instanceof Boolean || isWhole(value) ? value : value.toString();
    }

    private Map<String, Object> write(Tensor tensor) throws IOException {
        List<Long> shape = Arrays.stream(tensor.shape).boxed().collect(Collectors.toList());
        Map<String, Object> fields = fields("dtype", tensor.dtype, "shape", shape, "order", tensor.order, "offset", offset);
        for (Object row : tensor.rows) {
            for (int index = 0, length = Array.getLength(row); index < length; index++) {
                if (buffer.remaining() < Long.BYTES) drain();
                if (row instanceof float[]) buffer.putFloat(((float[]) row)[index]);
                else if (row instanceof double[]) buffer.putDouble(((double[]) row)[index]);
                else if (row instanceof int[]) buffer.putInt(((int[]) row)[index]);
                else if (row instanceof long[]) buffer.putLong(((long[]) row)[index]);
                else if (row instanceof short[]) buffer.putShort(((short[]) row)[index]);
                else if (row instanceof char[]) buffer.putChar(((char[]) row)[index]);
                else if (row instanceof byte[]) buffer.put(((byte[]) row)[index]);
                else buffer.put((byte) (((boolean[]) row)[index] ? 1 : 0));
            }
        }
        drain();
        return fields;
    }

    private void drain() throws IOException {
        bytes.write(buffer.array(), 0, buffer.position());
        offset += buffer.position();
        buffer.clear();
    }

    private void writeGenerators(List<Object> stack) throws IOException {
        for (Map.Entry<String, Supplier<?>> generator : generators.entrySet()) {
            String state = Arrays.deepToString(new Object[] {generator.getValue().get()});
            state = UUID.nameUUIDFromBytes(state.getBytes(StandardCharsets.UTF_8)).toString();
            if (!state.equals(states.put(generator.getKey(), state))) {
                line(fields("type", "generator", "name", generator.getKey(), "state", state, "stack", stack));
            }
        }
    }

    private List<Object> stack() {
        List<Object> frames = new ArrayList<>();
        for (StackTraceElement frame : new Throwable().getStackTrace()) {
            String owner = frame.getClassName(), file = frame.getFileName();
            if (file == null || frame.getLineNumber() < 1 || LIBRARIES.stream().anyMatch(owner::startsWith)) continue;
            String path = owner.substring(0, owner.lastIndexOf('.') + 1).replace('.', '/') + file;
            List<String> text = sources.computeIfAbsent(path, BisectRepro::readSource);
            String source = frame.getLineNumber() <= text.size() ? text.get(frame.getLineNumber() - 1).strip() : "";
            frames.add(fields("file", path, "line", frame.getLineNumber(), "function", frame.getMethodName(), "source", source));
            if (frames.size() == MAX_FRAMES) break;
        }
        return frames;
    }

    /** A report quotes the user's lines, and its reader may not have the files. */
    private static List<String> readSource(String path) {
        for (String root : List.of(System.getProperty("bisectrepro.sources", "."), "src/main/java", "src/test/java", "src")) {
            Path file = Paths.get(root, path);
            try {
                if (Files.isRegularFile(file)) return List.of(new String(Files.readAllBytes(file), StandardCharsets.UTF_8).split("\r\n|\r|\n"));
            } catch (IOException unreadable) {
                break;
            }
        }
        return List.of();
    }

    private interface Writing {
        void run() throws IOException;
    }

    /** A failure, such as a full disk, ends the recording and not the run. */
    private synchronized void writing(Writing action) {
        try {
            if (lines != null) action.run();
        } catch (IOException | RuntimeException error) {
            lines = null;
            System.err.println("bisect-repro: recording stopped at step " + steps + " (" + error + "). The run goes on.");
        }
    }

    /** Bytes first: a line is of no use without them. */
    private void flush() throws IOException {
        bytes.flush();
        lines.flush();
    }

    private void line(Map<String, Object> fields) throws IOException {
        lines.write((json(fields) + "\n").getBytes(StandardCharsets.UTF_8));
    }

    private static String json(Object value) {
        if (value instanceof Map) {
            return ((Map<?, ?>) value).entrySet().stream().map(entry -> json(entry.getKey()) + ":" + json(entry.getValue()))
                    .collect(Collectors.joining(",", "{", "}"));
        }
        if (value instanceof List) return ((List<?>) value).stream().map(BisectRepro::json).collect(Collectors.joining(",", "[", "]"));
        if (!(value instanceof String)) return String.valueOf(value);
        StringBuilder text = new StringBuilder("\"");
        ((String) value).codePoints().limit(MAX_TEXT).forEach(point -> {
            if (point < ' ' || point == '"' || point == '\\') text.append(String.format("\\u%04x", point));
            else text.appendCodePoint(point);
        });
        return text.append('"').toString();
    }

    private static Map<String, Object> fields(Object... namesAndValues) {
        Map<String, Object> fields = new LinkedHashMap<>();
        for (int index = 0; index < namesAndValues.length; index += 2) fields.put((String) namesAndValues[index], namesAndValues[index + 1]);
        return fields;
    }

    private static String named(String name) {
        if (name == null || name.isEmpty()) throw new IllegalArgumentException("The name must not be empty");
        return name;
    }

    private static String oneOf(List<String> choices, String choice) {
        if (choice == null || !choices.contains(choice)) throw new IllegalArgumentException(choice + " is not one of " + choices);
        return choice;
    }
}
