// Chooses how a convolution is computed.
#include "convolution_direct.h"
#include "convolution_winograd.h"

namespace npu {

void convolution(Context& context, const Window& window, const float* weight, i64 filters,
                 i64 groups, Epilogue epilogue) {
  if (window.batch == 0 || filters == 0) return;
  if (groups == 1 && winograd::try_convolve(context, window, weight, filters, epilogue)) return;
  convolve_directly(context, window, weight, filters, groups, epilogue);
}

}  // namespace npu
