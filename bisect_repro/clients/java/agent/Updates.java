package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;
import static bisectrepro.agent.Reflect.field;
import static bisectrepro.agent.Reflect.is;

import bisectrepro.agent.Tensors.Reading;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The steps of a training: gradients and the updater's state before each update, and the weights after it. */
final class Updates {
    private Updates() {}

    static Bridge.Exit optimizing(String method, Object optimizer, Object[] arguments) {
        return step(field(optimizer, "model"));
    }

    static Bridge.Exit trainingGraph(String method, Object session, Object[] arguments) {
        return step(field(session, "sameDiff"));
    }

    /** Its end comes after the constraints, which a listener does not see. */
    private static Bridge.Exit step(Object model) {
        Track track = Track.record();
        if (track.inUpdate) return null;
        Track.Scope outer = track.scope;
        track.inUpdate = true;
        track.optimizerFound();
        return (result, threw) -> {
            track.scope = new Track.Scope("optimizer", track.models.labelOf(model), null, null);
            if (!threw && track.isActive()) {
                if (is(result, "Loss")) track.look("loss", "loss", List.of(Tensors.number("loss", call(result, "totalLoss"))));
                track.look("state", "update", Tensors.describe(Models.weightsOf(model), Reading.DIGEST, "parameter"));
            }
            track.scope = outer;
            track.inUpdate = false;
            if (!threw) track.endStep("update");
        };
    }

    /** The updater turns the gradients into the update in place. In a loop of the user's own, its call is the step. */
    static Bridge.Exit updating(String method, Object updater, Object[] arguments) {
        Object model = field(updater, "network");
        Bridge.Exit exit = step(model);
        Track track = Track.current();
        track.scope = new Track.Scope("optimizer", track.models.labelOf(model), null, null);
        if (!track.isActive()) return exit;
        track.look("state", "gradients", Tensors.describe(Tensors.within("", arguments[0]), Reading.VALUES, "gradient"));
        Map<String, Object> moments = new LinkedHashMap<>(), settings = Feed.map("iteration", arguments[1], "epoch", arguments[2]);
        List<?> blocks = call(updater, "getUpdaterBlocks"); // each has the neighbouring weights that share one rule
        for (Object block : blocks) {
            Object first = Reflect.<List<?>>call(block, "getLayersAndVariablesInBlock").get(0);
            Object configuration = call(call(first, "getLayer"), "getConfig");
            String weight = call(first, "getParamName");
            String name = blocks.size() == 1 ? "updater" : "updater." + call(configuration, "getLayerName") + "_" + weight;
            moments.putAll(Tensors.within(name + ".state", call(block, "getUpdaterView")));
            addSettings(name, call(configuration, "getUpdaterByParam", weight), settings);
        }
        track.event("state", "optimizer state", null, Tensors.describe(moments, Reading.DIGEST, "optimizer state"), settings, null);
        return exit;
    }

    /** From its fields, since asking for the rate would run the user's schedule. */
    private static void addSettings(String path, Object rule, Map<String, Object> settings) {
        settings.put(path, rule.getClass().getSimpleName());
        for (String name : Reflect.fieldNames(rule)) {
            Object value = field(rule, name);
            if (value instanceof Double || value instanceof Integer || value instanceof Enum) settings.put(path + "." + name, value);
            else if (is(value, "ISchedule") && is(rule, "IUpdater")) addSettings(path + "." + name, value, settings);
        }
    }
}
