package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;
import static bisectrepro.agent.Reflect.is;

import bisectrepro.agent.Tensors.Reading;
import java.util.List;

/** The passes through a network's layers, or a graph's vertices. Wrappers and overloads nest, so the outermost counts. */
final class Layers {
    private Layers() {}

    static Bridge.Exit forward(String method, Object part, Object[] arguments) {
        Track track = Track.current();
        if (!isWanted(track, part)) return null;
        Track.Scope outer = enter(track, track.scope.phase, part);
        Object given = is(part, "GraphVertex") ? call(part, "getInputs") : new Object[] {arguments[0]};
        List<Object> inputs = Tensors.describe(Tensors.within("input", given), Reading.DIGEST, null);
        return (result, threw) -> {
            List<Object> outputs = Tensors.describe(Tensors.within("output", result), Reading.VALUES, null);
            if (!threw) track.event("layer", typeOf(part), inputs, outputs, null, null);
            track.scope = outer;
            track.inLayer = false;
        };
    }

    /** The gradient of the layer's output is read first, since the backward pass works in place. */
    static Bridge.Exit backward(String method, Object part, Object[] arguments) {
        Track track = Track.current();
        if (!isWanted(track, part)) return null;
        enter(track, "backward", part);
        Object gradient = is(part, "GraphVertex") ? call(part, "getEpsilon") : arguments[0];
        track.look("gradient", typeOf(part), Tensors.describe(Tensors.within("output", gradient), Reading.VALUES, null));
        return (result, threw) -> {
            track.scope = track.scope.in("backward", "");
            track.inLayer = false;
        };
    }

    private static boolean isWanted(Track track, Object part) {
        return track.inCall && !track.inLayer && track.isActive() && (is(part, "Layer") || is(part, "GraphVertex"));
    }

    /** Returns the scope that it leaves. */
    private static Track.Scope enter(Track track, String phase, Object part) {
        Track.Scope outer = track.scope;
        track.scope = outer.in(phase, nameOf(part));
        track.inLayer = true;
        return outer;
    }

    static String nameOf(Object part) {
        if (is(part, "GraphVertex")) return call(part, "getVertexName");
        String name = call(configurationOf(part), "getLayerName");
        return name == null ? "layer" + call(part, "getIndex") : name;
    }

    private static String typeOf(Object part) {
        return (is(part, "LayerVertex") ? call(part, "getLayer") : part).getClass().getSimpleName();
    }

    private static Object configurationOf(Object layer) {
        return call(call(layer, "conf"), "getLayer");
    }

    /** Note what chooses the kernels of a network's convolutions. */
    static void noteKernels(Object network) {
        for (Object layer : Reflect.<Object[]>call(network, "getLayers")) {
            for (String name : List.of("cudnnAlgoMode", "cudnnFwdAlgo", "cudnnBwdFilterAlgo", "cudnnBwdDataAlgo")) {
                Facts.note(name, Reflect.field(configurationOf(layer), name));
            }
            Object helper = Reflect.field(layer, "helper");
            if (helper != null) Facts.note("helper of " + typeOf(layer), helper.getClass().getSimpleName());
        }
    }
}
