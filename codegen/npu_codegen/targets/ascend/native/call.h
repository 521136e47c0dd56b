// One call of a program: what is sent, what is fetched, and what is then written to the inputs.
#pragma once

#include <chrono>

#include "execution.h"
#include "memory.h"

namespace npu::ascend {

// One serves every call, so that its vectors stop growing.
class Call {
 public:
  // For the rows, the other updates and the checks, which wait there until all has gone well.
  static i64 workspace_bytes(const Loaded& loaded) {
    i64 bytes = loaded.writer.workspace_bytes();
    for (const Port* port = first_waiting(loaded); port < loaded.program.ports.end(); port++)
      bytes += aligned(port->bytes);
    return bytes;
  }

  // Fills the outputs, and changes no input.
  void run(Loaded& loaded, const NpuLaunch& launch, const void* model) {
    loaded_ = &loaded;
    launch_ = &launch;
    probe_ = {};
    lap();
    send(model);
    probe_.sending_ns = lap();
    // The card writes to these as it goes, so after a failure they are sent again.
    for (i64 at : loaded.described.updates)
      if (mirrors_[at]) mirrors_[at]->is_current = false;
    probe_.overflow = execution_.run(loaded, ports_);
    probe_.running_ns = lap();
    fetch();
  }

  // It calls nothing of CANN's, and fails only before it has written anything.
  void write_updates() {
    Loaded& loaded = *loaded_;
    const List<i64> updates = loaded.described.updates;
    for (size_t at = fetched_.size() - loaded.described.checks; at < fetched_.size(); at++)
      if (load_number({NPU_FLOAT, 32, 1}, fetched_[at]).is_true())
        fail(NPU_BAD_INDEX, "an index is out of range");
    for (const Rows& rows : loaded.writer.rows(launch_->tensors, launch_->workspace)) {
      const Tensor target = input(rows.input);
      rows.write_to(target);
      // The card may have kept another of the values.
      if (mirrors_[rows.input] && rows.collide_in(target)) mirrors_[rows.input] = nullptr;
    }
    char* const* whole = fetched_.data() + launch_->output_count + loaded.writer.returned_count();
    for (i64 at : updates) {
      const Tensor x = input(at);
      if (!loaded.writer.writes_to(at))
        copy(x, {x.dtype, x.shape, dense_strides(x.shape), *whole++});
      loaded.card.mirrors.note_write(x.data(), x.span_bytes());
    }
    for (i64 at : updates)
      if (mirrors_[at]) mirrors_[at]->is_current = is_only_writer(at);
    probe_.fetching_ns = lap();
    if (launch_->probe) *static_cast<Probe*>(const_cast<void*>(launch_->probe)) = probe_;
  }

 private:
  static const Port* first_waiting(const Loaded& loaded) {
    const Port* port = loaded.program.ports.end() - loaded.described.checks;
    for (i64 at : loaded.described.updates) port -= !loaded.writer.writes_to(at);
    return port;
  }

  Tensor input(i64 at) const { return Tensor::of(launch_->tensors[at]); }
  char* data_of(i64 at) const {
    return static_cast<char*>(launch_->tensors[at].data) + launch_->tensors[at].byte_offset;
  }

  bool is_patched(i64 at) const {
    const List<i64> patched = loaded_->described.patched;
    return std::find(patched.begin(), patched.end(), at) != patched.end();
  }

  // Whether an input that could stay on the card is not state in this call, as in a trial.
  bool is_passing(i64 at) const {
    return loaded_->program.ports.begin()[at].offset == Port::kOnCard &&
           launch_->roles[at] == NPU_ARGUMENT && !is_patched(at);
  }

  // Those that are passing go after all else in the arena. Returns where they start.
  i64 grow_arena() {
    i64 bytes = loaded_->program.arena_bytes + Execution::status_bytes(*loaded_);
    const i64 start = card_aligned(bytes);
    for (i64 at = 0; at < launch_->input_count; at++)
      if (is_passing(at)) bytes = card_aligned(bytes) + input(at).span_bytes();
    std::unique_ptr<CardMemory>& arena = loaded_->card.arena;
    if (!arena || arena->bytes < bytes) {
      arena.reset();
      arena = std::make_unique<CardMemory>(bytes);
    }
    return start;
  }

  static i64 card_aligned(i64 bytes) { return (bytes + 511) / 512 * 512; }

  void send(const void* model) {
    i64 next = grow_arena(), &sent = probe_.sent_bytes;
    const CardMemory& arena = *loaded_->card.arena;
    ports_.clear();
    mirrors_.assign(launch_->input_count, nullptr);
    for (Port port : loaded_->program.ports) {
      const i64 at = ports_.size();
      const bool is_input = at < launch_->input_count;
      if (is_input && is_passing(at)) {
        port = {next, input(at).span_bytes()};
        next += card_aligned(port.bytes);
      }
      if (port.offset != Port::kOnCard) {
        if (is_input && port.bytes) sent += arena.upload(data_of(at), port.bytes, port.offset);
        ports_.push_back(arena.address + port.offset);
      } else if (is_patched(at)) {
        Patched& patched = loaded_->patched.try_emplace(at, input(at).span_bytes()).first->second;
        sent += patched.bring_up_to_date(data_of(at));
        ports_.push_back(patched.memory.address);
      } else {
        mirrors_[at] = &loaded_->card.mirrors.of(data_of(at), input(at).span_bytes(), model, sent);
        ports_.push_back(mirrors_[at]->memory.address);
      }
    }
  }

  void fetch() {
    const Items<Port> ports = loaded_->program.ports;
    const RowWriter& writer = loaded_->writer;
    const i64 inputs = launch_->input_count;
    fetched_.clear();
    for (i64 at = 0; at < launch_->output_count; at++) fetched_.push_back(data_of(inputs + at));
    for (i64 at = 0; at < writer.returned_count(); at++)
      fetched_.push_back(writer.returned(at, launch_->workspace).data());
    char* next = launch_->workspace + writer.workspace_bytes();
    for (const Port* port = first_waiting(*loaded_); port < ports.end(); port++)
      fetched_.push_back(std::exchange(next, next + aligned(port->bytes)));
    for (size_t at = 0; at < fetched_.size(); at++) {
      const i64 bytes = ports.begin()[inputs + at].bytes;
      const char* from = ports_[inputs + at];
      if (bytes)
        NPU_CHECK(aclrtMemcpy, fetched_[at], bytes, from, bytes, ACL_MEMCPY_DEVICE_TO_HOST);
      probe_.fetched_bytes += bytes;
    }
  }

  bool is_only_writer(i64 at) const {
    const Tensor x = input(at);
    for (i64 other : loaded_->described.updates)
      if (other != at && may_overlap(x, input(other))) return false;
    return true;
  }

  // The nanoseconds since the last.
  i64 lap() {
    const auto now = std::chrono::steady_clock::now();
    return std::chrono::nanoseconds(now - std::exchange(last_lap_, now)).count();
  }

  Execution execution_;
  Loaded* loaded_ = nullptr;
  const NpuLaunch* launch_ = nullptr;
  std::vector<char*> ports_;      // on the card
  std::vector<char*> fetched_;    // in the CPU's memory, for each port after the inputs
  std::vector<Mirror*> mirrors_;  // by input, or null
  Probe probe_ = {};
  std::chrono::steady_clock::time_point last_lap_;
};

}  // namespace npu::ascend
