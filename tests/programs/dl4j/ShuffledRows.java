import java.util.Collections;
import java.util.List;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.factory.Nd4j;

/** Trains for ever on rows that are views of one array. */
public class ShuffledRows {
    public static void main(String[] arguments) {
        MultiLayerNetwork network = Small.network(new NeuralNetConfiguration.Builder().seed(7), 4);
        List<DataSet> rows = new DataSet(Nd4j.rand(500, 8), Nd4j.rand(500, 2)).asList();
        Collections.shuffle(rows); // fault
        while (true) {
            network.fit(DataSet.merge(rows.subList(0, 4)));
            System.out.println(network.score());
        }
    }
}
