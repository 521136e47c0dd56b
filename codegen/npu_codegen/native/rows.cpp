#include "rows.h"

#include <cstring>

#include "memory.h"

namespace npu {
namespace {

constexpr i64 kWidestItem = 8;  // the table doesn't have the types of the inputs

Tensor laid_over(Tensor view, const Tensor& tensor) {
  view.dtype = tensor.dtype;
  view.base = tensor.data();
  return view;
}

// The part of `x` at the element `at` of `grid`, whose axes it has from `axis` on.
Tensor at_grid(Tensor x, int axis, const Sizes& grid, i64 at) {
  for (int last = grid.size - 1; last >= 0; at /= grid[last--])
    x = select(x, axis + last, at % grid[last]);
  return x;
}

bool has_same_bits(const Tensor& a, const Tensor& b, int axis, const char* x, const char* y) {
  const i64 item = a.item_bytes();
  if (axis == a.shape.size) return !std::memcmp(x, y, item);
  for (i64 at = 0; at < a.shape[axis]; at++) {
    const i64 in_a = at * a.strides[axis] * item, in_b = at * b.strides[axis] * item;
    if (!has_same_bits(a, b, axis + 1, x + in_a, y + in_b)) return false;
  }
  return true;
}

}  // namespace

Tensor Rows::place_in(const Tensor& tensor, i64 at) const {
  Tensor place = laid_over(view, tensor);
  for (const Tensor& index : indices)
    place = select(place, axis, load_number(index.dtype, at_grid(index, 0, grid, at).data()).top);
  return place;
}

Tensor Rows::values_for(i64 at) const { return at_grid(values, axis, grid, at); }

void Rows::write_to(const Tensor& tensor) const {
  for (i64 at = 0; at < count(); at++) copy(place_in(tensor, at), values_for(at));
}

bool Rows::collide_in(const Tensor& tensor) const {
  for (i64 at = 0; at + 1 < count(); at++) {  // the last is what was written last
    const Tensor place = place_in(tensor, at), meant = values_for(at);
    if (!(place.dtype == meant.dtype && has_same_bits(place, meant, 0, place.data(), meant.data())))
      return true;
  }
  return false;
}

class RowWriter::Reader {
 public:
  explicit Reader(List<i64> table) : table_(table) {}

  const i64* take(i64 count) {
    if (count < 0 || count > table_.size - next_)
      fail(NPU_DEVICE_ERROR, "a program's table of rows is damaged");
    return table_.data + (next_ += count) - count;
  }
  i64 number() { return *take(1); }
  Sizes sizes() {
    const i64 count = number();
    return Sizes(take(count), count);
  }
  Tensor dense(NpuType dtype) {
    const Sizes shape = sizes();
    return {dtype, shape, dense_strides(shape)};
  }
  Tensor view() { return {{}, sizes(), sizes(), nullptr, number()}; }

 private:
  List<i64> table_;
  i64 next_ = 0;
};

RowWriter::RowWriter(List<i64> numbers) {
  Reader table(numbers);
  for (i64 left = table.number(); left > 0; left--) {
    const Tensor tensor = table.dense({uint8_t(table.number()), uint8_t(table.number()), 1});
    returned_.push_back({tensor, reserve(tensor.span_bytes())});
  }
  for (i64 left = table.number(); left > 0; left--) {
    Rows rows{table.number(), table.view(), int(table.number()), table.sizes(), {}, {}};
    rows.indices.resize(table.number());
    for (size_t at = 0; at <= rows.indices.size(); at++) operands_.push_back(read_operand(table));
    rows_.push_back(std::move(rows));
  }
}

i64 RowWriter::reserve(i64 bytes) {
  return std::exchange(workspace_bytes_, plus(workspace_bytes_, aligned(bytes)));
}

RowWriter::Operand RowWriter::read_operand(Reader& table) {
  const auto kind = Operand::Kind(table.number());
  if (kind == Operand::kReturned) return {kind, table.number(), {}, 0};
  if (kind == Operand::kNumbers) {
    Tensor numbers = table.dense({NPU_INT, 64, 1});
    numbers.base = reinterpret_cast<char*>(const_cast<i64*>(table.take(count_of(numbers.shape))));
    return {kind, 0, numbers, 0};
  }
  Operand operand{kind, table.number(), table.view(), 0};
  if (kind == Operand::kUpdatedInput)
    operand.saved = reserve(times(count_of(operand.view.shape), kWidestItem));
  return operand;
}

bool RowWriter::writes_to(i64 input) const {
  for (const Rows& rows : rows_)
    if (rows.input == input) return true;
  return false;
}

Tensor RowWriter::returned(i64 at, char* workspace) const {
  Tensor tensor = returned_[at].tensor;
  tensor.base = workspace + returned_[at].start;
  return tensor;
}

Tensor RowWriter::value_of(const Operand& operand, const NpuTensor* inputs, char* workspace) const {
  if (operand.kind == Operand::kNumbers) return operand.view;
  if (operand.kind == Operand::kReturned) return returned(operand.source, workspace);
  const Tensor view = laid_over(operand.view, Tensor::of(inputs[operand.source]));
  if (operand.kind == Operand::kInput) return view;
  if (view.item_bytes() > kWidestItem)
    fail(NPU_DEVICE_ERROR, "rows of ", describe(view.dtype), " can't be moved");
  const Tensor saved{view.dtype, view.shape, dense_strides(view.shape), workspace + operand.saved};
  copy(saved, view);
  return saved;
}

const std::vector<Rows>& RowWriter::rows(const NpuTensor* inputs, char* workspace) {
  const Operand* operand = operands_.data();
  for (Rows& rows : rows_) {
    for (Tensor& index : rows.indices)
      index = expand(value_of(*operand++, inputs, workspace), rows.grid);
    const Sizes& whole = rows.view.shape;
    Sizes shape(whole.items, rows.axis);
    for (i64 size : rows.grid) shape.push(size);
    for (int axis = rows.axis + rows.indices.size(); axis < whole.size; axis++)
      shape.push(whole[axis]);
    rows.values = expand(value_of(*operand++, inputs, workspace), shape);
    const Tensor target = Tensor::of(inputs[rows.input]);
    for (i64 at = 0; at < rows.count(); at++) rows.place_in(target, at);  // which checks them
  }
  return rows_;
}

}  // namespace npu
