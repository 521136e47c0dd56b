// Continues a prompt with the likeliest tokens. The model takes new tokens as [1, count] and their
// positions as [count], keeps its KV cache as state, and returns logits.
#include <algorithm>
#include <charconv>
#include <cstdio>
#include <numeric>
#include <string>

#include "model.h"

int64_t number(const std::string& word) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || *end || value < 0)
    throw std::runtime_error("'" + word + "' is not a whole number from 0 up");
  return value;
}

int main(int count, char** words) try {
  if (count < 4) {
    std::fprintf(stderr, "usage: generate WEIGHTS COUNT TOKEN...\n");
    return 2;
  }
  std::vector<int64_t> tokens(count - 3);
  std::transform(words + 3, words + count, tokens.begin(), number);
  Model model(words[1]);
  // The first call takes the whole prompt, and each later one the token before.
  for (int64_t left = number(words[2]), seen = 0; left > 0; left--) {
    std::vector<int64_t> positions(tokens.size());
    std::iota(positions.begin(), positions.end(), seen);
    int64_t shape[] = {1, int64_t(tokens.size())};
    const std::vector<float> logits =
        model.scores("forward", {npu_tensor(tokens.data(), kInt64, 2, shape),
                                 npu_tensor(positions.data(), kInt64, 1, shape + 1)});
    seen += shape[1];
    tokens = {std::max_element(logits.begin(), logits.end()) - logits.begin()};
    std::printf("%lld%c", static_cast<long long>(tokens[0]), left > 1 ? ' ' : '\n');
    std::fflush(stdout);
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
