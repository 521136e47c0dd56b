// Runs one method on .npy files. It uses the library as any app would.
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>

#include "npy.h"

extern "C" const NpuApi* NPU_API(int32_t version);

namespace {

namespace fs = std::filesystem;

const char kUsage[] =
    "usage: npu_run [--method NAME] [--weights FILE] [--threads N] [--cache FOLDER]\n"
    "               INPUT.npy... -o FOLDER\n"
    "Takes the inputs in the model's order, and writes FOLDER/0.npy, FOLDER/1.npy and so on.\n";
const char kProjectWeights[] =
#include "weights_path.inc"
    ;

struct BadUsage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Command {
  std::string method = "forward", weights, threads = "0", cache, folder;
  std::vector<std::string> inputs;
  bool wants_help = false;
};

Command read_command(int count, char** words) {
  Command command;
  for (int at = 1; at < count; at++) {
    const std::string word = words[at], flag = word.substr(0, word.find('='));
    std::string* value = flag == "--method"    ? &command.method
                         : flag == "--weights" ? &command.weights
                         : flag == "--threads" ? &command.threads
                         : flag == "--cache"   ? &command.cache
                         : flag == "-o"        ? &command.folder
                                               : nullptr;
    if (value) {
      if (flag == word && ++at == count) throw BadUsage(flag + " needs a value");
      *value = flag == word ? words[at] : word.substr(flag.size() + 1);
    } else if (word == "-h" || word == "--help") {
      command.wants_help = true;
    } else if (word[0] == '-') {
      throw BadUsage("unknown option " + word);
    } else {
      command.inputs.push_back(word);
    }
  }
  const std::string& threads = command.threads;
  if (threads.empty() || threads.size() > 4 || threads.find_first_not_of("0123456789") < 4)
    throw BadUsage("--threads needs a number, not '" + threads + "'");
  if (command.folder.empty() && !command.wants_help) throw BadUsage("-o FOLDER is missing");
  return command;
}

void print_methods(const NpuApi& api) {
  for (int at = 0; at < api.method_count; at++) {
    const NpuMethodInfo& method = api.methods[at];
    std::printf("  %s(", method.name);
    for (int input = 0; input < method.input_count; input++)
      std::printf("%s%s", input ? ", " : "", method.inputs[input].name);
    std::printf(")\n");
  }
}

npy::Array read_array(const std::string& path) {
  try {
    std::ifstream file(path, std::ios::binary);
    npy::require(file.is_open(), std::strerror(errno));
    std::ostringstream bytes;
    bytes << file.rdbuf();
    return npy::parse(bytes.str());
  } catch (const std::exception& error) {
    throw std::runtime_error("can't read " + path + ": " + error.what());
  }
}

void write_array(const fs::path& path, const npy::Array& array) {
  std::ofstream file(path, std::ios::binary);
  (file << npy::header_of(array)).write(array.data.data(), array.data.size());
  file.close();
  if (!file) throw std::runtime_error("can't write " + path.string() + ": " + std::strerror(errno));
}

// NumPy has no bfloat16, so such a tensor is float32 in a file.
void convert(npy::Array& array, int from, int to) {
  if (array.dtype.code != from || array.dtype.bits != (from == NPU_FLOAT ? 32 : 16)) return;
  const size_t old_bytes = array.dtype.bits / 8, new_bytes = 6 - old_bytes;
  std::vector<char> data(array.data.size() / old_bytes * new_bytes);
  for (size_t at = 0; at < data.size() / new_bytes; at++) {
    uint32_t bits = 0;
    std::memcpy(&bits, &array.data[at * old_bytes], old_bytes);
    const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
    bits = to == NPU_FLOAT ? bits << 16
           : is_nan        ? 0x7fc0
                           : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    std::memcpy(&data[at * new_bytes], &bits, new_bytes);
  }
  array.data = std::move(data);
  array.dtype = {uint8_t(to), uint8_t(8 * new_bytes), 1};
}

// Those beside this program come first, so that it can be copied to another machine with them.
std::string find_weights(const char* program) {
  std::error_code error;
  fs::path own = fs::read_symlink("/proc/self/exe", error);
  if (error) own = program;
  const fs::path beside = own.parent_path() / fs::path(kProjectWeights).filename();
  return fs::exists(beside, error) ? beside.string() : kProjectWeights;
}

void run(const NpuApi& api, const Command& command) {
  const auto check = [&](NpuStatus status) { npy::require(status == NPU_OK, api.last_error()); };
  NpuMethodInfo method = {};  // if there is none of that name, the library says so
  for (int at = 0; at < api.method_count; at++)
    if (command.method == api.methods[at].name) method = api.methods[at];

  std::vector<npy::Array> arrays, results(method.output_count);
  std::vector<NpuTensor> inputs, outputs;
  for (const std::string& path : command.inputs) arrays.push_back(read_array(path));
  for (int at = 0; at < int(arrays.size()); at++) {
    if (at < method.input_count && method.inputs[at].dtype.code == NPU_BFLOAT)
      convert(arrays[at], NPU_FLOAT, NPU_BFLOAT);
    inputs.push_back(arrays[at].tensor());
  }

  NpuOptions options = NPU_DEFAULT_OPTIONS;
  options.weights_path = command.weights.c_str();
  options.cache_folder = command.cache.c_str();
  options.threads = std::stoi(command.threads);
  NpuModel* model = nullptr;
  check(api.open(&options, &model));
  const std::unique_ptr<NpuModel, void (*)(NpuModel*)> owner(model, api.close);

  const char* name = command.method.c_str();
  const int count = int(inputs.size());
  std::vector<NpuTensorInfo> infos(method.output_count);
  check(api.output_info(model, name, inputs.data(), count, infos.data(), method.output_count));
  for (int at = 0; at < method.output_count; at++) {
    const NpuTensorInfo& info = infos[at];
    results[at] = {info.dtype, {info.shape, info.shape + info.ndim}, {}, {}};
    results[at].data.resize(info.bytes);
    outputs.push_back(results[at].tensor());
  }
  check(api.run(model, name, inputs.data(), count, outputs.data(), method.output_count));
  const char* why;
  const int fallen = api.fallbacks(model, &why);
  if (*why) std::fprintf(stderr, "note: the CPU ran %d of the NPU's programs: %s\n", fallen, why);

  fs::create_directories(command.folder);
  for (int at = 0; at < method.output_count; at++) {
    convert(results[at], NPU_BFLOAT, NPU_FLOAT);
    write_array(fs::path(command.folder) / (std::to_string(at) + ".npy"), results[at]);
  }
}

}  // namespace

int main(int count, char** words) {
  const NpuApi& api = *NPU_API(NPU_VERSION);
  try {
    Command command = read_command(count, words);
    if (command.wants_help) {
      std::printf("%sMethods:\n", kUsage);
      print_methods(api);
      return 0;
    }
    if (command.weights.empty()) command.weights = find_weights(words[0]);
    run(api, command);
    return 0;
  } catch (const BadUsage& error) {
    std::fprintf(stderr, "error: %s\n%s", error.what(), kUsage);
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "error: %s\n", error.what());
    return 1;
  }
}
