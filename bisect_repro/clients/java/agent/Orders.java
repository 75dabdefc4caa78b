package bisectrepro.agent;

import java.util.List;
import java.util.stream.Collectors;

/** What the launcher asks for. bisect_repro/feeds/messages.py describes each variable. */
final class Orders {
    static final String FEEDS = variable("FEEDS");
    static final String LEVEL = variable("LEVEL");
    static final List<String> SEED_AT = lines("SEED_AT");
    static final List<String> UNDO_AT = lines("UNDO_AT");
    private static final String STEPS = variable("STEPS");

    private Orders() {}

    static boolean wantsStep(long step) {
        if (STEPS.isEmpty()) return true;
        for (String range : STEPS.split(" ")) {
            String[] ends = range.split(":");
            if (Long.parseLong(ends[0]) <= step && (ends.length == 1 || step < Long.parseLong(ends[1]))) return true;
        }
        return false;
    }

    private static String variable(String name) {
        return System.getenv().getOrDefault("BISECT_REPRO_" + name, "");
    }

    /** A frame knows its file only by name, so the folders are left out. */
    private static List<String> lines(String name) {
        return variable(name).lines().map(line -> line.substring(line.lastIndexOf('/') + 1)).collect(Collectors.toList());
    }
}
