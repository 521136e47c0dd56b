// From a plan's launch to its driver: the first call's trial, padding to the program's bucket, and
// the CPU in the device's place.
#include <cstring>

#include "cache.h"
#include "run.h"

namespace npu {
namespace {

using Parts = List<Padding::Part>;

void note(std::string& reasons, const char* reason) {
  if (reasons.find(reason) == reasons.npos) (reasons += reasons.empty() ? "" : "; ") += reason;
}

Sizes padded_shape(const Padding& padding, Parts parts, Sizes shape) {
  for (const auto& part : parts) shape[part.axis] = 1;
  for (const auto& part : parts) shape[part.axis] *= padding.rooms[part.size].most;
  return shape;
}

// The last elements are repeated. Zeros could take a device out of its range, as divisors.
void pad(const Tensor& padded, const Tensor& x) {
  if (count_of(x.shape) == 0) {
    std::memset(padded.data(), 0, padded.span_bytes());
    return;
  }
  Tensor filled = padded;
  filled.shape = x.shape;
  copy(filled, x);
  for (int axis = 0; axis < x.shape.size; axis++) {
    const i64 size = x.shape[axis], room = filled.shape[axis] = padded.shape[axis];
    const Tensor rest = slice(filled, axis, size, room, 1);
    copy(rest, expand(slice(filled, axis, size - 1, size, 1), rest.shape));
  }
}

// An axis that was merged from others has padding after each of them.
void cut(const Tensor& x, const Tensor& padded, const Padding& padding, Parts parts,
         const i64* sizes) {
  Sizes rooms, shape;
  for (const auto& part : parts) {
    rooms.push(padding.rooms[part.size].most);
    shape.push(sizes[part.size]);
  }
  Tensor real = view(padded, rooms);
  real.shape = shape;
  copy(view(x, shape), real);
}

}  // namespace

void Run::launch(const Launch& step, std::initializer_list<i64> sizes) {
  const StoredProgram& program = kPackage.programs[step.program];
  step_ = &step;
  operands_.clear();
  for (int value : step.tensors) operands_.push_back(values_[value]);
  try {
    // In the first round, so that a program that fails has left the state as it was.
    if (!described_) make_ready(program);
    run_padded(program, step.input_count, sizes.begin());
  } catch (const Failure& failure) {
    const bool hints = failure.status == NPU_BAD_INDEX && *step.bad_index_hint;
    fail(failure.status, failure.message, ", in the region that starts at ", step.source,
         hints ? ". " : "", hints ? step.bad_index_hint : "");
  }
}

void Run::make_ready(const StoredProgram& program) {
  const OpenDevice& device = instance_.devices[program.device];
  Readiness& ready = instance_.readiness[step_->program];
  while (!ready.on_device && !ready.is_rejected) {
    try {
      prepare_and_try(program);
      ready.on_device = true;
    } catch (const Failure& failure) {
      if (!device.driver->reject || failure.status != NPU_DEVICE_ERROR) throw;
      note(ready.failures, failure.message.c_str());
      ready.is_rejected = !device.driver->reject(device.context, program.number);
    }
  }
  note(why_fallen, ready.failures.c_str());
  if (ready.is_rejected) try_on_cpu(program);
}

void Run::try_on_cpu(const StoredProgram& program) {
  Readiness& ready = instance_.readiness[step_->program];
  if (!ready.on_cpu && program.replay) try_apart(program, true);
  ready.on_cpu = true;
}

void Run::try_apart(const StoredProgram& program, bool on_cpu) {
  std::vector<Tensor> like;
  for (int value : step_->tensors) like.push_back(values_[value]);
  Run trial(instance_);
  trial.tries_cpu_ = on_cpu;
  trial.try_program(program, like, step_->input_count);
}

void Run::prepare_and_try(const StoredProgram& program) {
  const OpenDevice& device = instance_.devices[program.device];
  const char *identity = nullptr, *folder = instance_.setup.cache_folder;
  NpuProblem problem = {};
  if (device.driver->prepare)
    check(device.driver->prepare(device.context, program.number, &identity, &problem), problem);
  if (!program.replay) return;
  if (!identity || !folder) return try_apart(program, false);
  const std::string weights(kPackage.weight_header, kHeaderBytes);
  CacheEntry verdict(folder, program.replay->key, weights + identity);
  if (verdict.read().data) return;
  try_apart(program, false);
  verdict.keep();
}

void Run::run_padded(const StoredProgram& program, i64 inputs, const i64* sizes) {
  if (!program.padding) return run_program(program, inputs, sizes);
  const Padding& padding = *program.padding;
  for (i64 at = 0; at < padding.rooms.size; at++)
    if (sizes[at] < padding.rooms[at].least || sizes[at] > padding.rooms[at].most)
      fail(NPU_DECLINED, "a tensor is empty, or too large for its bucket");
  unpadded_ = operands_;
  const i64 count = unpadded_.size(), added = padding.lengths.size;
  for (i64 at = 0; at < count; at++) {
    const Tensor& x = unpadded_[at];
    if (!padding.tensors[at].size) continue;
    operands_[at] = fresh(x.dtype, padded_shape(padding, padding.tensors[at], x.shape));
    if (in_earnest_ && at < inputs) pad(operands_[at], x);
  }
  for (i64 at = 0; at < added; at++) {
    const Padding::Length& length = padding.lengths[at];
    const i64 size = sizes[length.size];
    const Number value = length.divides ? python::truediv_(length.dividend, size) : size;
    operands_.insert(operands_.begin() + inputs + at, scalar(length.dtype, value));
  }
  run_program(program, inputs + added, nullptr);
  if (!in_earnest_) return;
  const auto bring_back = [&](i64 at, const Tensor& padded) {
    const Tensor& x = unpadded_[at];
    if (!padding.tensors[at].size) return;
    cut(x, padded, padding, padding.tensors[at], sizes);
    if (x.role == NPU_STATE) instance_.note_write(x.data(), x.span_bytes());
  };
  for (i64 at = inputs; at < count; at++) bring_back(at, operands_[at + added]);
  for (int at : program.updates) bring_back(at, operands_[at]);
}

void Run::run_program(const StoredProgram& program, i64 inputs, const i64* sizes) {
  const OpenDevice& device = instance_.devices[program.device];
  const i64 threads = instance_.threads.count();
  if (!in_earnest_) {
    const i64 bytes =
        device.driver->workspace_bytes(device.context, program.number, sizes, threads);
    if (bytes < 0) too_large();
    if (bytes > workspace_bytes_) workspace_bytes_ = bytes;
    return;
  }
  tensors_.clear();
  roles_.clear();
  for (Tensor& x : operands_) {
    tensors_.push_back(x.dlpack());
    roles_.push_back(x.role);
  }
  const i64 outputs = operands_.size() - inputs;
  NpuLaunch launch{tensors_.data(), roles_.data(),         inputs,  outputs, sizes,
                   arena_.data(),   Threads::parallel_for, threads, nullptr};
  NpuProblem problem;
  problem.message[0] = 0;
  instance_.threads.choose();
  launch.is_trial = !step_;
  launch.on_cpu = step_ ? instance_.readiness[step_->program].is_rejected : tries_cpu_;
  NpuStatus status = device.driver->run(device.context, program.number, &launch, &problem);
  const bool has_cpu = device.driver->reject && !launch.is_trial && !launch.on_cpu;
  if (has_cpu && (status == NPU_DECLINED || status == NPU_DEVICE_ERROR)) {
    note(why_fallen, problem.message);
    try_on_cpu(program);
    launch.on_cpu = true;
    status = device.driver->run(device.context, program.number, &launch, &problem);
  }
  fallbacks += launch.on_cpu;
  for (int at : program.updates) {
    const Tensor& x = operands_[at];
    if (x.role == NPU_STATE) instance_.note_write(x.data(), x.span_bytes(), &device);
  }
  check(status, problem);
}

}  // namespace npu
