// Attention with a running softmax, so that only one block of scores exists at a time.
#include "attention_panels.h"
#include "attention_rows.h"

namespace npu {

void attention(Context& context, const Attention& problem) {
  const i64 heads = problem.batch * problem.heads;
  if (heads == 0 || problem.queries == 0) return;
  // Queries that would leave most of a panel empty go as rows, and so do all of a very deep head.
  const i64 leftover = problem.queries % kPanel;
  const i64 in_panels = greater(problem.depth, problem.value_depth) > kMaxDepth ? 0
                        : leftover < kPanel / 2 ? problem.queries - leftover
                                                : problem.queries;
  const struct Job {
    const Attention& problem;
    char* scratch;
    panels::Plan many;
    rows::Plan few;
  } job = {problem,
           context.scratch,
           {problem, in_panels, context.threads},
           {problem, in_panels, context.scratch}};
  const Body body = [](const void* closure, i64 item, i64 thread) {
    const auto& [problem, scratch, many, few] = *static_cast<const Job*>(closure);
    char* own = scratch + thread * kScratchBytes;
    if (item < many.items) return many.compute(problem, item, own);
    few.compute(problem, item - many.items, own);
  };
  const i64 work =
      (problem.queries + 4) * problem.keys * (problem.depth + problem.value_depth + 16);
  parallel(context, job.many.items + job.few.items, heads * work / (2 * kLanes), body, &job);
  job.few.finish(problem);
}

}  // namespace npu
