import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.charset.StandardCharsets;

/** A deployed model, through npu_jni.cpp. A failure is a RuntimeException that names its cause. */
public final class NpuModel implements AutoCloseable {
  static {
    System.loadLibrary("npu_jni");
  }

  /** Row-major. The library reads and writes its buffer in place. */
  public static final class Tensor {
    public static final int INT = 0, FLOAT = 2;
    public final ByteBuffer data;
    private final int code, bits;
    private final long[] shape;

    public Tensor(int code, int bits, long... shape) {
      this.code = code;
      this.bits = bits;
      this.shape = shape.clone();
      long bytes = bits / 8;
      for (long size : this.shape) bytes = Math.multiplyExact(bytes, size);
      data = ByteBuffer.allocateDirect(Math.toIntExact(bytes)).order(ByteOrder.nativeOrder());
    }

    public long[] shape() {
      return shape.clone();
    }
  }

  private long handle;

  public NpuModel(String weights) {
    handle = open(utf8(weights));
  }

  public synchronized Tensor[] run(String method, Tensor... inputs) {
    for (Tensor input : inputs) java.util.Objects.requireNonNull(input, "an input is null");
    return run(openHandle(), utf8(method), inputs);
  }

  public synchronized void resetState() {
    resetState(openHandle());
  }

  @Override
  public synchronized void close() {
    close(handle);
    handle = 0;
  }

  private long openHandle() {
    if (handle == 0) throw new IllegalStateException("the model is closed");
    return handle;
  }

  // Text crosses as bytes, since JNI's own strings are not quite UTF-8.
  private static byte[] utf8(String text) {
    return text.getBytes(StandardCharsets.UTF_8);
  }

  private static void fail(byte[] message) {
    throw new RuntimeException(new String(message, StandardCharsets.UTF_8));
  }

  private static native long open(byte[] weights);

  private static native Tensor[] run(long handle, byte[] method, Tensor[] inputs);

  private static native void resetState(long handle);

  private static native void close(long handle);
}
