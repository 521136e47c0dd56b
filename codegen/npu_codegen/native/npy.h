// NumPy's .npy files, for npu_run. A failure is thrown.
#pragma once

#include <algorithm>
#include <cstring>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "npu.h"

namespace npy {

struct Array {
  NpuType dtype = {};
  std::vector<int64_t> shape, strides;
  std::vector<char> data;

  NpuTensor tensor() {
    NpuTensor made = npu_tensor(data.data(), dtype, int32_t(shape.size()), shape.data());
    made.strides = strides.empty() ? nullptr : strides.data();
    return made;
  }
};

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::string_view kKinds = "iuf??cb";  // by DLPack's codes

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::runtime_error(otherwise);
}

// The text after a key of the header.
inline std::string_view value_of(std::string_view header, std::string_view key) {
  size_t at = header.find(key);
  if (at != header.npos) at = header.find_first_not_of("'\": ", at + key.size());
  require(at != header.npos, "its header is damaged");
  return header.substr(at);
}

inline int64_t take_number(std::string_view& text) {
  int64_t number = 0;
  size_t length = 0;
  for (; length < text.size() && '0' <= text[length] && text[length] <= '9'; length++) {
    require(length < 18, "its header has a number that is too large");
    number = 10 * number + (text[length] - '0');
  }
  require(length, "its header is damaged");
  text.remove_prefix(length);
  return number;
}

inline NpuType type_of(std::string_view text) {
  const size_t code = text.size() > 2 && text[1] != '?' ? kKinds.find(text[1]) : text.npos;
  require(code != text.npos, "it doesn't hold plain numbers");
  require(text[0] != '>', "it is big-endian");
  text.remove_prefix(2);
  const int64_t bytes = take_number(text);
  require(1 <= bytes && bytes <= 16, "its dtype is unknown");
  return {uint8_t(code), uint8_t(8 * bytes), 1};
}

inline Array parse(std::string_view file) {
  require(file.size() >= 12 && file.substr(0, 6) == kMagic, "it is not a .npy file");
  require(1 <= file[6] && file[6] <= 3, "it has an unknown version of the .npy format");
  const size_t start = file[6] == 1 ? 10 : 12;
  uint32_t length = 0;
  std::memcpy(&length, &file[8], start - 8);
  require(length <= file.size() - start, "it is truncated");
  const std::string_view header = file.substr(start, length), body = file.substr(start + length);

  Array array;
  array.dtype = type_of(value_of(header, "descr"));
  const bool is_column_major = value_of(header, "fortran_order")[0] == 'T';
  int64_t count = 1, bytes = 0;
  for (std::string_view rest = value_of(header, "shape");;) {
    rest.remove_prefix(std::min(rest.find_first_not_of("(, "), rest.size()));
    if (!rest.empty() && rest[0] == ')') break;
    if (is_column_major) array.strides.push_back(count);
    array.shape.push_back(take_number(rest));
    require(!__builtin_mul_overflow(count, array.shape.back(), &count), "its shape is too large");
  }
  require(!__builtin_mul_overflow(count, array.dtype.bits / 8, &bytes), "its shape is too large");
  require(uint64_t(bytes) <= body.size(), "it is truncated");
  array.data.assign(body.begin(), body.begin() + bytes);
  return array;
}

// For a row-major array of a type that NumPy has.
inline std::string header_of(const Array& array) {
  std::string text = std::string("{'descr': '<") + kKinds[array.dtype.code] +
                     std::to_string(array.dtype.bits / 8) + "', 'fortran_order': False, 'shape': (";
  for (int64_t size : array.shape) text += std::to_string(size) + ", ";
  text += ")}";
  text.append(63 - (10 + text.size()) % 64, ' ') += '\n';
  const char fields[] = {1, 0, char(text.size() & 255), char(text.size() >> 8)};
  return std::string(kMagic).append(fields, sizeof fields) + text;
}

}  // namespace npy
