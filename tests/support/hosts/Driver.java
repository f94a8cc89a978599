import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import tcn.TcnModel;

/** Runs the model in arguments[0] on 40 deterministic inputs, resetting at step 30, and prints each output. */
public final class Driver {
  public static void main(String[] arguments) throws Exception {
    try (TcnModel model = new TcnModel(ByteBuffer.wrap(Files.readAllBytes(Path.of(arguments[0]))))) {
      float[] input = new float[model.inputSize(0)];
      float[] output = new float[model.outputSize(0)];
      for (int step = 0; step < 40; step++) {
        if (step == 30) model.reset();
        for (int i = 0; i < input.length; i++) input[i] = ((step * 31 + i * 7) % 23 - 11) / 4f;
        for (int i = 0; step == 35 && i < input.length; i++) input[i] *= 10;
        if (arguments.length > 1) {
          float[] invalidInput = input.clone();
          invalidInput[step % invalidInput.length] = step % 2 == 0 ? Float.NaN : Float.NEGATIVE_INFINITY;
          try {
            model.run(invalidInput, output);
            System.exit(2);
          } catch (IllegalArgumentException expected) {
            // An integer model must reject the input and leave its state unchanged.
          }
        }
        model.run(input, output);
        if (Boolean.getBoolean("events")) {
          System.out.print("events");
          for (int event; (event = model.event()) != TcnModel.NO_EVENT; ) System.out.print(" " + event);
          if (Boolean.getBoolean("active")) System.out.print(" " + model.isActive() + " " + model.isActive(0));
          System.out.println();
          continue;
        }
        System.out.println("output " + Arrays.toString(output).replaceAll("[\\[\\],]", ""));
      }
      System.out.println("clipped " + model.clipped());
    }
  }
}
