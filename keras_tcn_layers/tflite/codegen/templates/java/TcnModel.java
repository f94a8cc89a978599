// Written by keras-tcn-layers; exporting again replaces this file.
package tcn;

import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.json.JSONArray;
import org.json.JSONException;
import org.json.JSONObject;
import org.tensorflow.lite.Interpreter;

/**
 * Runs a TFLite model exported by keras-tcn-layers: a window model, or a streaming model with
 * internal or external state. Inputs and outputs are row-major arrays of unquantized floats, even if
 * the model is quantized.
 *
 * <p>{@code run} itself allocates no memory. Instances are not thread-safe.
 */
public final class TcnModel implements AutoCloseable {
  private static final int MAX_FORMAT_VERSION = 4;

  /** The value that {@link #event} returns when no event is left. */
  public static final int NO_EVENT = -1;

  /** The number of streaming outputs that precede the first full window. */
  public final int warmup;

  /** The samples per call of a streaming model; 0 for a window model. */
  public final int chunk;

  /** The stride between the windows of a streaming model, in samples; 0 for a window model. */
  public final int every;

  /** The time steps per window of a sequence output. */
  public final int span;

  /** The time steps between the newest step of a sequence output and the end of its window. */
  public final int delay;

  /** The sample rate in Hz; 0 if it was not specified at export. */
  public final double sampleRate;

  /** The feature names; empty if they were not specified at export. */
  public final List<String> columns;

  /** The class names; empty if they were not specified at export. */
  public final List<String> labels;

  private final Interpreter interpreter;
  private final boolean hasVariables;
  private final boolean isInteger;
  private final JSONObject selfTestSpec;
  private final Port[] inputs;
  private final Port[] outputs;
  private final RingBuffer[] rings;
  private final Monitor[] monitors;
  private final Trigger trigger;
  private final ByteBuffer[] inputData;
  private final ByteBuffer[] outputData;
  private final Map<Integer, Object> outputMap = new HashMap<>();
  private long clippedCount;
  private long callCount;

  /**
   * Loads a model with one interpreter thread, and runs its self-test if it has one.
   *
   * @param model the TFLite model, from index 0 to its limit. A mapped or direct buffer is used in
   *     place; a heap buffer is copied.
   * @throws IllegalArgumentException if {@code model} is corrupt or unsupported
   * @throws IllegalStateException if the self-test fails
   */
  public TcnModel(ByteBuffer model) {
    this(model, new Interpreter.Options().setNumThreads(1));
  }

  /**
   * Loads a model, and runs its self-test if it has one.
   *
   * @param model the TFLite model, from index 0 to its limit. A mapped or direct buffer is used in
   *     place; a heap buffer is copied.
   * @param options the options of the LiteRT interpreter
   * @throws IllegalArgumentException if {@code model} is corrupt or unsupported
   * @throws IllegalStateException if the self-test fails
   */
  public TcnModel(ByteBuffer model, Interpreter.Options options) {
    this(model, options, true);
  }

