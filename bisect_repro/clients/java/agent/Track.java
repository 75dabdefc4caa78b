package bisectrepro.agent;

import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.Callable;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.atomic.AtomicLong;

/** Where one thread, or one task of a pool, is in its work. It sends events once it is {@link #record() recorded}. */
final class Track {
    private static final ThreadLocal<Track> CURRENT = ThreadLocal.withInitial(() -> new Track(Thread.currentThread().getId(), null));
    private static final Known<Track> TASKS = new Known<>();
    private static final AtomicLong TASKS_MADE = new AtomicLong();
    private static final long FIRST_TASK = 1L << 40; // above the id of any thread
    private static final int EVENTS_IN_A_BATCH = 1024;
    private static volatile boolean anyRecorded;
    private static final List<Track> RECORDED = new CopyOnWriteArrayList<>();
    // The bytes of larger tensors are sent in the first steps, and then in every tenth.
    private static final int UPDATES_MEASURED = 100, MEASURED_EVERY = 10;

    /** The part of the program that is running. */
    static final class Scope {
        static final Scope NONE = new Scope(null, null, null, null);
        final String phase, model, module, mode;

        Scope(String phase, String model, String module, String mode) {
            this.phase = phase;
            this.model = model;
            this.module = module;
            this.mode = mode;
        }

        Scope in(String phase, String module) {
            return new Scope(phase, model, module, mode);
        }
    }

    final long number;
    final Set<Integer> drawnAt = new HashSet<>(); // the stacks that have drawn since the last event
    final Models models = new Models();
    Scope scope = Scope.NONE;
    boolean isRecorded, inCall, inLayer, inOp, inUpdate;
    long progress; // changes with each event
    private Scope sentScope = Scope.NONE;
    private boolean isOurs; // the running code is the agent's, so hooks stay quiet
    private boolean countsUpdates, wantsStep = true;
    private long step, stepsRecorded;
    private final Stacks submittedAt; // null unless it is a task
    private boolean isFinished;

    private Track(long number, Stacks submittedAt) {
        this.number = number;
        this.submittedAt = submittedAt;
    }

    static Track current() {
        return CURRENT.get();
    }

    /** The same hook, which our own calls do not reach, and whose faults end the recording and not the run. */
    static Bridge.Hook guarded(Bridge.Hook hook) {
        return (method, self, arguments) -> {
            if (!Feed.isOpen() || current().isOurs) return null;
            Bridge.Exit exit = aside(() -> hook.enter(method, self, arguments));
            return exit == null ? null : (result, threw) -> aside(() -> {
                exit.exit(result, threw);
                return null;
            });
        };
    }

    /** Do the agent's own work. Returns null if that fails. */
    static <T> T aside(Callable<T> work) {
        Track track = current();
        boolean wasOurs = track.isOurs;
        track.isOurs = true;
        try {
            return work.call();
        } catch (Throwable error) {
            if (Feed.isOpen()) System.err.println("bisect-repro: recording stopped (" + error + "). The run goes on.");
            Feed.close("end", "error", "recording failed with " + error);
            return null;
        } finally {
            track.isOurs = wasOurs;
        }
    }

    /** A pool gives a task to whichever thread is free, so each task has a track of its own, in the order of submission. */
    static Bridge.Exit submitted(String method, Object task, Object[] arguments) {
        TASKS.put(task, new Track(FIRST_TASK + TASKS_MADE.incrementAndGet(), Stacks.now()));
        return null;
    }

    static Bridge.Exit runningTask(String method, Object task, Object[] arguments) {
        Track own = TASKS.remove(task), outer = current();
        if (own == null) return null;
        CURRENT.set(own);
        return (result, threw) -> {
            own.finish();
            CURRENT.set(outer);
        };
    }

    static Bridge.Exit threadEnding(String method, Object thread, Object[] arguments) {
        current().finish();
        return null;
    }

    /** After the program's own shutdown hooks, which may still use a model. */
    static Bridge.Exit shuttingDown(String method, Object self, Object[] arguments) {
        return (result, threw) -> {
            for (Track track : RECORDED) {
                if (track.inCall || track.inUpdate || track.inOp) continue; // its thread is still at work
                track.isOurs = true;
                CURRENT.set(track);
                track.finish();
            }
            Feed.close("end");
        };
    }

    private void finish() {
        if (!RECORDED.remove(this)) return;
        models.lookAtLast();
        Feed.send("finished");
        isRecorded = false;
        isFinished = true;
    }

    static boolean isAnyRecorded() {
        return anyRecorded;
    }

    /** The calling thread, which sends events from now on. */
    static Track record() {
        Track track = current();
        if (track.isRecorded || track.isFinished) return track;
        anyRecorded = track.isRecorded = true;
        RECORDED.add(track);
        boolean isTask = track.submittedAt != null;
        Stacks startedAt = isTask ? track.submittedAt : Stacks.startOfThread();
        Feed.send("began", "stack", startedAt == null ? null : startedAt.number(), "is_task", isTask);
        return track;
    }

    boolean isActive() {
        return isRecorded && wantsStep;
    }

    long stepNumber() {
        return step;
    }

    boolean measures() {
        return stepsRecorded < UPDATES_MEASURED || step % MEASURED_EVERY == 0;
    }

    void sendScope() {
        if (scope == sentScope) return;
        sentScope = scope;
        Feed.send("scope", "phase", scope.phase, "model", scope.model, "module", scope.module, "mode", scope.mode);
    }

    void event(String kind, String op, List<?> inputs, List<?> outputs, Map<String, Object> arguments, String family) {
        sendScope();
        drawnAt.clear();
        if (++progress % EVENTS_IN_A_BATCH == 0) Feed.handOver();
        Feed.send("event", "kind", kind, "op", op, "stack", Stacks.now().number(), "inputs", inputs, "outputs", outputs,
                "arguments", arguments, "family", family);
    }

    /** Send an event that only reads tensors, if there are any. */
    void look(String kind, String op, List<?> tensors) {
        if (!tensors.isEmpty()) event(kind, op, null, tensors, null, null);
    }

    /** From the first update on, steps are updates. Until then they are model calls. */
    void optimizerFound() {
        if (countsUpdates) return;
        countsUpdates = true;
        step = stepsRecorded = 0;
        wantsStep = Orders.wantsStep(step);
        Feed.send("step", "at", "optimizer");
    }

    /** `at` is "call" or "update". */
    void endStep(String at) {
        if (countsUpdates && at.equals("call")) return;
        step++;
        if (wantsStep) stepsRecorded++;
        wantsStep = !countsUpdates || Orders.wantsStep(step);
        sendScope();
        Feed.send("step", "at", at);
        Feed.handOver();
    }
}
