package bisectrepro.agent;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.function.BiPredicate;
import java.util.regex.Pattern;

/** Every method that is hooked. Some are not public, so tests/frameworks/test_dl4j.py runs through each. */
final class Hooks {
    private static final String JAVA_RANDOM = "java/util/Random";
    private static final String TASK = "java/util/concurrent/FutureTask";
    private static final String THREAD = "java/lang/Thread";
    private static final String SHUTDOWN = "java/lang/Shutdown";
    static final List<String> OF_THE_JDK = List.of(JAVA_RANDOM, TASK, THREAD, SHUTDOWN);
    private static final String NETWORKS = "org/deeplearning4j/nn/(multilayer/MultiLayerNetwork|graph/ComputationGraph)";
    private static final String BUILDER = "org/deeplearning4j/nn/conf/NeuralNetConfiguration\\$Builder";
    private static final String ND4J_RANDOM = "org/nd4j/.*NativeRandom";
    private static final String EXECUTIONER = "org/nd4j/.*(NativeOp|Cuda)Executioner";
    private static final String FACTORY = "org/nd4j/.*NDArrayFactory";
    private static final String SESSION = "org/nd4j/autodiff/samediff/internal/";
    private static final String WORKSPACES = "LayerWorkspaceMgr";
    private static final String WITH_WORKSPACES = "\\(.*" + WORKSPACES + ";.*";
    static final List<Entry> ALL = all();

    /** A hook, with the classes and methods that it is for. A method goes by its name followed by its descriptor. */
    static final class Entry {
        final Bridge.Hook hook;
        private final BiPredicate<String, byte[]> classes;
        private final Pattern methods;

        Entry(BiPredicate<String, byte[]> classes, String methods, Bridge.Hook hook) {
            this.classes = classes;
            this.methods = Pattern.compile(methods);
            this.hook = hook;
        }

        boolean fits(String className, byte[] code) {
            return classes.test(className, code);
        }

        boolean fits(String method) {
            return methods.matcher(method).matches();
        }

        boolean isForConstructors() {
            return methods.pattern().startsWith("<init>");
        }
    }

    private Hooks() {}

    private static List<Entry> all() {
        List<Entry> all = new ArrayList<>(List.of(
                in(TASK, "<init>.*", Track::submitted),
                in(TASK, "run\\(\\)V", Track::runningTask),
                in(THREAD, "exit\\(\\)V", Track::threadEnding),
                in(SHUTDOWN, "runHooks\\(\\)V", Track::shuttingDown),
                in(JAVA_RANDOM, "<init>.*", Generators::seeded),
                in(JAVA_RANDOM, "setSeed\\(J.*", Generators::seeding),
                in(JAVA_RANDOM, "next\\(I.*", Generators::drawing),
                in(ND4J_RANDOM, "<init>.*", Generators::seeded),
                in(ND4J_RANDOM, "setSeed\\(J.*", Generators::seeding),
                in(ND4J_RANDOM, "next[A-Z]\\w+\\(\\).*", Generators::drawing),
                in(ND4J_RANDOM, "setStates\\(.*", Generators::movedByOp),
                in(EXECUTIONER, "exec\\(.*OpContext;.*Random;.*", Generators::drawingInOp),
                in(BUILDER, "<init>\\(\\)V", Generators::configured),
                in(BUILDER, "seed\\(.*", Generators::configuring),
                in("org/nd4j/linalg/factory/Nd4j", "initWithBackend\\(.*", Facts::starting),
                in(NETWORKS, "(computeGradientAndScore|calculateGradients|backpropGradient|activateSelectedLayers"
                        + "|outputOfLayers?Detached|ffToLayerActivations\\w+|score(Examples)?Helper)\\(.*", Models::calling),
                in("org/deeplearning4j/optimize/solvers/\\w+", "optimize\\(.*", Updates::optimizing),
                in("org/deeplearning4j/nn/updater/BaseMultiLayerUpdater", "update\\(L[\\w/]+/Gradient;.*", Updates::updating),
                in("org/deeplearning4j/util/ModelSerializer", "writeModel\\(.*OutputStream;Z.+\\)V", Models::saving),
                in(SESSION + "AbstractSession", "output\\(.*", Models::callingGraph),
                in(SESSION + "TrainingSession", "trainingIteration\\(.*", Updates::trainingGraph)));
        if (!Orders.LEVEL.equals("steps")) {
            all.add(new Entry(Hooks::mayBeALayer,
                    "(activate|doForward|rnnTimeStep|rnnActivateUsingStoredState)" + WITH_WORKSPACES, Layers::forward));
            all.add(new Entry(Hooks::mayBeALayer,
                    "(backpropGradient|tbpttBackpropGradient|doBackward)" + WITH_WORKSPACES, Layers::backward));
        }
        if (Orders.LEVEL.equals("ops")) {
            all.add(in(EXECUTIONER, "exec\\(Lorg/nd4j/linalg/api/ops/(impl/[\\w/]+/)?\\w+;.*", Ops::executing));
            // These go to native code past the executioner.
            all.add(in(EXECUTIONER, "scatterUpdate\\(.*", Ops.direct(arrays -> arrays.subList(0, 1))));
            all.add(in("org/nd4j/linalg/api/blas/impl/BaseLevel\\d", "(gemm|gemv|ger|axpy|scal|copy|dot|nrm2|asum)\\(.*INDArray.*",
                    Ops.direct(arrays -> arrays.subList(arrays.size() - 1, arrays.size()))));
            all.add(in(FACTORY, "(shuffle|pullRows|average|accumulate|sort)\\(.*", Ops.direct(arrays -> arrays)));
            all.add(in(FACTORY, "createUninitialized\\w*\\(.*", Ops::allocating));
            all.add(in(SESSION + "InferenceSession", "getOutputs\\(.*", Ops::inGraph));
        }
        return all;
    }

    private static Entry in(String classes, String methods, Bridge.Hook hook) {
        Pattern names = Pattern.compile(classes);
        return new Entry((name, code) -> names.matcher(name).matches(), methods, hook);
    }

    /** A user's own layers can be in any package. */
    private static boolean mayBeALayer(String name, byte[] code) {
        String text = new String(code, StandardCharsets.ISO_8859_1);
        if (!text.contains(WORKSPACES) || name.matches(NETWORKS)) return false;
        return text.contains("activate") || text.contains("backpropGradient") || text.contains("doForward");
    }
}