  /**
   * Loads a model, optionally without running its self-test.
   *
   * @param model the TFLite model, from index 0 to its limit. A mapped or direct buffer is used in
   *     place; a heap buffer is copied.
   * @param options the options of the LiteRT interpreter
   * @param runSelfTest whether to run the self-test, if the model has one
   * @throws IllegalArgumentException if {@code model} is corrupt or unsupported
   * @throws IllegalStateException if the self-test fails
   */
  public TcnModel(ByteBuffer model, Interpreter.Options options, boolean runSelfTest) {
    try {
      JSONObject metadata = new JSONObject(readMetadata(model));
      if (metadata.has("front_end")) {
        throw new IllegalArgumentException(
            "This TFLite model requires the C audio front end. Export it with --android-dir.");
      }
      if (metadata.getInt("format") > MAX_FORMAT_VERSION) {
        throw new IllegalArgumentException(
            "Unsupported metadata format " + metadata.getInt("format") + ". Expected at most "
                + MAX_FORMAT_VERSION + ". Update TcnModel.java.");
      }
      warmup = metadata.getInt("warmup");
      chunk = metadata.optInt("chunk");
      every = metadata.optInt("every");
      span = metadata.optInt("span", 1);
      delay = metadata.optInt("delay");
      sampleRate = metadata.optDouble("sample_rate", 0);
      columns = parseNames(metadata.optJSONArray("columns"));
      labels = parseNames(metadata.optJSONArray("labels"));
      isInteger = metadata.optBoolean("integer");
      selfTestSpec = metadata.optJSONObject("self_test");
      hasVariables = metadata.getString("kind").equals("internal");
      inputs = parsePorts(metadata.getJSONArray("inputs"));
      outputs = parsePorts(metadata.getJSONArray("outputs"));
      rings = parseRingBuffers(metadata.getJSONArray("state"), metadata.getInt("batch_size"));
      monitors = parseMonitors(metadata.optJSONArray("monitors"));
      trigger = metadata.has("trigger") ? new Trigger(metadata) : null;
    } catch (JSONException | IndexOutOfBoundsException e) {
      throw new IllegalArgumentException(
          "The TFLite model is truncated or corrupt. Copy the .tflite file again.", e);
    }
    interpreter = new Interpreter(toDirectBuffer(model), options);
    inputData = new ByteBuffer[interpreter.getInputTensorCount()];
    outputData = new ByteBuffer[interpreter.getOutputTensorCount()];
    for (int i = 0; i < inputData.length; i++) {
      inputData[i] = allocateBuffer(interpreter.getInputTensor(i).numBytes());
    }
    for (int i = 0; i < outputData.length; i++) {
      outputData[i] = allocateBuffer(interpreter.getOutputTensor(i).numBytes());
      outputMap.put(i, outputData[i]);
    }
    try {
      if (runSelfTest && selfTestSpec != null) selfTest();
    } catch (RuntimeException e) {
      interpreter.close();
      throw e;
    }
  }

  /**
   * Runs the stored inputs, compares the outputs with those recorded at export, and resets the state.
   *
   * @throws IllegalStateException if they differ, or the model was exported without --android-dir
   */
  public void selfTest() {
    if (selfTestSpec == null) {
      throw new IllegalStateException("The model has no self-test. Export it with --android-dir.");
    }
    float[][] input = new float[inputs.length][];
    float[][] output = new float[outputs.length][];
    for (int k = 0; k < inputs.length; k++) input[k] = new float[inputs[k].size];
    for (int k = 0; k < outputs.length; k++) output[k] = new float[outputs[k].size];
    reset();
    try {
      JSONArray checks = selfTestSpec.getJSONArray("checks");
      int checkIndex = 0;
      for (int call = 0; call < selfTestSpec.getInt("calls"); call++) {
        for (int k = 0; k < inputs.length; k++) {
          JSONArray rows = selfTestSpec.getJSONArray("rows").getJSONArray(k);
          fillTestInput(rows, call, selfTestSpec.getInt("dwell"), input[k]);
        }
        run(input, output);
        while (checkIndex < checks.length() && checks.getJSONArray(checkIndex).getInt(0) == call) {
          // Each check is [call index, output index, element index, expected value, tolerance].
          JSONArray check = checks.getJSONArray(checkIndex++);
          float value = output[check.getInt(1)][check.getInt(2)];
          double expected = check.getDouble(3);
          double tolerance = check.getDouble(4);
          if (!(Math.abs(value - expected) <= tolerance)) {
            throw new IllegalStateException(
                "Self-test failed: expected output " + expected + ", received " + value
                    + ". Likely causes: a delegate that computes in float16, an old LiteRT"
                    + " release, or a corrupt model file.");
          }
        }
      }
    } catch (JSONException e) {
      throw new IllegalStateException("The self-test data is corrupt. Export the model again.", e);
    } finally {
      reset();
    }
  }

  /** Fills {@code values} for self-test {@code call}, using each selected row repeatCount times. */
  private static void fillTestInput(JSONArray rows, int call, int repeatCount, float[] values)
      throws JSONException {
    int width = rows.getJSONArray(0).length();
    for (int i = 0; i < values.length; i++) {
      // This multiplicative hash must match the exporter's, which computed the expected values.
      int key = (call * (values.length / width) + i / width) / repeatCount;
      int row = (key * (key + 1) * (int) 2654435761L >>> 16) % rows.length();
      values[i] = (float) rows.getJSONArray(row).getDouble(i % width);
    }
  }

