package bisectrepro.agent;

import java.lang.annotation.Retention;
import java.lang.annotation.RetentionPolicy;
import java.util.List;
import net.bytebuddy.ByteBuddy;
import net.bytebuddy.asm.Advice;
import net.bytebuddy.dynamic.ClassFileLocator;
import net.bytebuddy.dynamic.DynamicType;
import net.bytebuddy.dynamic.scaffold.TypeValidation;
import net.bytebuddy.implementation.bytecode.assign.Assigner;
import net.bytebuddy.pool.TypePool;

/** Puts the call of a hook around methods of a class. */
final class Weaver {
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

    private Weaver() {}

    static byte[] weave(ClassLoader loader, String name, byte[] code, List<Hooks.Entry> entries) {
        ClassFileLocator locator = new ClassFileLocator.Compound(
                ClassFileLocator.Simple.of(name, code), ClassFileLocator.ForClassLoader.of(loader));
        TypePool types = TypePool.Default.WithLazyResolution.of(locator);
        DynamicType.Builder<?> builder =
                new ByteBuddy().with(TypeValidation.DISABLED).decorate(types.describe(name).resolve(), locator);
        for (Hooks.Entry entry : entries) {
            Advice advice = Advice.withCustomMapping().bind(Number.class, Hooks.ALL.indexOf(entry))
                    .to(entry.isForConstructors() ? AfterConstructor.class : AroundMethod.class);
            builder = builder.visit(advice.on(
                    method -> !method.isSynthetic() && entry.fits(method.getInternalName() + method.getDescriptor())));
        }
        return builder.make(types).getBytes();
    }
}
