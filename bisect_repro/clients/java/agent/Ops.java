package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;
import static bisectrepro.agent.Reflect.is;

import bisectrepro.agent.Tensors.Reading;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.function.Function;
import java.util.function.UnaryOperator;

/** ND4J's ops. Its methods call one another, so the outermost counts. */
final class Ops {
    private Ops() {}

    static Bridge.Exit executing(String method, Object executioner, Object[] arguments) {
        Track track = Track.current();
        Object op = arguments[0];
        if (track.inOp || !track.isActive()) return null;
        Object context = arguments.length > 1 && is(arguments[1], "OpContext") ? arguments[1] : null;
        Map<String, Object> numbers = new LinkedHashMap<>();
        Object inputs;
        if (is(op, "CustomOp")) {
            inputs = call(op, "inputArguments");
            addList("integers", Arrays.toString(Reflect.<long[]>call(op, "iArgs")), numbers);
            addList("flags", Arrays.toString(Reflect.<boolean[]>call(op, "bArgs")), numbers);
            for (double number : Reflect.<double[]>call(op, "tArgs")) numbers.put("number." + numbers.size(), number);
        } else {
            inputs = new Object[] {call(op, "x"), call(op, "y")};
            Object scalar = is(op, "ScalarOp") ? call(op, "scalar") : null;
            if (scalar != null) numbers.put("scalar", call(scalar, "getDouble", 0L));
            else addNumbers(call(op, "extraArgs"), numbers);
        }
        Map<String, Object> given = Tensors.within("input", context == null ? inputs : call(context, "getInputArrays"));
        String name = call(op, "opName");
        boolean isRandom = is(op, "CustomOp") && op.getClass().getName().contains(".ops.random.");
        if (isRandom && context != null) Generators.drawingInContext(context, name);
        return begin(name, is(op, "ReduceOp") ? "ReduceOp" : null, given, numbers, result -> result);
    }

    /** For a method that takes arrays and numbers. If it returns nothing, `written` picks the arrays that it wrote to. */
    static Bridge.Hook direct(UnaryOperator<List<Object>> written) {
        return (method, self, arguments) -> {
            Track track = Track.current();
            if (track.inOp || !track.isActive()) return null;
            Map<String, Object> given = Tensors.within("input", arguments), numbers = new LinkedHashMap<>();
            addNumbers(arguments, numbers);
            return begin(method, null, given, numbers, result -> result == null ? written.apply(new ArrayList<>(given.values())) : result);
        };
    }

    private static Bridge.Exit begin(
            String name, String family, Map<String, Object> given, Map<String, Object> numbers, Function<Object, Object> outputsOf) {
        Track track = Track.current();
        List<Object> inputs = Tensors.describe(given, Reading.AS_STORED, null);
        track.inOp = true;
        return (result, threw) -> {
            track.inOp = false;
            List<Object> outputs = result instanceof Double ? List.of(Tensors.number("output", (Double) result))
                    : Tensors.describe(Tensors.within("output", threw ? null : outputsOf.apply(result)), Reading.AS_STORED, null);
            track.event("op", name, inputs, outputs, numbers, family);
        };
    }

    private static void addList(String name, String list, Map<String, Object> numbers) {
        if (!list.equals("[]")) numbers.put(name, list);
    }

    private static void addNumbers(Object[] values, Map<String, Object> numbers) {
        for (int index = 0; values != null && index < values.length; index++) {
            if (values[index] instanceof Number) numbers.put("number." + index, values[index]);
        }
    }

    /** What such memory holds differs between equal runs. */
    static Bridge.Exit allocating(String method, Object factory, Object[] arguments) {
        Track track = Track.current();
        if (track.inOp || !track.isActive()) return null;
        return (array, threw) -> {
            Object buffer = threw ? null : call(array, "data");
            if (buffer != null) Feed.send("allocated", "block", Tensors.nameOfBlock(buffer));
        };
    }

    /** An op of a SameDiff graph has a name, which stands where a layer's would. */
    static Bridge.Exit inGraph(String method, Object session, Object[] arguments) {
        Track track = Track.current();
        if (track.inLayer || !track.inCall || !track.isActive()) return null;
        Track.Scope outer = track.scope;
        track.scope = outer.in(outer.phase, call(call(arguments[0], "getFirst"), "getName"));
        return (result, threw) -> track.scope = outer;
    }
}
