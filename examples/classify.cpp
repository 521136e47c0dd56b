// Prints the five likeliest classes of an image. The model takes [1, 3, height, width], normalised
// as for ImageNet, and returns a logit for each class.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <fstream>
#include <numeric>
#include <string>

#include "model.h"

struct Image {
  int64_t shape[4] = {1, 3, 0, 0};
  std::vector<float> planes;
};

int64_t next_number(std::istream& file) {
  for (std::string comment; (file >> std::ws).peek() == '#';) std::getline(file, comment);
  int64_t number = 0;
  file >> number;
  return number;
}

// A binary PPM file, since that needs no library.
Image read_image(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error("can't open " + path);
  const bool is_ppm = file.get() == 'P' && file.get() == '6';
  const int64_t width = next_number(file), height = next_number(file), most = next_number(file);
  if (!is_ppm || most != 255 || std::min(width, height) < 1 || std::max(width, height) > 8192)
    throw std::runtime_error(path + " is not a binary PPM image of 8 bits, up to 8192 x 8192");
  const int64_t pixels = width * height;
  std::vector<char> bytes(3 * pixels);
  if (!file.ignore().read(bytes.data(), 3 * pixels))
    throw std::runtime_error(path + " is truncated");

  const float mean[] = {0.485f, 0.456f, 0.406f}, deviation[] = {0.229f, 0.224f, 0.225f};
  Image image{{1, 3, height, width}, std::vector<float>(3 * pixels)};
  for (int64_t at = 0; at < 3 * pixels; at++) {
    const float level = uint8_t(bytes[at]) / 255.0f;
    image.planes[at % 3 * pixels + at / 3] = (level - mean[at % 3]) / deviation[at % 3];
  }
  return image;
}

int main(int count, char** words) try {
  if (count != 3 && count != 4) {
    std::fprintf(stderr, "usage: classify WEIGHTS IMAGE.ppm [METHOD]\n");
    return 2;
  }
  Image image = read_image(words[2]);
  const NpuTensor input = npu_tensor(image.planes.data(), kFloat32, 4, image.shape);
  const std::vector<float> logits =
      Model(words[1]).scores(count > 3 ? words[3] : "forward", {input});

  std::vector<int> classes(logits.size());
  std::iota(classes.begin(), classes.end(), 0);
  std::stable_sort(classes.begin(), classes.end(),
                   [&](int a, int b) { return logits[a] > logits[b]; });
  const auto weight = [&](int which) {
    return std::exp(double(logits[which]) - logits[classes[0]]);
  };
  double total = 0;
  for (int which : classes) total += weight(which);
  classes.resize(std::min<size_t>(classes.size(), 5));
  for (int which : classes) std::printf("%d %.4f\n", which, weight(which) / total);
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
