import java.util.Arrays;
import java.util.Random;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.BaseLayer;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.deeplearning4j.nn.conf.layers.ConvolutionLayer;
import org.deeplearning4j.nn.conf.layers.DenseLayer;
import org.deeplearning4j.nn.conf.layers.OutputLayer;
import org.deeplearning4j.nn.conf.layers.SubsamplingLayer;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.activations.impl.ActivationLReLU;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.learning.config.Adam;
import org.nd4j.linalg.lossfunctions.LossFunctions.LossFunction;

/** The contract's program in DL4J. tests/frameworks/test_contract.py says what each fault must do. */
public class WithDl4j {
    public static void main(String[] arguments) {
        MultiLayerNetwork network = new MultiLayerNetwork(new NeuralNetConfiguration.Builder()
                .seed(1).updater(new Adam(0.01)).activation(new ActivationLReLU(0.1)).list()
                .layer(new ConvolutionLayer.Builder(3, 3).nOut(4).build())
                .layer(new BatchNormalization())
                .layer(new SubsamplingLayer.Builder(2, 2).stride(2, 2).build())
                .layer(new DenseLayer.Builder().name("hidden").nOut(16).build())
                .layer(new OutputLayer.Builder(LossFunction.MSE).nOut(2).activation(Activation.IDENTITY).dropOut(0.5).build())
                .setInputType(InputType.convolutional(8, 8, 1))
                .build());
        network.init();
        BaseLayer hidden = (BaseLayer) network.getLayer("hidden").conf().getLayer();
        for (int step = 0; step < 5; step++) {
            String fault = step == 2 ? arguments[0] : "";
            double[] values = new Random(step).doubles(12 * 64).toArray();
            if (fault.equals("data")) Arrays.sort(values);
            INDArray batch = Nd4j.create(values, new int[] {12, 1, 8, 8});
            if (fault.equals("rng")) Nd4j.rand(1, 2);
            if (fault.equals("state")) network.getParam("1_mean").addi(0.1);
            hidden.setActivationFn(new ActivationLReLU(fault.equals("layer") ? 0.2 : 0.1));
            network.fit(batch, Nd4j.ones(12, 2));
        }
        System.out.println("result " + Arrays.hashCode(network.params().toFloatVector()));
    }
}
