package bisectrepro.agent;

import java.io.IOException;
import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import java.lang.instrument.ClassFileTransformer;
import java.lang.instrument.Instrumentation;
import java.lang.instrument.UnmodifiableClassException;
import java.security.ProtectionDomain;
import java.util.List;
import java.util.Random;
import java.util.stream.Collectors;
import net.bytebuddy.ByteBuddy;
import net.bytebuddy.asm.Advice;
import net.bytebuddy.dynamic.ClassFileLocator;
import net.bytebuddy.dynamic.DynamicType;
import net.bytebuddy.dynamic.scaffold.TypeValidation;
import net.bytebuddy.implementation.bytecode.assign.Assigner;
import net.bytebuddy.pool.TypePool;

/** Puts a call of a hook around each method that {@link Hooks} lists, as its class is loaded. */
public final class Weaver implements ClassFileTransformer {
    private static final String CLIENT = "bisectrepro/BisectRepro";

    @Retention(RetentionPolicy.RUNTIME)
    @interface Number {}

    static final class AroundMethod {
        @Advice.OnMethodEnter
        static Bridge.Exit enter(@Number int hook, @Advice.Origin("#m") String method,
                @Advice.This(optional = true) Object self, @Advice.AllArguments Object[] arguments) {
            return Bridge.hooks[hook].enter(method, self, arguments);
        }

        @Advice.OnMethodExit(onThrowable = Throwable.class)
        static void exit(@Advice.Enter Bridge.Exit exit,
                @Advice.Return(typing = Assigner.Typing.DYNAMIC) Object result, @Advice.Thrown Throwable thrown) {
            if (exit != null) exit.exit(thrown == null ? result : null, thrown != null);
        }
    }

    static final class AfterConstructor {
        @Advice.OnMethodExit
        static void exit(@Number int hook, @Advice.This Object self, @Advice.AllArguments Object[] arguments) {
            Bridge.hooks[hook].enter("<init>", self, arguments);
        }
    }

    private final List<Hooks.Entry> entries = Hooks.all();

    private Weaver() {}

    public static void install(Instrumentation instrumentation) throws IOException, UnmodifiableClassException {
        Weaver weaver = new Weaver();
        Bridge.hooks = weaver.entries.stream().map(entry -> Track.guarded(entry.hook)).toArray(Bridge.Hook[]::new);
        Feed.open();
        Runtime.getRuntime().addShutdownHook(new Thread(Track::endAll, "bisect-repro"));
        instrumentation.addTransformer(weaver, true);
        instrumentation.retransformClasses(Random.class);
    }

    @Override
    public byte[] transform(ClassLoader loader, String name, Class<?> loaded, ProtectionDomain domain, byte[] code) {
        if (name == null || loader == Weaver.class.getClassLoader() || !Feed.isOpen()) return null;
        if (loader == null && !name.equals(Hooks.JAVA_RANDOM)) return null;
        if (name.equals(CLIENT)) {
            Feed.close("withdrawn");
            return null;
        }
        List<Hooks.Entry> fitting = entries.stream().filter(entry -> entry.fits(name, code)).collect(Collectors.toList());
        return fitting.isEmpty() ? null : Track.aside(() -> weave(loader, name.replace('/', '.'), code, fitting));
    }

    private byte[] weave(ClassLoader loader, String name, byte[] code, List<Hooks.Entry> fitting) throws Exception {
        Class.forName(Bridge.class.getName(), false, loader); // a loader that hides it would break the woven class
        ClassFileLocator locator = new ClassFileLocator.Compound(
                ClassFileLocator.Simple.of(name, code), ClassFileLocator.ForClassLoader.of(loader));
        TypePool types = TypePool.Default.WithLazyResolution.of(locator);
        DynamicType.Builder<?> builder =
                new ByteBuddy().with(TypeValidation.DISABLED).decorate(types.describe(name).resolve(), locator);
        for (Hooks.Entry entry : fitting) {
            Advice advice = Advice.withCustomMapping().bind(Number.class, entries.indexOf(entry))
                    .to(entry.isForConstructors() ? AfterConstructor.class : AroundMethod.class);
            builder = builder.visit(advice.on(
                    method -> !method.isSynthetic() && entry.fits(method.getInternalName() + method.getDescriptor())));
        }
        return builder.make(types).getBytes();
    }
}