  private static List<String> parseNames(JSONArray entries) throws JSONException {
    List<String> names = new ArrayList<>();
    for (int i = 0; entries != null && i < entries.length(); i++) names.add(entries.getString(i));
    return Collections.unmodifiableList(names);
  }

  /**
   * Returns the size of an input.
   *
   * @param index the index of the input
   * @return its element count per call
   */
  public int inputSize(int index) {
    return inputs[index].size;
  }

  /**
   * Returns the size of an output.
   *
   * @param index the index of the output
   * @return its element count per call
   */
  public int outputSize(int index) {
    return outputs[index].size;
  }

  /**
   * Runs one window or chunk of a model with one input and one output.
   *
   * @param input {@code inputSize(0)} values
   * @param output receives {@code outputSize(0)} values
   * @throws IllegalArgumentException if an array has the wrong length, a token id is out of range,
   *     or an integer model or input receives NaN or infinity
   */
  public void run(float[] input, float[] output) {
    checkArrayCounts(1, 1);
    outputs[0].checkLength(output);
    clippedCount += inputs[0].encode(input, inputData, isInteger);
    invoke();
    outputs[0].decode(outputData, output);
    if (trigger != null) trigger.update(output);
  }

  /**
   * Runs one window or chunk of a model with any number of inputs and outputs.
   *
   * @param input one array per input, in the order of the export report
   * @param output one array to fill per output, in the order of the export report
   * @throws IllegalArgumentException if an array has the wrong length, a token id is out of range,
   *     or an integer model or input receives NaN or infinity
   */
  public void run(float[][] input, float[][] output) {
    checkArrayCounts(input.length, output.length);
    for (int i = 0; i < outputs.length; i++) outputs[i].checkLength(output[i]);
    // Accumulate locally, so that a rejected input leaves clippedCount unchanged.
    int newlyClipped = 0;
    for (int i = 0; i < inputs.length; i++) {
      newlyClipped += inputs[i].encode(input[i], inputData, isInteger);
    }
    clippedCount += newlyClipped;
    invoke();
    for (int i = 0; i < outputs.length; i++) outputs[i].decode(outputData, output[i]);
    if (trigger != null) trigger.update(output[0]);
  }

  /**
   * Dequeues the next event of the last run.
   *
   * @return the event's class index, or {@link #NO_EVENT} if none is left
   * @throws IllegalStateException if the model was exported without a trigger
   */
  public int event() {
    return requireTrigger().pollEvent();
  }

  /**
   * Returns whether any alarm is active after the last run.
   *
   * @return whether {@link #isActive(int)} is true for any class
   * @throws IllegalStateException if the model was exported without a trigger
   */
  public boolean isActive() {
    for (boolean isActive : requireTrigger().isActive) {
      if (isActive) return true;
    }
    return false;
  }

  /**
   * Returns whether the alarm of one class is active after the last run.
   *
   * @param classIndex the class to check
   * @return whether it has fired, and its mean score has not passed the release threshold since
   * @throws IllegalStateException if the model was exported without a trigger
   * @throws IndexOutOfBoundsException if {@code classIndex} is out of range
   */
  public boolean isActive(int classIndex) {
    return requireTrigger().isActive[classIndex];
  }

  /**
   * Returns the clipped count.
   *
   * @return the number of values clipped by quantization since the last reset
   */
  public long clipped() {
    return clippedCount;
  }

  /** Resets the streaming state, the trigger and the clipped count, to begin a new sequence. */
  public void reset() {
    clippedCount = 0;
    callCount = 0;
    for (RingBuffer ring : rings) ring.reset();
    if (trigger != null) trigger.reset();
    if (hasVariables) {
      interpreter.runSignature(
          Collections.<String, Object>singletonMap("unused", new float[1]),
          Collections.<String, Object>singletonMap("unused_out", new float[1]),
          "reset");
    }
  }

  /** Releases the native resources of the interpreter. */
  @Override
  public void close() {
    interpreter.close();
  }

