import bisectrepro.BisectRepro;
import java.util.Arrays;
import java.util.Collections;
import java.util.Map;
import java.util.Random;

/** The contract's program in Java. tests/frameworks/test_contract.py says what each fault must do. */
public class WithJava {
    public static void main(String[] arguments) {
        try (BisectRepro run = BisectRepro.start()) {
            Random random = run.generator("random", new Random(0));
            double[][] weights = normal(random, 8, 16);
            double[] mean = new double[8];
            run.parameters(Map.of("hidden", weights));
            for (int step = 0; step < 5; step++) {
                String fault = step == 2 ? arguments[0] : "";
                double[][] batch = normal(new Random(step), 12, 8);
                if (fault.equals("rng")) random.nextInt();
                if (fault.equals("data")) Collections.reverse(Arrays.asList(batch));
                if (fault.equals("state")) mean[0] += 0.1;
                run.data("batch", batch);
                run.state("mean", mean);

                double[][] hidden = forward(batch, mean, weights, fault.equals("layer") ? 1.001 : 1);
                run.layer("hidden", "Dense", hidden, Map.of("x", batch, "mean", mean, "w", weights));
                double[][] dropped = Arrays.stream(hidden)
                        .map(row -> Arrays.stream(row).map(value -> random.nextBoolean() ? value : 0).toArray())
                        .toArray(double[][]::new);
                run.record("dropout", dropped, Map.of("x", hidden, "p", 0.5));

                for (int row = 0; row < 12; row++) {
                    for (int in = 0; in < 8; in++) {
                        for (int out = 0; out < 16; out++) weights[in][out] -= 0.01 * batch[row][in] * dropped[row][out];
                        mean[in] = 0.99 * mean[in] + 0.01 * batch[row][in];
                    }
                }
                run.state("mean", mean);
                run.step(Map.of("hidden", weights));
            }
            System.out.println("result " + Arrays.deepToString(weights));
        }
    }

    static double[][] forward(double[][] batch, double[] mean, double[][] weights, double scale) {
        double[][] hidden = new double[12][16];
        for (int row = 0; row < 12; row++) {
            for (int in = 0; in < 8; in++) {
                for (int out = 0; out < 16; out++) hidden[row][out] += scale * (batch[row][in] - mean[in]) * weights[in][out];
            }
        }
        return hidden;
    }

    static double[][] normal(Random random, int rows, int columns) {
        double[][] values = new double[rows][columns];
        for (double[] row : values) Arrays.setAll(row, column -> random.nextGaussian());
        return values;
    }
}
