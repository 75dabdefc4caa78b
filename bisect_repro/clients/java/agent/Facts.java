package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;

import java.io.File;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;

/** The versions and settings of the process that can change a result. */
final class Facts {
    private static final Map<String, Object> SENT = new ConcurrentHashMap<>();
    private static volatile Class<?> nd4j;

    private Facts() {}

    /** The thread that starts ND4J is the one that runs the program. */
    static Bridge.Exit starting(String method, Object self, Object[] arguments) {
        Track.record();
        return (result, threw) -> {
            if (threw) return;
            nd4j = self.getClass();
            String jar = new File(nd4j.getProtectionDomain().getCodeSource().getLocation().getPath()).getName();
            if (jar.startsWith("nd4j-api-")) note("ND4J", jar.replaceAll("^nd4j-api-|\\.jar$", ""));
            note("back end", arguments[0].getClass().getSimpleName());
            note("device", Reflect.<Boolean>call(call(nd4j, "getEnvironment"), "isCPU") ? "cpu" : "cuda");
            note("BLAS", call(blas(), "getBlasVendor").toString());
            refresh();
        };
    }

    /** Note the settings that a program can change as it runs. */
    static void refresh() {
        if (nd4j == null) return;
        Object environment = call(nd4j, "getEnvironment");
        note("threads", call(environment, "maxThreads"));
        note("helpers allowed", call(environment, "helpersAllowed"));
        note("BLAS threads", call(blas(), "getMaxThreads"));
    }

    private static Object blas() {
        return call(call(nd4j, "factory"), "blas");
    }

    static void note(String name, Object value) {
        if (value != null && !value.equals(SENT.put(name, value))) Feed.send("facts", "values", Map.of(name, value));
    }
}
