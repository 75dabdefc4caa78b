package bisectrepro.agent;

import bisectrepro.agent.Tensors.Reading;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/** The state of a network's recurrent layers that one call reads. Most calls start from zeros, and read none. */
final class Recurrence {
    private final Map<String, Map<String, Object>> byLayer = new LinkedHashMap<>();

    Recurrence(Object network, Object[] arguments, boolean learns) {
        String pass = Arrays.stream(arguments).filter(each -> Reflect.is(each, "FwdPassType")).map(Object::toString)
                .findFirst().orElse(learns ? "RNN_ACTIVATE_WITH_STORED_STATE" : "STANDARD");
        if (pass.equals("STANDARD")) return;
        boolean isStepping = pass.equals("RNN_TIMESTEP");
        for (Object layer : Reflect.<Object[]>call(network, "getLayers")) {
            Object inner = layer;
            while (Reflect.is(inner, "BaseWrapperLayer")) inner = Reflect.call(inner, "getUnderlying");
            // The getters copy, and some layers' throw.
            Map<String, Object> state = Reflect.field(inner, isStepping ? "stateMap" : "tBpttStateMap");
            if (state != null) byLayer.put(Layers.nameOf(layer) + (isStepping ? "" : ".tbptt"), state);
        }
    }

    List<Object> describe() {
        List<Object> described = new ArrayList<>();
        byLayer.forEach((layer, state) -> {
            if (state.isEmpty()) described.add(Tensors.absent(layer + ".prevAct"));
            described.addAll(Tensors.describe(Tensors.within(layer, state), Reading.DIGEST, "buffer"));
        });
        return described;
    }

    /** Returns what puts the state back as it is now. A step replaces the arrays, and does not write to them. */
    Runnable saved() {
        Map<String, Map<String, Object>> copies = new HashMap<>();
        byLayer.forEach((layer, state) -> copies.put(layer, new HashMap<>(state)));
        return () -> byLayer.forEach((layer, state) -> {
            state.clear();
            state.putAll(copies.get(layer));
        });
    }
}
