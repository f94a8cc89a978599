import java.nio.ByteBuffer;
import java.nio.FloatBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import tcn.TcnModel;

/** Runs a model on a file of big-endian floats and prints the clipped count, before and after a reset. */
public final class ClippedCounter {
  public static void main(String[] arguments) throws Exception {
    try (TcnModel model = new TcnModel(ByteBuffer.wrap(Files.readAllBytes(Path.of(arguments[0]))))) {
      float[] input = new float[model.inputSize(0)];
      float[] output = new float[model.outputSize(0)];
      for (int pass = 0; pass < 2; pass++) {
        FloatBuffer values = ByteBuffer.wrap(Files.readAllBytes(Path.of(arguments[1]))).asFloatBuffer();
        while (values.hasRemaining()) {
          values.get(input);
          model.run(input, output);
        }
        System.out.println("clipped " + model.clipped());
        model.reset();
      }
    }
  }
}
