// Runs a method. Its generated steps are taken twice: first to check the call and measure the
// memory that it needs, which changes nothing, and then in earnest.
#pragma once

#include "instance.h"

namespace npu {

class Run {
 public:
  explicit Run(Instance& instance);

  // The arguments have the counts, types and ranks of the method's `NpuMethodInfo`.
  void measure(i64 method, const NpuTensor* inputs, NpuTensorInfo* outputs);
  void call(i64 method, const NpuTensor* inputs, const NpuTensor* outputs);

  // Of the last call, for `fallbacks` in npu.h.
  int32_t fallbacks = 0;
  std::string why_fallen;

  // The rest is for generated steps.
  Tensor& operator[](i64 value) { return values_[value]; }
  i64 symbol(i64 at) const { return symbols_[at]; }

  Tensor input(i64 at, const Sizes& shape, const Sizes& strides);
  void require_integer(i64 at, i64 wanted) const;
  void require(Number holds, const char* condition) const;

  Tensor fresh(NpuType dtype, const Sizes& shape, const Sizes& strides);
  Tensor fresh(NpuType dtype, const Sizes& shape) {
    return fresh(dtype, shape, dense_strides(shape));
  }
  Tensor scalar(NpuType dtype, Number value);
  Tensor clone(const Tensor& x, const Sizes& strides);
  Tensor conform(const Tensor& x, const Sizes& strides);  // `x`, or a copy that has these strides
  Tensor assign(const Tensor& to, const Tensor& from);
  void launch(const Launch& step, std::initializer_list<i64> sizes);
  void result(i64 at, const Tensor& x);

 private:
  // Some of a call's memory. A result that fills one is computed straight into the app's tensor.
  struct Block {
    i64 bytes, start;
    char* lent;
  };
  struct WriteBack {
    Tensor argument, copy;
  };

  void choose(i64 method, const NpuTensor* inputs);
  void read_symbols(const MethodTrace& trace);
  std::string describe_symbols() const;
  i64 integer(i64 input) const;
  void take_steps();
  void begin_in_earnest();

  // In launch.cpp. These work on `operands_`, which are the inputs and then the outputs.
  void make_ready(const StoredProgram& program);
  void prepare_and_try(const StoredProgram& program);
  void try_on_cpu(const StoredProgram& program);
  void try_apart(const StoredProgram& program, bool on_cpu);
  void run_padded(const StoredProgram& program, i64 inputs, const i64* sizes);
  void run_program(const StoredProgram& program, i64 inputs, const i64* sizes);
  // In replay.cpp. It is for a Run of its own. `like` has the types of the operands.
  void try_program(const StoredProgram& program, const std::vector<Tensor>& like, i64 inputs);

  Instance& instance_;
  const NpuMethodInfo* info_ = nullptr;
  const MethodTrace* trace_ = nullptr;
  Steps plan_ = nullptr;
  const NpuTensor *inputs_ = nullptr, *outputs_ = nullptr;
  NpuTensorInfo* described_ = nullptr;
  const Launch* step_ = nullptr;  // null in a trial
  bool tries_cpu_ = false;

  bool in_earnest_ = false;
  size_t next_block_ = 0;
  i64 workspace_bytes_ = 0;
  Memory arena_;  // the programs' workspace, and then the blocks

  // These only grow, so a warm call allocates nothing.
  std::vector<i64> symbols_;
  std::vector<Tensor> values_, operands_, unpadded_;
  std::vector<Block> blocks_;
  std::vector<WriteBack> write_backs_;
  std::vector<NpuTensor> tensors_;
  std::vector<NpuRole> roles_;
};

}  // namespace npu