  private Trigger requireTrigger() {
    if (trigger == null) {
      throw new IllegalStateException("The model has no trigger. Export it with --trigger.");
    }
    return trigger;
  }

  private void checkArrayCounts(int inputCount, int outputCount) {
    if (inputCount != inputs.length || outputCount != outputs.length) {
      throw new IllegalArgumentException(
          "Expected " + inputs.length + " input and " + outputs.length + " output arrays. Received "
              + inputCount + " and " + outputCount + ".");
    }
  }

  /** Invokes the interpreter on the encoded inputs, and updates the ring buffers and monitors. */
  private void invoke() {
    for (ByteBuffer data : inputData) data.rewind();
    for (RingBuffer ring : rings) ring.read(inputData[ring.inputIndex]);
    for (ByteBuffer data : inputData) data.rewind();
    for (ByteBuffer data : outputData) data.rewind();
    interpreter.runForMultipleInputsOutputs(inputData, outputMap);
    for (ByteBuffer data : outputData) data.rewind();
    for (RingBuffer ring : rings) ring.write(outputData[ring.outputIndex]);
    for (Monitor monitor : monitors) {
      if (callCount >= monitor.warmupCalls) clippedCount += monitor.countClipped(outputData);
    }
    callCount++;
  }

  /** A model input or output, converted with {@code value * scale + offset}. */
  private static final class Port {
    final String name;
    final int index;
    final int elementBytes;
    final int vocabulary;
    final boolean isFloat;
    final float[] scale;
    final float[] offset;
    /** The range to which the graph clips a float input, except in padded time steps. */
    final float[] low, high;
    final float padding;
    final int featureCount;
    int size = 1;

    Port(JSONObject entry) throws JSONException {
      name = entry.getString("name");
      index = entry.getInt("index");
      vocabulary = entry.optInt("vocabulary");
      elementBytes = getElementBytes(entry.getString("dtype"));
      isFloat = entry.getString("dtype").equals("float32");
      scale = entry.has("scale") ? parseFloats(entry.getJSONArray("scale")) : new float[] {1};
      offset = entry.has("scale") ? parseFloats(entry.getJSONArray("offset")) : new float[] {0};
      if (entry.has("low")) {
        low = parseFloats(entry.getJSONArray("low"));
        high = parseFloats(entry.getJSONArray("high"));
      } else {
        low = new float[] {Float.NEGATIVE_INFINITY};
        high = new float[] {Float.POSITIVE_INFINITY};
      }
      padding = (float) entry.optDouble("padding");
      JSONArray shape = entry.getJSONArray("shape");
      featureCount = shape.length() > 2 ? shape.getInt(shape.length() - 1) : 1;
      for (float length : parseFloats(shape)) size *= (int) length;
    }

    void checkLength(float[] values) {
      if (values.length != size) {
        throw new IllegalArgumentException(
            "Expected " + size + " values for '" + name + "'. Received: " + values.length + ".");
      }
    }

    /** Writes {@code values} to this port's buffer in {@code tensors}; returns the clipped count. */
    int encode(float[] values, ByteBuffer[] tensors, boolean isInteger) {
      checkLength(values);
      ByteBuffer data = tensors[index];
      double limit = 1L << (8 * elementBytes - 1);
      int clippedCount = 0;
      for (int i = 0; i < size; i++) {
        float value = applyScaling(values[i], i);
        int quantized = (int) Math.max(-limit, Math.min(limit - 1, Math.rint(value)));
        if ((isInteger || !isFloat) && !Float.isFinite(values[i])) {
          throw new IllegalArgumentException(
              "Input '" + name + "' must be finite. Received: " + values[i] + " at index " + i
                  + ". Replace missing values before calling run.");
        }
        if (vocabulary > 0 && !(value >= 0 && value < vocabulary)) {
          throw new IllegalArgumentException(
              "Token ids of input '" + name + "' must be in [0, " + vocabulary + "). Received: "
                  + values[i] + " at index " + i + ".");
        }
        if (isFloat) data.putFloat(4 * i, value);
        else if (elementBytes == 1) data.put(i, (byte) quantized);
        else if (elementBytes == 2) data.putShort(2 * i, (short) quantized);
        else data.putInt(4 * i, quantized);
        boolean isClipped =
            isFloat
                ? isOutOfRange(values[i], i) && !isPadding(values, i)
                : quantized != Math.rint(value);
        if (isClipped) clippedCount++;
      }
      return clippedCount;
    }

