package org.tensorflow.lite;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.MappedByteBuffer;
import java.util.HexFormat;
import java.util.Map;
import java.util.Scanner;

/**
 * A stub of LiteRT's class that forwards each call over stdio to the test, which runs the real
 * LiteRT. It validates arguments like LiteRT's NativeInterpreterWrapper and TensorImpl.
 */
public final class Interpreter {
  public static final Scanner STDIN = new Scanner(System.in);

  public static final class Options {
    public Options setNumThreads(int threadCount) {
      return this;
    }
  }

  public record Tensor(int numBytes) {}

  private final String[] inputSizes = STDIN.nextLine().split(" ");
  private final String[] outputSizes = STDIN.nextLine().split(" ");

  private boolean isClosed;

  public Interpreter(ByteBuffer model, Options options) {
    checkArgument(
        model instanceof MappedByteBuffer || (model != null && isDirectAndNative(model)),
        "The model must be a mapped buffer, or a direct buffer in native byte order.");
    // Native code reads from index 0, regardless of the position.
    checkArgument(
        model.capacity() >= 8 && model.duplicate().order(ByteOrder.BIG_ENDIAN).getInt(4) == 0x54464C33,
        "The model does not have the identifier TFL3.");
  }

  private static boolean isDirectAndNative(ByteBuffer buffer) {
    return buffer.isDirect() && buffer.order() == ByteOrder.nativeOrder();
  }

  private static void checkArgument(boolean condition, String message) {
    if (!condition) throw new IllegalArgumentException(message);
  }

  private void checkOpen() {
    if (isClosed) throw new IllegalStateException("The interpreter is closed.");
  }

  public int getInputTensorCount() {
    return inputSizes.length;
  }

  public int getOutputTensorCount() {
    return outputSizes.length;
  }

  public Tensor getInputTensor(int i) {
    return new Tensor(Integer.parseInt(inputSizes[i]));
  }

  public Tensor getOutputTensor(int i) {
    return new Tensor(Integer.parseInt(outputSizes[i]));
  }

  public void runForMultipleInputsOutputs(Object[] inputs, Map<Integer, Object> outputs) {
    checkOpen();
    checkArgument(inputs != null && inputs.length > 0 && outputs != null, "Inputs or outputs are missing.");
    StringBuilder line = new StringBuilder("invoke");
    for (int i = 0; i < inputs.length; i++) {
      ByteBuffer input = (ByteBuffer) inputs[i];
      byte[] bytes = new byte[getInputTensor(i).numBytes()];
      checkArgument(input.capacity() == bytes.length, "Input " + i + " must have " + bytes.length + " bytes.");
      // A direct buffer is copied in full and keeps its position. Any other is read from its position.
      if (isDirectAndNative(input)) input.get(0, bytes);
      else input.get(bytes, 0, input.remaining());
      line.append(' ').append(HexFormat.of().formatHex(bytes));
    }
    System.out.println(line);
    for (int i = 0; i < outputSizes.length; i++) {
      byte[] bytes = HexFormat.of().parseHex(STDIN.nextLine());
      ByteBuffer output = (ByteBuffer) outputs.get(i);
      if (output == null) continue;
      checkArgument(output.capacity() >= bytes.length, "Output " + i + " needs " + bytes.length + " bytes.");
      output.put(bytes);
    }
  }

  public void runSignature(Map<String, Object> inputs, Map<String, Object> outputs, String signatureKey) {
    checkOpen();
    checkArgument(inputs != null && !inputs.isEmpty() && outputs != null, "Inputs or outputs are missing.");
    System.out.println(signatureKey + " " + inputs.keySet().iterator().next() + " " + outputs.keySet().iterator().next());
  }

  public void close() {
    isClosed = true;
  }
}
