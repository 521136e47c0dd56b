import java.nio.FloatBuffer;
import java.util.Arrays;

/** What generate.cpp does, from Java. */
public final class Generate {
  public static void main(String[] words) {
    if (words.length < 3) {
      System.err.println("usage: java Generate WEIGHTS COUNT TOKEN...");
      System.exit(2);
    }
    try (NpuModel model = new NpuModel(words[0])) {
      long[] tokens = Arrays.stream(words).skip(2).mapToLong(Long::parseLong).toArray();
      for (long left = Long.parseLong(words[1]), seen = 0; left > 0; left--) {
        NpuModel.Tensor ids = new NpuModel.Tensor(NpuModel.Tensor.INT, 64, 1, tokens.length);
        NpuModel.Tensor positions = new NpuModel.Tensor(NpuModel.Tensor.INT, 64, tokens.length);
        for (long token : tokens) {
          ids.data.putLong(token);
          positions.data.putLong(seen++);
        }
        tokens = new long[] {likeliest(model.run("forward", ids, positions)[0])};
        System.out.print(tokens[0] + (left > 1 ? " " : "\n"));
      }
    } catch (RuntimeException error) {
      System.err.println("error: " + error.getMessage());
      System.exit(1);
    }
  }

  /** In the last row of float32 logits. */
  private static int likeliest(NpuModel.Tensor logits) {
    long[] shape = logits.shape();
    FloatBuffer all = logits.data.asFloatBuffer();
    int start = all.limit() - (int) shape[shape.length - 1], best = start;
    for (int at = start; at < all.limit(); at++) if (all.get(at) > all.get(best)) best = at;
    return best - start;
  }
}