    /** Dequantizes and scales this port's buffer in {@code tensors} into {@code values}. */
    void decode(ByteBuffer[] tensors, float[] values) {
      ByteBuffer data = tensors[index];
      for (int i = 0; i < size; i++) {
        if (isFloat) values[i] = applyScaling(data.getFloat(4 * i), i);
        else if (elementBytes == 1) values[i] = applyScaling(data.get(i), i);
        else if (elementBytes == 2) values[i] = applyScaling(data.getShort(2 * i), i);
        else values[i] = applyScaling(data.getInt(4 * i), i);
      }
    }

    private boolean isOutOfRange(float value, int i) {
      return value < low[i % low.length] || value > high[i % high.length];
    }

    /** Returns whether all features of the time step that contains {@code index} are padding. */
    private boolean isPadding(float[] values, int index) {
      int start = index - index % featureCount;
      for (int i = start; i < start + featureCount; i++) {
        if (values[i] != padding) return false;
      }
      return true;
    }

    private float applyScaling(float value, int i) {
      return value * scale[i % scale.length] + offset[i % scale.length];
    }
  }

  /** A float output that the graph also quantizes, clipping the values outside [low, high]. */
  private static final class Monitor {
    final int outputIndex, size, warmupCalls;
    final float low, high;

    Monitor(JSONObject entry) throws JSONException {
      outputIndex = entry.getInt("output");
      size = entry.getInt("size");
      warmupCalls = entry.getInt("warmup_calls");
      low = (float) entry.getDouble("low");
      high = (float) entry.getDouble("high");
    }

    int countClipped(ByteBuffer[] tensors) {
      int count = 0;
      for (int i = 0; i < size; i++) {
        float value = tensors[outputIndex].getFloat(4 * i);
        if (!(value >= low && value <= high)) count++;
      }
      return count;
    }
  }

  /**
   * A ring buffer with the state of one batch element at one node of the graph. Ring buffers that
   * share a tensor access consecutive ranges of it, by advancing the ByteBuffer's position.
   */
  private static final class RingBuffer {
    final int inputIndex;
    final int outputIndex;
    final int rowBytes;
    final int rowsPerCall;
    /** The age of each tap, where 1 is the newest row. The first is also the capacity. */
    final int[] offsets;
    final byte fillByte;
    final byte[] storage;
    int head;

    RingBuffer(JSONObject bank, JSONObject ring) throws JSONException {
      inputIndex = bank.getInt("input");
      outputIndex = bank.getInt("output");
      rowBytes = bank.getInt("width") * getElementBytes(bank.getString("dtype"));
      fillByte = (byte) bank.getInt("fill");
      rowsPerCall = ring.getInt("rows");
      JSONArray entries = ring.getJSONArray("offsets");
      offsets = new int[entries.length()];
      for (int i = 0; i < offsets.length; i++) offsets[i] = entries.getInt(i);
      storage = new byte[offsets[0] * rowBytes];
      reset();
    }

    void reset() {
      Arrays.fill(storage, fillByte);
      head = 0;
    }

    void read(ByteBuffer taps) {
      for (int offset : offsets) {
        // With capacity 8 and head 2, offset 1 is row 1 and offset 3 wraps to row 7.
        int row = (head - offset + offsets[0]) % offsets[0];
        taps.put(storage, row * rowBytes, rowBytes);
      }
    }

    void write(ByteBuffer rows) {
      for (int i = 0; i < rowsPerCall; i++) {
        rows.get(storage, head * rowBytes, rowBytes);
        head = (head + 1) % offsets[0];
      }
    }
  }

