package bisectrepro.agent;

import java.io.File;
import java.io.FileInputStream;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.nio.ByteBuffer;
import java.security.ProtectionDomain;
import java.util.ArrayList;
import java.util.List;

/** Starts the recording of a process, and hooks each class that {@link Hooks} lists as it is loaded. */
public final class Agent implements ClassFileTransformer {
    private static final String CLIENT = "bisectrepro/BisectRepro";

    private final File woven; // Byte Buddy takes a second or two, so its results are kept for later runs

    private Agent(File woven) {
        this.woven = woven;
    }

    public static void install(String folder, Instrumentation instrumentation) throws Exception {
        Bridge.hooks = Hooks.ALL.stream().map(entry -> Track.guarded(entry.hook)).toArray(Bridge.Hook[]::new);
        Feed.open();
        Stacks.now(); // so that each thread from now on knows the line that starts it
        List<Class<?>> loaded = new ArrayList<>();
        for (String name : Hooks.OF_THE_JDK) loaded.add(Class.forName(name.replace('/', '.')));
        instrumentation.addTransformer(new Agent(new File(folder, "woven-" + Orders.LEVEL)), true);
        instrumentation.retransformClasses(loaded.toArray(new Class<?>[0]));
    }

    @Override
    public byte[] transform(ClassLoader loader, String name, Class<?> loaded, ProtectionDomain domain, byte[] code) {
        if (name == null || loader == Agent.class.getClassLoader() || !Feed.isOpen()) return null;
        if (loader == null && !Hooks.OF_THE_JDK.contains(name)) return null;
        if (name.equals(CLIENT)) {
            Feed.close("withdrawn");
            return null;
        }
        List<Hooks.Entry> fitting = new ArrayList<>(Hooks.ALL);
        fitting.removeIf(entry -> !entry.fits(name, code));
        return fitting.isEmpty() ? null : Track.aside(() -> hooked(loader, name.replace('/', '.'), code, fitting));
    }

    private byte[] hooked(ClassLoader loader, String name, byte[] code, List<Hooks.Entry> entries) throws Exception {
        Class.forName(Bridge.class.getName(), false, loader); // a loader that hides it would break the woven class
        long digest = new Elements(new long[] {code.length}, new long[] {1}, 1, false).digest(ByteBuffer.wrap(code), false);
        File kept = new File(woven, Long.toHexString(digest));
        if (kept.isFile()) {
            try (InputStream file = new FileInputStream(kept)) {
                return file.readAllBytes();
            }
        }
        byte[] result = Weaver.weave(loader, name, code, entries);
        keep(result, kept);
        return result;
    }

    /** The file appears whole or not at all. */
    private void keep(byte[] code, File kept) {
        File draft = new File(woven, ProcessHandle.current().pid() + "-" + System.nanoTime());
        woven.mkdirs();
        try (FileOutputStream file = new FileOutputStream(draft)) {
            file.write(code);
            file.getFD().sync();
        } catch (IOException readOnly) {
            return;
        }
        draft.renameTo(kept);
    }
}
