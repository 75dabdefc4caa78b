package bisectrepro.agent;

import java.util.List;
import java.util.Map;
import java.util.concurrent.Callable;
import java.util.concurrent.CopyOnWriteArrayList;

/** Where one thread is in its work. A thread sends events once it is {@link #record() recorded}. */
final class Track {
    private static final ThreadLocal<Track> CURRENT = ThreadLocal.withInitial(Track::new);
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

    final long number = Thread.currentThread().getId();
    final Models models = new Models();
    Scope scope = Scope.NONE;
    boolean isRecorded, inCall, inLayer, inOp, inUpdate;
    long progress; // changes with each event
    private Scope sentScope = Scope.NONE;
    private boolean isOurs; // the running code is the agent's, so hooks stay quiet
    private boolean countsUpdates, wantsStep = true;
    private long step, stepsRecorded;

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

    /** As the process ends, look at each thread's last model, unless that thread is still working on it. */
    static void endAll() {
        for (Track track : RECORDED) {
            if (track.inCall || track.inUpdate || track.inOp || !Feed.isOpen()) continue;
            CURRENT.set(track);
            aside(() -> {
                track.models.lookAtLast();
                return null;
            });
        }
        Feed.close("end");
    }

    static boolean isAnyRecorded() {
        return !RECORDED.isEmpty();
    }

    /** The calling thread, which sends events from now on. */
    static Track record() {
        Track track = current();
        if (!track.isRecorded) RECORDED.add(track);
        track.isRecorded = true;
        return track;
    }

    boolean isActive() {
        return isRecorded && wantsStep;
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
        progress++;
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
        Feed.endStep();
    }
}
