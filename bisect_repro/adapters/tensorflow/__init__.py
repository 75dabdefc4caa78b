"""TensorFlow: eager ops, `tf.function` calls, gradient tapes, datasets and generators."""
