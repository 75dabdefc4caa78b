package bisectrepro.agent;

import static bisectrepro.agent.Reflect.call;

import java.util.Map;
import java.util.Random;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicLong;

/** Follows each java.util.Random and each of ND4J's generators from its seed to its draws. */
final class Generators {
    private static final long FIXED_SEED = 1234, MOST_CONFIGURED = 10_000;
    private static final Known<Generator> KNOWN = new Known<>();
    private static final AtomicLong COUNT = new AtomicLong();
    // A configuration keeps its seed, and gives it to the generator at other lines than the one that chose it.
    private static final Map<Long, Seed> CONFIGURED = new ConcurrentHashMap<>();

    private static final class Seed {
        final long value;
        final Stacks stack; // null for a thread's own generator, until it draws
        final String via;
        final boolean isFixed;

        Seed(long value, Stacks stack, String via, boolean isFixed) {
            this.value = value;
            this.stack = stack;
            this.via = via;
            this.isFixed = isFixed;
        }
    }

    private static final class Generator {
        final long number = COUNT.incrementAndGet();
        Seed seed;
        long draws; // since the seed
        boolean isAnnounced;
        Track lastDrawnBy;
        long lastProgress;
    }

    private Generators() {}

    static Bridge.Exit seeding(String method, Object random, Object[] arguments) {
        return (result, threw) -> seeded(method, random, arguments);
    }

    static Bridge.Exit seeded(String method, Object random, Object[] arguments) {
        boolean isJavas = random instanceof Random;
        if (isJavas && random.getClass() != Random.class) return null; // a subclass draws in its own way
        long value = arguments.length == 0 ? System.nanoTime() : (Long) arguments[0];
        Stacks stack = Stacks.now();
        // The framework keeps generators in static fields to make up ids, one for each buffer.
        if (isJavas && (stack.isEmpty() || stack.isLoadingTheFramework())) return null;
        Seed seed = new Seed(value, stack, stack.via(), !isFromTheClock(value));
        if (!isJavas && method.equals("<init>") && !seed.isFixed) {
            seed = new Seed(value, null, "thread", false);
        } else if (!isJavas && stack.isThrough("org.deeplearning4j.") && CONFIGURED.containsKey(value)) {
            seed = CONFIGURED.get(value);
        } else if (!isJavas && value == 0) {
            seed = new Seed(value, stack, "zero", false);
        }
        Generator generator = KNOWN.get(random);
        if (generator == null) KNOWN.put(random, generator = new Generator());
        give(random, generator, seed);
        return null;
    }

    private static boolean isFromTheClock(long value) {
        boolean isMillis = Feed.OPENED_MILLIS <= value && value <= System.currentTimeMillis();
        return isMillis || (Feed.OPENED_NANOS <= value && value <= System.nanoTime());
    }

    private static void give(Object random, Generator generator, Seed seed) {
        generator.seed = seed;
        generator.draws = 0;
        generator.lastDrawnBy = null;
        if (seed.stack != null && seed.stack.endsAtOneOf(Orders.SEED_AT)) {
            call(random, "setSeed", FIXED_SEED);
            generator.seed = new Seed(FIXED_SEED, seed.stack, seed.via, true);
        }
        if (generator.isAnnounced) announce(random, generator);
    }

    private static void announce(Object random, Generator generator) {
        Seed seed = generator.seed;
        generator.isAnnounced = true;
        Feed.send("seeded", "generator", generator.number, "name", random instanceof Random ? "a java.util.Random" : "ND4J's generator",
                "how", seed.isFixed ? "seeded" : "created from entropy", "value", seed.isFixed ? seed.value : null,
                "stack", seed.stack.number(), "via", seed.via);
    }

    static Bridge.Exit configuring(String method, Object builder, Object[] arguments) {
        return (result, threw) -> configured(method, builder, arguments);
    }

