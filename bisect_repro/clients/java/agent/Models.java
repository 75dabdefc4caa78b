package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;
import static bisectrepro.agent.Reflect.field;
import static bisectrepro.agent.Reflect.is;

import bisectrepro.agent.Tensors.Reading;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The models of one thread, and their calls: a network's or a SameDiff graph's. */
final class Models {
    private static final List<String> BATCH = List.of("input", "inputs", "labels", "mask", "inputMaskArrays", "labelMaskArrays");

    private final Known<String> labels = new Known<>();
    private final Map<String, Integer> counts = new HashMap<>();
    private Object last; // held, or the garbage collector would decide whether its final state is seen

    static Bridge.Exit calling(String method, Object network, Object[] arguments) {
        Track track = Track.record();
        if (track.inCall) return null;
        boolean learns = method.contains("Gradient");
        boolean trains = learns || Arrays.stream(arguments).filter(Boolean.class::isInstance).findFirst().orElse(false).equals(true);
        Map<String, Object> batch = new LinkedHashMap<>();
        for (Object array : Tensors.within("", arguments).values()) batch.put("input." + batch.size(), array);
        if (batch.isEmpty()) {
            for (String name : BATCH) batch.putAll(Tensors.within(name.replaceFirst("^inputs?$", "features"), field(network, name)));
        }
        Recurrence recurrence = new Recurrence(network, arguments, learns);
        Runnable undo = !Orders.UNDO_AT.isEmpty() && Stacks.now().passesOneOf(Orders.UNDO_AT) ? recurrence.saved() : null;
        Bridge.Exit exit = track.models.begin(network, trains, track.isActive() ? recurrence.describe() : List.of(), batch);
        return (result, threw) -> {
            if (!threw && track.isActive() && method.equals("computeGradientAndScore")) {
                track.scope = track.scope.in("forward", "");
                track.look("loss", "loss", List.of(Tensors.number("loss", call(network, "score"))));
            }
            if (undo != null) undo.run();
            exit.exit(result, threw);
        };
    }

    static Bridge.Exit callingGraph(String method, Object session, Object[] arguments) {
        Track track = Track.record();
        if (track.inCall) return null;
        return track.models.begin(field(session, "sameDiff"), track.inUpdate, List.of(), Tensors.within("", arguments[1]));
    }

    private Bridge.Exit begin(Object model, boolean trains, List<Object> carried, Map<String, Object> batch) {
        Track track = Track.current();
        Track.Scope outer = track.scope;
        boolean isNew = labels.get(model) == null;
        Track.Scope whole = track.scope = new Track.Scope("forward", labelOf(model), "", trains ? "train" : "eval");
        track.inCall = true;
        track.sendScope();
        if (isNew && !is(model, "SameDiff")) Layers.noteKernels(model);
        if (track.isActive()) {
            Facts.refresh();
            List<Object> state = new ArrayList<>(Tensors.describe(weightsOf(model), isNew ? Reading.VALUES : Reading.DIGEST, "parameter"));
            state.addAll(carried);
            track.look("state", "model state", state);
            track.look("input", "model input", Tensors.describe(batch, Reading.VALUES, null));
        }
        return (result, threw) -> {
            track.scope = whole;
            // What a graph returns in training are the updates, which have been made by then.
            boolean hasResult = !threw && !(trains && is(model, "SameDiff"));
            if (hasResult && track.isActive()) track.look("layer", model.getClass().getSimpleName(), describeResult(result));
            track.scope = outer;
            track.inCall = false;
            track.endStep("call");
        };
    }

    private static List<Object> describeResult(Object result) {
        if (result instanceof Double) return List.of(Tensors.number("output", (Double) result));
        return Tensors.describe(Tensors.within("output", result), Reading.VALUES, null);
    }

    String labelOf(Object model) {
        last = model;
        if (labels.get(model) == null) {
            String kind = model.getClass().getSimpleName();
            int number = counts.merge(kind, 1, Integer::sum);
            labels.put(model, number == 1 ? kind : kind + "#" + number);
        }
        return labels.get(model);
    }

    static Map<String, Object> weightsOf(Object model) {
        if (!is(model, "SameDiff")) return Tensors.within("", call(model, "paramTable"));
        Map<String, Object> weights = new LinkedHashMap<>();
        for (Object variable : Reflect.<List<?>>call(model, "variables")) {
            if (!call(variable, "getVariableType").toString().equals("VARIABLE")) continue;
            weights.putAll(Tensors.within(call(variable, "name"), call(variable, "getArr")));
        }
        return weights;
    }

    static Bridge.Exit saving(String method, Object self, Object[] arguments) {
        Track track = Track.current();
        if (track.isRecorded) track.look("state", "saved tensors", Tensors.describe(weightsOf(arguments[0]), Reading.VALUES, "saved tensor"));
        return null;
    }

    private static boolean isClosed(Object model) {
        Object weights = field(model, "flattenedParams");
        return weights != null && Reflect.<Boolean>call(weights, "wasClosed");
    }

    void lookAtLast() {
        Track track = Track.current();
        if (last != null && !isClosed(last)) {
            track.scope = new Track.Scope(null, labelOf(last), null, null);
            track.look("state", "final state", Tensors.describe(weightsOf(last), Reading.VALUES, "parameter"));
        }
        last = null;
    }
}