  /** Detects events in the scores of the first output. */
  private static final class Trigger {
    /** 1 for "above" and -1 for "below". Negation is exact, so one comparison serves both. */
    final float sign;
    /** Per class, multiplied by {@code sign}. */
    final float[] thresholds, releaseThresholds;
    /** Whether the classes compete, so that an active class can block the others. */
    final boolean hasSharedThreshold;
    final int average, pause, warmup;
    final boolean[] isIgnored;
    /** True for a class from its event until its mean score passes the release threshold. */
    final boolean[] isActive;
    /** A ring buffer of the latest score rows, with the oldest at {@code head}. */
    final float[][] recentScores;
    final int[] events;
    int rowCount, head, pauseRemaining, eventCount, readIndex;

    Trigger(JSONObject metadata) throws JSONException {
      JSONObject settings = metadata.getJSONObject("trigger");
      JSONArray shape = metadata.getJSONArray("outputs").getJSONObject(0).getJSONArray("shape");
      average = settings.getInt("average");
      pause = settings.getInt("pause");
      warmup = metadata.getInt("warmup");
      events = new int[shape.getInt(1)];
      isIgnored = new boolean[shape.length() > 2 ? shape.getInt(2) : 1];
      isActive = new boolean[isIgnored.length];
      recentScores = new float[average][isIgnored.length];
      for (float k : parseFloats(settings.getJSONArray("ignore"))) isIgnored[(int) k] = true;
      sign = settings.optString("direction").equals("below") ? -1 : 1;
      hasSharedThreshold = settings.optJSONArray("threshold") == null;
      thresholds = parseThresholds(settings, "threshold");
      releaseThresholds =
          settings.has("release_threshold") ? parseThresholds(settings, "release_threshold") : thresholds;
    }

    /** Returns the signed value of each class from {@code key}, which is a number or an array. */
    private float[] parseThresholds(JSONObject settings, String key) throws JSONException {
      JSONArray entries = settings.optJSONArray(key);
      float[] values = new float[isIgnored.length];
      for (int k = 0; k < values.length; k++) {
        values[k] = sign * (float) (entries == null ? settings.getDouble(key) : entries.getDouble(k));
      }
      return values;
    }

    void reset() {
      Arrays.fill(isActive, false);
      rowCount = 0;
      head = 0;
      pauseRemaining = 0;
      eventCount = 0;
      readIndex = 0;
    }

    int pollEvent() {
      return readIndex < eventCount ? events[readIndex++] : NO_EVENT;
    }

    void update(float[] scores) {
      eventCount = 0;
      readIndex = 0;
      for (int offset = 0; offset < scores.length; offset += isIgnored.length) {
        System.arraycopy(scores, offset, recentScores[head], 0, isIgnored.length);
        head = (head + 1) % average;
        rowCount = Math.min(rowCount + 1, warmup + average);
        if (rowCount == warmup + average) detectEvent();
      }
    }

    /** Queues an event if the most extreme candidate class is not already active. */
    private void detectEvent() {
      int bestClass = NO_EVENT;
      float bestMean = 0;
      for (int k = 0; k < isIgnored.length; k++) {
        if (isIgnored[k]) continue;
        // All hosts sum in float32 from the oldest row, so that their rounding is identical.
        float total = 0;
        for (int i = 0; i < average; i++) total += recentScores[(head + i) % average][k];
        float mean = sign * (total / average);
        if (!(mean >= releaseThresholds[k])) isActive[k] = false;
        boolean isCandidate = mean >= thresholds[k] && (hasSharedThreshold || !isActive[k]);
        if (isCandidate && (bestClass == NO_EVENT || mean > bestMean)) {
          bestClass = k;
          bestMean = mean;
        }
      }
      if (pauseRemaining > 0) {
        pauseRemaining--;
      } else if (bestClass != NO_EVENT && !isActive[bestClass]) {
        events[eventCount++] = bestClass;
        isActive[bestClass] = true;
        pauseRemaining = pause;
      }
    }
  }

  private static Port[] parsePorts(JSONArray entries) throws JSONException {
    Port[] ports = new Port[entries.length()];
    for (int i = 0; i < ports.length; i++) ports[i] = new Port(entries.getJSONObject(i));
    return ports;
  }

  private static Monitor[] parseMonitors(JSONArray entries) throws JSONException {
    Monitor[] monitors = new Monitor[entries == null ? 0 : entries.length()];
    for (int i = 0; i < monitors.length; i++) monitors[i] = new Monitor(entries.getJSONObject(i));
    return monitors;
  }

