// The caller's half of an update by rows: `passes/updates.py` says what to write, and where.
#pragma once

#include <vector>

#include "tensor.h"

namespace npu {

// New values for a part of one of a call's inputs. Each `tensor` is that input, or has its strides.
struct Rows {
  i64 input;
  Tensor view;  // of the input, with no memory
  int axis;
  Sizes grid;
  std::vector<Tensor> indices;  // each has the shape `grid`
  Tensor values;                // of all the places

  // There is one place for each element of the indices.
  i64 count() const { return count_of(grid); }
  Tensor place_in(const Tensor& tensor, i64 at) const;
  Tensor values_for(i64 at) const;

  void write_to(const Tensor& tensor) const;
  // After they are written: whether different values were meant for one place.
  bool collide_in(const Tensor& tensor) const;
};

// One program's updates by rows. Only its constructor allocates. A failure is thrown.
class RowWriter {
 public:
  // `table` is what `rows_table`, in `_devices/rows.py`, gives. It must outlive this.
  explicit RowWriter(List<i64> table);

  bool writes_to(i64 input) const;
  // Each `workspace` has this many bytes, at a multiple of 64, and lasts until the rows are
  // written.
  i64 workspace_bytes() const { return workspace_bytes_; }

  // The dense outputs that the program has for this, after its Graph's own. The driver fills them.
  i64 returned_count() const { return returned_.size(); }
  Tensor returned(i64 at, char* workspace) const;

  // In the order in which to write them. No input may have been written yet. They last until the
  // next call. It throws NPU_BAD_INDEX unless all are in range, so writing them can't fail.
  const std::vector<Rows>& rows(const NpuTensor* inputs, char* workspace);

 private:
  struct Operand {
    enum Kind { kNumbers, kReturned, kInput, kUpdatedInput } kind;
    i64 source;  // which output or input
    Tensor view;
    i64 saved;  // where in the workspace an updated input's values are kept
  };
  struct Returned {
    Tensor tensor;
    i64 start;
  };
  class Reader;

  i64 reserve(i64 bytes);
  Operand read_operand(Reader& table);
  Tensor value_of(const Operand& operand, const NpuTensor* inputs, char* workspace) const;

  std::vector<Returned> returned_;
  std::vector<Operand> operands_;  // each write's indices, and then its values
  std::vector<Rows> rows_;
  i64 workspace_bytes_ = 0;
};

}  // namespace npu
