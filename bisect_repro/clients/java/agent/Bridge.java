package bisectrepro.agent;

import java.io.File;
import java.lang.instrument.Instrumentation;
import java.net.URL;
import java.net.URLClassLoader;

/**
 * The only part of the agent that the program's classes can see. The rest has a class loader of its own, so that it
 * cannot clash with the program's libraries.
 */
public final class Bridge {
    /** Hears of the calls of some methods. */
    public interface Hook {
        /** Returns what to do when the call ends, or null for nothing. */
        Exit enter(String method, Object self, Object[] arguments);
    }

    public interface Exit {
        /** `result` is null for a call that returns nothing, or that threw. */
        void exit(Object result, boolean threw);
    }

    public static volatile Hook[] hooks;

    private Bridge() {}

    /** `folder` holds the agent's other classes and Byte Buddy. An error here would stop Java from starting. */
    public static void premain(String folder, Instrumentation instrumentation) {
        String feeds = System.getenv("BISECT_REPRO_FEEDS");
        if (feeds == null || !new File(feeds).isDirectory()) return;
        try {
            URL[] path = {new File(folder, "classes").toURI().toURL(), new File(folder, "byte-buddy.jar").toURI().toURL()};
            Class<?> agent = new URLClassLoader(path, null).loadClass("bisectrepro.agent.Agent");
            agent.getMethod("install", String.class, Instrumentation.class).invoke(null, folder, instrumentation);
        } catch (UnsupportedClassVersionError tooOld) {
            System.err.println("bisect-repro: this process is not recorded, because that needs Java 11 or later.");
        } catch (Throwable error) {
            Throwable cause = error.getCause() == null ? error : error.getCause();
            System.err.println("bisect-repro: this process is not recorded (" + cause + ").");
        }
    }
}
