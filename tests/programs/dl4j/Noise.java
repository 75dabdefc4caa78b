package org.deeplearning4j.examples;

import java.util.Map;
import org.nd4j.autodiff.samediff.SameDiff;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.factory.Nd4j;

/** In the package of DL4J's public examples, which many programs begin as a copy of. */
public class Noise {
    public static void main(String[] arguments) {
        Nd4j.getRandom().setSeed(7);
        SameDiff graph = SameDiff.create();
        graph.random().exponential(1, DataType.FLOAT, 8).add("noisy", 1);
        System.out.println(graph.outputSingle(Map.of(), "noisy")); // fault
    }
}
