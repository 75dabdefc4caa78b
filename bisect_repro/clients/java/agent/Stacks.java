package bisectrepro.agent;

import java.io.IOException;
import java.security.CodeSource;
import java.util.ArrayList;
import java.util.Iterator;
import java.util.List;
import java.util.Map;
import java.util.concurrent.ConcurrentHashMap;
import java.util.jar.JarFile;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** The user's own frames in the calling thread, and the library's method beneath them. */
final class Stacks {
    private static final int MAX_FRAMES = 32;
    private static final Pattern LIBRARIES = Pattern.compile("(scala|kotlin|groovy|ch\\.qos|com\\.google|com\\.intellij|worker\\.org"
            + "|org\\.(nd4j|deeplearning4j|datavec|bytedeco|apache|codehaus|eclipse|gradle|junit|slf4j|springframework))\\..*");
    private static final Pattern LAUNCHERS =
            Pattern.compile("(com\\.intellij|worker\\.org|org\\.(apache\\.maven|codehaus|eclipse|gradle|junit|springframework))\\..*");
    private static final String OWN_PACKAGES = ownPackages();
    private static final StackWalker WALKER = StackWalker.getInstance(StackWalker.Option.RETAIN_CLASS_REFERENCE);
    private static final Map<List<List<Object>>, Integer> NUMBERS = new ConcurrentHashMap<>();
    private static final ClassValue<Boolean> IS_USERS = new ClassValue<>() {
        @Override
        protected Boolean computeValue(Class<?> type) {
            return isUsers(type);
        }
    };
    // A library's thread has no line of the user's but the one that started it.
    private static final ThreadLocal<Stacks> STARTED_AT = new InheritableThreadLocal<>() {
        @Override
        protected Stacks childValue(Stacks parents) {
            return Track.aside(Stacks::now);
        }
    };

    private List<List<Object>> frames = new ArrayList<>(); // each with its file, line and method
    private Class<?> library;
    private String method;
    private boolean isInInitializer; // of a library's class

    static Stacks now() {
        Stacks stack = WALKER.walk(frames -> new Stacks(frames.iterator()));
        Stacks startedAt = STARTED_AT.get(); // reading it also makes new threads inherit it
        if (stack.isEmpty() && startedAt != null) stack.frames = startedAt.frames;
        return stack;
    }

    private Stacks(Iterator<StackWalker.StackFrame> all) {
        StackWalker.StackFrame beneath = null;
        while (all.hasNext() && frames.size() < MAX_FRAMES) {
            StackWalker.StackFrame frame = all.next();
            Class<?> type = frame.getDeclaringClass();
            if (IS_USERS.get(type) && frame.getFileName() != null && frame.getLineNumber() > 0) {
                String folder = type.getPackageName().isEmpty() ? "" : type.getPackageName().replace('.', '/') + "/";
                frames.add(List.of(folder + frame.getFileName(), frame.getLineNumber(), methodOf(frame)));
            } else if (frames.isEmpty()) {
                beneath = frame;
                isInInitializer |= frame.getMethodName().equals("<clinit>");
            }
        }
        if (beneath != null && !frames.isEmpty()) {
            library = beneath.getDeclaringClass();
            method = beneath.getMethodName();
        }
    }

    /** A lambda's name holds a counter, which an edit changes, after the name of the method that it is written in. */
    private static String methodOf(StackWalker.StackFrame frame) {
        String name = frame.getMethodName();
        return name.startsWith("lambda$") ? name.split("\\$")[1] : name;
    }

    /** What a build tool has compiled into a folder is the user's, in whatever package. */
    private static boolean isUsers(Class<?> type) {
        ClassLoader loader = type.getClassLoader();
        if (loader == null || loader == Stacks.class.getClassLoader()) return false;
        if (type.getModule().isNamed() && type.getModule().getName().matches("(java|jdk)\\..*")) return false;
        CodeSource source = type.getProtectionDomain().getCodeSource();
        String path = source == null || source.getLocation() == null ? "" : source.getLocation().toString();
        if (path.startsWith("file:") && path.endsWith("/")) return true;
        if (OWN_PACKAGES != null && type.getName().startsWith(OWN_PACKAGES)) return true;
        return !(path.contains("/.m2/") || path.contains("/.gradle/") || LIBRARIES.matcher(type.getName()).matches());
    }

    /** The first three parts of the main class's package, as in org.deeplearning4j.examples. Null under a launcher. */
    private static String ownPackages() {
        String command = System.getProperty("sun.java.command", ""), path = System.getProperty("java.class.path", "");
        String main = command.split(" ")[0];
        if (path.endsWith(".jar") && command.startsWith(path)) {
            try (JarFile jar = new JarFile(path, false)) {
                main = jar.getManifest().getMainAttributes().getValue("Main-Class");
            } catch (IOException unreadable) {
                return null;
            }
        }
        Matcher packages = Pattern.compile("(\\w+\\.){3}").matcher(main);
        return packages.lookingAt() && !LAUNCHERS.matcher(main).matches() ? packages.group() : null;
    }

    /** Null for a thread that no line of the user's has started. */
    static Stacks startOfThread() {
        return STARTED_AT.get();
    }

    boolean isEmpty() {
        return frames.isEmpty();
    }

    /** The method that the user's line called, such as DataSet.shuffle. */
    String via() {
        return library == null ? "" : library.getSimpleName() + "." + method;
    }

    boolean isThrough(String prefix) {
        return library != null && library.getName().startsWith(prefix);
    }

    /** Whether DL4J is setting up a class, its own or another library's. */
    boolean isLoadingTheFramework() {
        return isInInitializer && (isThrough("org.nd4j.") || isThrough("org.deeplearning4j."));
    }

    boolean endsAtOneOf(List<String> lines) {
        return !isEmpty() && lines.contains(line(frames.get(0)));
    }

    boolean passesOneOf(List<String> lines) {
        return frames.stream().map(Stacks::line).anyMatch(lines::contains);
    }

    private static String line(List<Object> frame) {
        String file = (String) frame.get(0);
        return file.substring(file.lastIndexOf('/') + 1) + ":" + frame.get(1);
    }

    /** The number by which messages name these frames. They are sent the first time. */
    int number() {
        Integer known = NUMBERS.get(frames);
        if (known != null) return known;
        synchronized (Feed.class) {
            int number = NUMBERS.getOrDefault(frames, NUMBERS.size());
            Feed.send("frames", "number", number, "frames", frames);
            NUMBERS.put(frames, number);
            return number;
        }
    }
}
