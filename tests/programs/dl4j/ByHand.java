import bisectrepro.BisectRepro;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;

/** Trains before it starts the client, so that the agent has already claimed the output. */
public class ByHand {
    public static void main(String[] arguments) throws InterruptedException {
        MultiLayerNetwork network = Small.network(new NeuralNetConfiguration.Builder().seed(7), 4);
        network.fit(Small.batch(0));
        while (!new java.io.File("a.h5").exists()) Thread.sleep(20);
        try (BisectRepro run = BisectRepro.start()) {
            run.record("weights", network.params().toFloatVector());
            run.step();
        }
    }
}
