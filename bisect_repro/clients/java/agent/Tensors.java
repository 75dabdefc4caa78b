package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;
import static bisectrepro.agent.Reflect.is;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.util.ArrayList;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.regex.Pattern;

/** Describes ND4J's arrays for the feed. It runs no op and allocates nothing in a workspace. */
final class Tensors {
    static final String DIGEST = "crc32c-crc32";
    private static final long SMALL = 1 << 16; // bytes
    private static final Pattern NUMERIC = Pattern.compile("bool|b?float\\d+|u?int\\d+");
    private static final Map<String, String> DTYPES = Map.of("FLOAT", "float32", "DOUBLE", "float64", "HALF", "float16",
            "LONG", "int64", "INT", "int32", "SHORT", "int16", "BYTE", "int8", "UBYTE", "uint8");

    /** How a tensor is read. */
    enum Reading {
        AS_STORED, // for an op, where a transposed copy would cost too much
        DIGEST,
        VALUES, // in the steps that are measured, and always if it is small
    }

    private Tensors() {}

    /** The arrays in a value, each under its dotted path. */
    static Map<String, Object> within(String path, Object value) {
        Map<String, Object> found = new LinkedHashMap<>();
        collect(path, value, found);
        return found;
    }

    private static void collect(String path, Object value, Map<String, Object> found) {
        String prefix = path.isEmpty() ? "" : path + ".";
        if (is(value, "INDArray")) {
            found.put(path, value);
        } else if (value instanceof Map) {
            ((Map<?, ?>) value).forEach((key, item) -> collect(prefix + key, item, found));
        } else if (value instanceof Object[] || value instanceof List) {
            Object[] items = value instanceof List ? ((List<?>) value).toArray() : (Object[]) value;
            for (int index = 0; index < items.length; index++) collect(prefix + index, items[index], found);
        } else if (is(value, "Gradient")) {
            collect(path, call(value, "gradientForVariable"), found);
        } else if (is(value, "DataSet") || is(value, "MultiDataSet") || is(value, "Pair")) {
            for (String name : Reflect.fieldNames(value)) collect(prefix + name, Reflect.field(value, name), found);
        }
    }

    /** `holds` says what the arrays are to a model, or is null. */
    static List<Object> describe(Map<String, Object> arrays, Reading reading, String holds) {
        List<Object> described = new ArrayList<>();
        arrays.forEach((name, array) -> described.add(describe(name, array, reading, holds)));
        return described;
    }

    /** Stands for state that a model does not have just now. */
    static Object absent(String name) {
        return Feed.map("name", name, "dtype", "float32", "shape", new long[1], "digest", 0, "holds", "buffer");
    }

    static Object number(String name, double value) {
        ByteBuffer memory = ByteBuffer.allocate(Double.BYTES).order(ByteOrder.LITTLE_ENDIAN).putDouble(0, value);
        Map<String, Object> fields = Feed.map("name", name, "dtype", "float64", "shape", new long[0]);
        return withDigest(fields, new Elements(new long[0], new long[0], Double.BYTES, false), memory, true);
    }

    private static Object describe(String name, Object array, Reading reading, String holds) {
        Object type = call(array, "dataType");
        String dtype = DTYPES.getOrDefault(type.toString(), type.toString().toLowerCase(Locale.ROOT));
        Map<String, Object> fields = Feed.map("name", name, "dtype", dtype, "shape", new long[1], "digest", 0, "holds", holds);
        if (Reflect.<Long>call(array, "length") == 0) return fields;
        long[] shape = call(array, "shape"), strides = call(array, "stride");
        fields.put("shape", shape);
        fields.remove("digest");
        if (!NUMERIC.matcher(dtype).matches() || !isAlive(array)) return fields;
        int width = call(type, "width");
        Elements elements = new Elements(shape, strides, width, reading == Reading.AS_STORED);
        if (elements.span > Integer.MAX_VALUE) return fields; // beyond what a ByteBuffer can reach
        Object buffer = call(array, "data"), pointer = call(buffer, "addressPointer");
        fields.put("strides", strides);
        if (Orders.LEVEL.equals("ops")) fields.put("place", placeOf(buffer, call(pointer, "address"), elements.span));
        ByteBuffer memory = call(call(pointer, "capacity", elements.span / width), "asByteBuffer");
        boolean isSent = reading == Reading.VALUES && (elements.size <= SMALL || Track.current().measures());
        return withDigest(fields, elements, memory, isSent);
    }

    private static Object withDigest(Map<String, Object> fields, Elements elements, ByteBuffer memory, boolean isSent) {
        long digest;
        if (isSent) {
            synchronized (Feed.class) {
                Feed.send("bytes", "size", elements.size);
                digest = elements.digest(memory, true);
            }
            fields.put("sent", true);
        } else {
            digest = elements.digest(memory, false);
        }
        fields.put("digest", digest);
        return fields;
    }

    /** Reading freed memory would crash Java, where ND4J itself throws an exception. */
    private static boolean isAlive(Object array) {
        if (Reflect.<Boolean>call(array, "wasClosed") || Reflect.<Boolean>call(array, "isCompressed")) return false;
        if (!Reflect.<Boolean>call(array, "isAttached")) return true;
        Object buffer = call(array, "data"), workspace = call(buffer, "getParentWorkspace");
        if (workspace == null || call(workspace, "getWorkspaceType").toString().equals("CIRCULAR")) return true;
        return Reflect.<Boolean>call(workspace, "isScopeActive")
                && call(workspace, "getGenerationId").equals(call(buffer, "getGenerationId"));
    }

    private static List<Object> placeOf(Object buffer, long address, long span) {
        Object block = blockOf(buffer);
        long start = block == buffer ? 0 : address - Reflect.<Long>call(call(block, "addressPointer"), "address");
        return List.of(nameOfBlock(block), start, start + span);
    }

    private static Object blockOf(Object buffer) {
        Object outer = call(buffer, "underlyingDataBuffer");
        return outer == null || outer == buffer ? buffer : blockOf(outer);
    }

    /** A workspace gives out the same addresses again and again, so they cannot serve as names. */
    static String nameOfBlock(Object buffer) {
        return call(blockOf(buffer), "getUniqueId");
    }
}
