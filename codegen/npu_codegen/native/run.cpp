#include "run.h"

#include <algorithm>

namespace npu {

Run::Run(Instance& instance) : instance_(instance), values_(kPackage.value_count) {
  Tensor* value = values_.data();
  for (const Weight& weight : kPackage.weights) {
    const i64 *layout = &kPackage.layouts[weight.layout], rank = layout[1];
    const bool is_state = weight.state >= 0;
    *value++ = {weight.dtype,
                Sizes(layout + 2, rank),
                Sizes(layout + 2 + rank, rank),
                is_state ? instance.state[weight.state].data() : instance.file.at(weight.start),
                layout[0],
                is_state ? NPU_STATE : NPU_WEIGHT};
  }
}

void Run::measure(i64 method, const NpuTensor* inputs, NpuTensorInfo* outputs) {
  choose(method, inputs);
  outputs_ = nullptr;
  described_ = outputs;
  take_steps();
}

void Run::call(i64 method, const NpuTensor* inputs, const NpuTensor* outputs) {
  choose(method, inputs);
  outputs_ = outputs;
  described_ = nullptr;
  fallbacks = 0;
  why_fallen.clear();
  take_steps();
  begin_in_earnest();
  take_steps();
  for (const WriteBack& each : write_backs_) copy(each.argument, each.copy);
}

void Run::take_steps() {
  write_backs_.clear();
  trace_->bind(*this);
  plan_(*this);
}

void Run::begin_in_earnest() {
  i64 end = aligned(workspace_bytes_);
  for (Block& block : blocks_) {
    block.start = end;
    if (!block.lent) end = plus(end, aligned(block.bytes));
  }
  if (!arena_.data() || end > arena_.bytes()) {
    arena_ = Memory();  // first, so that the two are never held at once
    arena_ = Memory(instance_.setup, end);
  }
  in_earnest_ = true;
  next_block_ = 0;
}

void Run::choose(i64 number, const NpuTensor* inputs) {
  const Method& method = kPackage.methods[number];
  info_ = &kPackage.infos[number];
  inputs_ = inputs;
  in_earnest_ = false;
  next_block_ = workspace_bytes_ = 0;
  blocks_.clear();
  read_symbols(*method.general);
  const List<Symbol> symbols = method.general->symbols;
  const auto has_fixed = [&](const i64* fixed) {
    for (i64 at = 0; at < symbols.size; at++)
      if ((symbols_[at] < symbols[at].min ? symbols_[at] : -1) != (fixed ? fixed[at] : -1))
        return false;
    return true;
  };
  if (!has_fixed(nullptr)) {
    Variant found = {{}, nullptr, "export it with a larger max_programs"};
    for (const Variant& variant : method.variants)
      if (has_fixed(variant.fixed.data)) found = variant;
    if (!found.trace) {
      fail(NPU_BAD_ARGUMENT, "the model takes no call in which ", describe_symbols(), ": ",
           found.refusal);
    }
    read_symbols(*found.trace);
  }
  for (const Bucket& bucket : trace_->buckets) {
    bool holds = true;
    for (i64 at = 0; at < bucket.ranges.size / 2; at++)
      holds &= bucket.ranges[2 * at] <= symbols_[at] && symbols_[at] <= bucket.ranges[2 * at + 1];
    plan_ = bucket.plan;
    if (holds) return;
  }
  fail(NPU_BAD_ARGUMENT, "the model has no bucket in which ", describe_symbols());
}

void Run::read_symbols(const MethodTrace& trace) {
  trace_ = &trace;
  symbols_.clear();
  for (const Symbol& s : trace.symbols) {
    const i64 size = s.axis < 0 ? integer(s.input) : inputs_[s.input].shape[s.axis];
    const i64 scaled = plus(size, -s.offset), value = scaled / s.scale;
    if (scaled % s.scale || value < s.smallest || value > s.max) {
      const auto at = [&](i64 end) { return std::to_string(end * s.scale + s.offset); };
      fail(NPU_BAD_ARGUMENT, s.where, " is ", size, ", but the model takes sizes from ",
           at(s.smallest), s.max == INT64_MAX ? " up" : " to " + at(s.max),
           s.scale == 1 ? "" : " in steps of " + std::to_string(s.scale));
    }
    symbols_.push_back(value);
  }
}

std::string Run::describe_symbols() const {
  std::string text;
  for (i64 at = 0; at < trace_->symbols.size; at++) {
    const Symbol& symbol = trace_->symbols[at];
    text += at ? " and " : "";
    text += symbol.where + (" is " + std::to_string(symbols_[at] * symbol.scale + symbol.offset));
  }
  return text;
}

i64 Run::integer(i64 input) const {
  return load_number(inputs_[input].dtype, Tensor::of(inputs_[input]).base).top;
}

void Run::require_integer(i64 at, i64 wanted) const {
  if (integer(at) == wanted) return;
  fail(NPU_BAD_ARGUMENT, "input '", info_->inputs[at].name, "' must be ", wanted, ", not ",
       integer(at));
}

void Run::require(Number holds, const char* condition) const {
  if (holds.is_true()) return;
  fail(NPU_BAD_ARGUMENT, "the model needs ", condition, ". In this call, ", describe_symbols());
}

static void require_shape(const char* kind, const char* name, const Tensor& x, const Sizes& shape) {
  if (x.shape == shape) return;
  fail(NPU_BAD_ARGUMENT, kind, " '", name, "' must have the shape ", describe(shape), ", not ",
       describe(x.shape));
}

Tensor Run::input(i64 at, const Sizes& shape, const Sizes& strides) {
  const Tensor given = Tensor::of(inputs_[at]);
  require_shape("input", info_->inputs[at].name, given, shape);
  if (given.has_strides(strides)) return conform(given, strides);
  const Tensor copy = clone(given, strides);
  if (info_->inputs[at].is_written) write_backs_.push_back({given, copy});
  return copy;
}

Tensor Run::fresh(NpuType dtype, const Sizes& shape, const Sizes& strides) {
  Tensor x{dtype, shape, strides};
  x.block = next_block_++;
  if (in_earnest_) {
    const Block& block = blocks_[x.block];
    x.base = block.lent ? block.lent : arena_.data() + block.start;
  } else {
    blocks_.push_back({x.span_bytes(), 0, nullptr});
  }
  return x;
}

Tensor Run::scalar(NpuType dtype, Number value) {
  const Tensor x = fresh(dtype, {});
  if (in_earnest_) store_number(dtype, x.base, value);
  return x;
}

Tensor Run::clone(const Tensor& x, const Sizes& strides) {
  const Tensor made = fresh(x.dtype, x.shape, strides);
  if (in_earnest_) copy(made, x);
  return made;
}

Tensor Run::conform(const Tensor& x, const Sizes& strides) {
  if (!x.has_strides(strides)) return clone(x, strides);
  Tensor same = x;
  same.strides = strides;
  return same;
}

Tensor Run::assign(const Tensor& to, const Tensor& from) {
  // Blocks have no addresses yet while they are measured, and both rounds must decide alike.
  const bool overlaps = to.block == from.block && (to.block >= 0 || may_overlap(to, from));
  const Tensor source = expand(overlaps ? clone(from, strides_like(from)) : from, to.shape);
  if (!in_earnest_) return to;
  copy(to, source);
  if (to.role == NPU_STATE) instance_.note_write(to.data(), to.span_bytes());
  return to;
}

void Run::result(i64 at, const Tensor& x) {
  if (described_) {
    NpuTensorInfo& info = described_[at] = info_->outputs[at];
    info.ndim = x.shape.size;
    std::copy(x.shape.begin(), x.shape.end(), info.shape);
    info.bytes = times(count_of(x.shape), x.item_bytes());
    return;
  }
  const Tensor given = Tensor::of(outputs_[at]);
  if (in_earnest_) {
    if (x.block < 0 || blocks_[x.block].lent != given.base) copy(given, x);
    return;
  }
  require_shape("output", info_->outputs[at].name, given, x.shape);
  if (x.block < 0 || blocks_[x.block].lent || !given.has_strides(x.strides)) return;
  const i64 bytes = blocks_[x.block].bytes;
  if (bytes == x.span_bytes() && bytes == times(count_of(x.shape), x.item_bytes()))
    blocks_[x.block].lent = given.base;
}

}  // namespace npu