  private static RingBuffer[] parseRingBuffers(JSONArray banks, int batchSize) throws JSONException {
    List<RingBuffer> rings = new ArrayList<>();
    for (int bankIndex = 0; bankIndex < banks.length(); bankIndex++) {
      JSONObject bank = banks.getJSONObject(bankIndex);
      JSONArray entries = bank.getJSONArray("rings");
      for (int i = 0; i < batchSize * entries.length(); i++) {
        rings.add(new RingBuffer(bank, entries.getJSONObject(i % entries.length())));
      }
    }
    return rings.toArray(new RingBuffer[0]);
  }

  private static float[] parseFloats(JSONArray values) throws JSONException {
    float[] result = new float[values.length()];
    for (int i = 0; i < result.length; i++) result[i] = (float) values.getDouble(i);
    return result;
  }

  private static int getElementBytes(String dtype) {
    if (dtype.equals("int8")) return 1;
    if (dtype.equals("int16")) return 2;
    if (dtype.equals("int32") || dtype.equals("float32")) return 4;
    throw new IllegalArgumentException(
        "Unsupported tensor dtype: " + dtype + ". Use float32 or int32 inputs.");
  }

  private static ByteBuffer allocateBuffer(int byteCount) {
    return ByteBuffer.allocateDirect(byteCount).order(ByteOrder.nativeOrder());
  }

  /** Interpreter accepts only a mapped buffer, or a direct buffer in native byte order. */
  private static ByteBuffer toDirectBuffer(ByteBuffer model) {
    ByteBuffer view = model.duplicate().order(ByteOrder.nativeOrder());
    if (view.isDirect()) return view;
    view.rewind();
    return allocateBuffer(view.limit()).put(view);
  }

  /** Returns the JSON metadata of {@code model}. Model.buffers is field 4, Model.metadata field 6. */
  private static String readMetadata(ByteBuffer model) {
    ByteBuffer flatBuffer = model.duplicate().order(ByteOrder.LITTLE_ENDIAN);
    int root = resolveOffset(flatBuffer, 0);
    int metadataField = findField(flatBuffer, root, 6);
    int entries = metadataField == 0 ? 0 : resolveOffset(flatBuffer, metadataField);
    for (int i = 0; entries != 0 && i < flatBuffer.getInt(entries); i++) {
      int entry = resolveOffset(flatBuffer, entries + 4 + 4 * i);
      if (readFirstString(flatBuffer, entry).equals("keras_tcn_layers")) {
        int index = flatBuffer.getInt(findField(flatBuffer, entry, 1));
        int buffers = resolveOffset(flatBuffer, findField(flatBuffer, root, 4));
        return readFirstString(flatBuffer, resolveOffset(flatBuffer, buffers + 4 + 4 * index));
      }
    }
    throw new IllegalArgumentException("The model was not exported by keras-tcn-layers.");
  }

  /** Returns the absolute target of the relative offset stored at {@code position}. */
  private static int resolveOffset(ByteBuffer flatBuffer, int position) {
    return position + flatBuffer.getInt(position);
  }

  /** Returns the position of field {@code fieldIndex} of {@code table}, or 0 if it is absent. */
  private static int findField(ByteBuffer flatBuffer, int table, int fieldIndex) {
    // A vtable contains 16-bit values: its size, the table's size, then the offset of each field.
    int vtable = table - flatBuffer.getInt(table);
    int slot = 4 + 2 * fieldIndex;
    int offset = slot < flatBuffer.getShort(vtable) ? flatBuffer.getShort(vtable + slot) : 0;
    return offset == 0 ? 0 : table + offset;
  }

  /** Returns the first field of {@code table}, decoded as UTF-8. */
  private static String readFirstString(ByteBuffer flatBuffer, int table) {
    int position = resolveOffset(flatBuffer, findField(flatBuffer, table, 0));
    byte[] bytes = new byte[flatBuffer.getInt(position)];
    for (int i = 0; i < bytes.length; i++) bytes[i] = flatBuffer.get(position + 4 + i);
    return new String(bytes, StandardCharsets.UTF_8);
  }
}
