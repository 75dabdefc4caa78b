import java.util.function.Supplier;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.nd4j.linalg.api.memory.MemoryWorkspace;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.indexing.NDArrayIndex;

/** Mistakes that a program catches, and goes on from. At the end it prints a layer's output. */
public class Misuse {
    public static void main(String[] arguments) {
        MultiLayerNetwork network = Small.network(new NeuralNetConfiguration.Builder().seed(7), 4);
        INDArray closed = Nd4j.ones(100_000, 8), leaked;
        closed.close();
        try (MemoryWorkspace workspace = Nd4j.getWorkspaceManager().getAndActivateWorkspace("mine")) {
            leaked = Nd4j.ones(2, 8);
        }
        attempt(() -> network.output(closed));
        attempt(() -> leaked.addi(1));
        attempt(() -> network.output(Nd4j.ones(2, 3)));
        attempt(() -> Nd4j.create("text", "values").dup().length());
        attempt(() -> Nd4j.empty().dup().length());
        Thread.currentThread().interrupt();
        network.fit(Small.batch(0));
        System.out.println(Thread.interrupted());
        INDArray columns = Small.normal(1, 16, 5).transpose();
        INDArray everyOther = columns.get(NDArrayIndex.all(), NDArrayIndex.interval(1, 2, 16));
        System.out.println(java.util.Arrays.deepToString(network.feedForward(everyOther).get(1).toDoubleMatrix()));
    }

    static void attempt(Supplier<Object> work) {
        try {
            System.out.println(work.get());
        } catch (RuntimeException error) {
            System.out.println(error.getClass());
        }
    }
}