    static Bridge.Exit configured(String method, Object builder, Object[] arguments) {
        Track.record();
        Stacks stack = Stacks.now();
        if (stack.endsAtOneOf(Orders.SEED_AT)) call(builder, "seed", FIXED_SEED);
        long value = Reflect.field(builder, "seed");
        String via = value == 0 ? "zero" : stack.via().startsWith("Builder.") ? "builder" : "inner builder";
        Seed seed = new Seed(value, stack, via, value != 0 && !isFromTheClock(value));
        // DL4J makes builders of its own, perhaps in the same millisecond.
        if (CONFIGURED.size() > MOST_CONFIGURED) CONFIGURED.clear();
        if (arguments.length == 0) CONFIGURED.putIfAbsent(value, seed);
        else CONFIGURED.put(value, seed);
        return null;
    }

    static Bridge.Exit drawing(String method, Object random, Object[] arguments) {
        return drew(random, "next");
    }

    static Bridge.Exit drawingInOp(String method, Object executioner, Object[] arguments) {
        return drew(arguments[2], call(arguments[0], "opName"));
    }

    /** After each custom op, ND4J copies the op's state back. It has changed if the op drew. */
    static Bridge.Exit movedByOp(String method, Object random, Object[] states) {
        return mix((Long) states[0], (Long) states[1]) == stateOf(random) ? null : drew(random, "a random op");
    }

    /** SameDiff runs a random op in a context whose generator starts from the clock, and not in the thread's state. */
    static void drawingInContext(Object context, String op) {
        Stacks stack = Stacks.now();
        boolean isFixed = stack.endsAtOneOf(Orders.SEED_AT);
        if (isFixed) call(context, "setRngStates", FIXED_SEED, FIXED_SEED + Track.current().stepNumber());
        long number = COUNT.incrementAndGet();
        Track.current().sendScope();
        Feed.send("seeded", "generator", number, "name", "the generator of a SameDiff op", "stack", stack.number(),
                "via", "graph", "how", isFixed ? "seeded" : "created from entropy", "value", isFixed ? FIXED_SEED : null);
        Feed.send("drew", "generator", number, "method", op, "state", stateOf(context), "stack", stack.number(), "in_op", true);
    }

    /** A loop that draws a million numbers is one message, and the next state shows it. */
    private static Bridge.Exit drew(Object random, String method) {
        Generator generator = KNOWN.get(random);
        if (generator == null) return null;
        Track track = Track.isAnyRecorded() ? Track.current() : Track.record();
        boolean isNews = generator.lastDrawnBy != track || generator.lastProgress != track.progress || !method.equals("next");
        if (isNews && (track.isRecorded ? track.isActive() : generator.lastDrawnBy != track)) send(random, generator, method, track);
        generator.draws++;
        generator.lastDrawnBy = track;
        generator.lastProgress = track.progress;
        return null;
    }

    private static void send(Object random, Generator generator, String method, Track track) {
        Stacks stack = Stacks.now();
        if (generator.seed.stack == null) give(random, generator, new Seed(0, stack, generator.seed.via, false));
        if (method.equals("next") && !track.drawnAt.add(stack.number())) return; // a generator for each sample
        if (track.isRecorded) track.sendScope();
        if (!generator.isAnnounced) announce(random, generator);
        // A java.util.Random keeps its state private, but its seed and the number of its draws decide it.
        long state = random instanceof Random ? mix(generator.seed.value, generator.draws) : stateOf(random);
        String via = stack.isThrough(Random.class.getName()) || stack.via().contains("NativeRandom.") ? "" : stack.via();
        Feed.send("drew", "generator", generator.number, "method", method, "state", state, "stack", stack.number(), "via", via,
                "in_op", track.inOp, "recorded", track.isRecorded);
    }

    private static long stateOf(Object random) {
        if (!Reflect.is(random, "OpContext")) return mix(call(random, "rootState"), call(random, "nodeState"));
        Object states = call(random, "getRngStates");
        return mix(call(states, "getFirst"), call(states, "getSecond"));
    }

    private static long mix(long first, long second) {
        return (first * 0x9E3779B97F4A7C15L + second) & Long.MAX_VALUE;
    }
}
