// 3x3 convolution of bytes with 2.25 times fewer multiplications, for a processor with no unit for
// them. Winograd's transforms for squares of 2x2 outputs only add, so they are exact in int16.
#include "unit_table.h"
#include "winograd_points.h"

namespace npu {
namespace {

constexpr i64 kPoints = 16, kMaxSquares = 5 * kStrip, kBlockFilters = 64;
// Lines between planes keep the points from falling into the same sets of the cache.
constexpr i64 kProductPlane = kMaxSquares * kBlockFilters + kLineFloats;

struct Scratch {
  alignas(kLineBytes) i64 patches_block;  // which block of squares `patches` holds
  alignas(kLineBytes) float products[kPoints * kProductPlane];
  float output[2][2 * kMaxSquares * kBlockFilters];  // the two rows of a run of squares
  float patches[kPoints * (kMaxSquares * kMaxWinogradChannels / 2 + kLineFloats)];
};
static_assert(sizeof(Scratch) <= kScratchBytes);

struct Job {
  const Image& image;
  i64 filters;
  i16 offset;
  const char* transformed;
  Epilogue epilogue;
  char* scratch;
  i64 across, down, squares, square_blocks, filter_blocks;
};

NPU_INLINE Shorts load_bytes(const u8* from) {
  typedef u8 Bytes __attribute__((vector_size(2 * NPU_LANES), aligned(1)));
  const Bytes& bytes = *reinterpret_cast<const Bytes*>(from);
#if NPU_FULL_X86_VECTORS
  Shorts widened;  // GCC would widen each half by itself
  asm("vpmovzxbw %1, %0" : "=v"(widened) : "m"(bytes));
  return widened;
#else
  return __builtin_convertvector(bytes, Shorts);
#endif
}

NPU_INLINE void transform_line(Shorts& a, Shorts& b, Shorts& c, Shorts& d) {
  const Shorts sum = b + c;
  a -= c, d = b - d, c -= b, b = sum;
}

// Writes [point][channel] as int16, with the points `plane` words apart.
void transform_patch(const Job& job, i64 square, float* to, i64 plane) {
  const Image& image = job.image;
  const i64 line = square / job.across, channels = 4 * image.channels;
  const i64 top = line % job.down * 2 - image.padding[0];
  const i64 left = square % job.across * 2 - image.padding[1];
  u8 padding[kMaxWinogradChannels];
  const u8* pixels[kPoints];
  bool is_inside = true;
  for (i64 i = 0; i < kPoints; i++) {
    const u64 y = top + i / 4, x = left + i % 4;
    pixels[i] =
        reinterpret_cast<const u8*>(image.data + line / job.down * image.batch_stride +
                                    y * image.input_strides[0] + x * image.input_strides[1]);
    if (y >= u64(image.input[0]) || x >= u64(image.input[1]))
      pixels[i] = padding, is_inside = false;
  }
  if (!is_inside) __builtin_memset(padding, image.filler, channels);
  const i16 offset = 4 * job.offset;  // which reaches one point alone
  for (i64 next = 0; next < channels; next += 2 * kLanes) {
    const i64 channel = lesser(next, channels - 2 * kLanes);  // the last vector may overlap
    Shorts v[kPoints];
    NPU_UNROLL
    for (int i = 0; i < kPoints; i++) v[i] = load_bytes(pixels[i] + channel);
    NPU_UNROLL
    for (int i = 0; i < 4; i++) transform_line(v[i], v[4 + i], v[8 + i], v[12 + i]);
    NPU_UNROLL
    for (int i = 0; i < kPoints; i += 4) transform_line(v[i], v[i + 1], v[i + 2], v[i + 3]);
    v[5] -= offset;
    float* target = to + channel / 2;
    NPU_UNROLL
    for (int i = 0; i < kPoints; i++, advance(target, plane)) store(target, Vec(v[i]));
  }
}

// Writes two adjacent outputs of each of the two rows. The filters' transform made them four times
// too large, so that it has no fractions.
void transform_products(const float* products, i64 filters, float* upper, float* lower) {
  for (i64 filter = 0; filter < filters; filter += kLanes) {
    Vec firsts[4], seconds[4];
    NPU_UNROLL
    for (int y = 0; y < 4; y++) {
      auto point = [&](int x) { return load(products + (4 * y + x) * kProductPlane + filter); };
      firsts[y] = point(0) + (point(1) + point(2)), seconds[y] = (point(1) - point(2)) - point(3);
    }
    NPU_UNROLL
    for (int x = 0; x < 2; x++) {
      const Vec* column = x ? seconds : firsts;
      store(upper + x * kBlockFilters + filter, (column[0] + (column[1] + column[2])) * 0.25f);
      store(lower + x * kBlockFilters + filter, ((column[1] - column[2]) - column[3]) * 0.25f);
    }
  }
}

// Squares that are side by side in the image go to the epilogue together.
void hand_over(const Job& job, Scratch& scratch, Range squares, Range filters) {
  const auto [height, width] = job.image.output;
  for (i64 done = 0, count; done < squares.count; done += count) {
    const i64 line = (squares.first + done) / job.across, x = (squares.first + done) % job.across;
    count = lesser(squares.count - done, job.across - x);
    for (i64 i = 0; i < count; i++)
      transform_products(scratch.products + (done + i) * kBlockFilters, filters.count,
                         scratch.output[0] + 2 * i * kBlockFilters,
                         scratch.output[1] + 2 * i * kBlockFilters);
    for (i64 i = 0, y = line % job.down * 2; i < lesser<i64>(2, height - y); i++)
      job.epilogue.store(
          job.epilogue.closure,
          {scratch.output[i], kBlockFilters, 0, (line / job.down * height + y + i) * width + 2 * x,
           lesser(2 * count, width - 2 * x), filters.first, filters.count});
  }
}

void compute_item(const void* closure, i64 item, i64 thread) {
  const Job& job = *static_cast<const Job*>(closure);
  Scratch& scratch = *reinterpret_cast<Scratch*>(job.scratch + thread * kScratchBytes);
  const i64 block = item / job.filter_blocks, first = job.squares * block / job.square_blocks;
  const i64 squares = job.squares * (block + 1) / job.square_blocks - first;
  const i64 words = 2 * job.image.channels, plane = squares * words + kLineFloats;
  if (scratch.patches_block != block)
    for (i64 i = 0; i < squares; i++)
      transform_patch(job, first + i, scratch.patches + i * words, plane);
  scratch.patches_block = block;

  const i64 filter = item % job.filter_blocks * kBlockFilters;
  const i64 filters = lesser(kBlockFilters, job.filters - filter);
  const i64 stride = panel_bytes(words, 32), matrix = matrix_bytes(words, job.filters, 32);
  const char* own = job.transformed + filter / kPanel * stride;
  const char* next =
      job.transformed + (item + 1) % job.filter_blocks * kBlockFilters / kPanel * stride;
  multiply_points({kPoints, squares, words, filters, scratch.patches, plane, own, next, matrix,
                   scratch.products, kBlockFilters, kProductPlane},
                  table::kInt16s[0]);
  hand_over(job, scratch, {first, squares}, {filter, filters});
}

}  // namespace

const Format kInt16Points = {32, 2, pack_elements<i16, 2>, table::kInt16s};

void packed_integer_winograd(Context& context, const Image& image, const Weights& weights,
                             Epilogue epilogue) {
  const i64 filters = weights.columns;
  Job job = {image,
             filters,
             i16(weights.zeros ? *weights.zeros : 0),
             static_cast<const char*>(weights.data),
             epilogue,
             context.scratch};
  job.down = ceil_div(image.output[0], 2), job.across = ceil_div(image.output[1], 2);
  job.squares = image.batch * job.down * job.across;
  if (job.squares == 0) return;
  job.filter_blocks = ceil_div(filters, kBlockFilters);
  job.square_blocks = ceil_div(job.squares, kMaxSquares);
  if (job.square_blocks > 1)
    job.square_blocks = lesser(job.squares, round_up(job.square_blocks, context.threads));
  for (i64 thread = 0; thread < context.threads; thread++)
    reinterpret_cast<Scratch*>(context.scratch + thread * kScratchBytes)->patches_block = -1;
  const i64 work = kPoints * job.squares * 2 * image.channels * filters;
  parallel(context, job.square_blocks * job.filter_blocks, work / (2 * kLanes), compute_item, &job);
}

}  // namespace npu
