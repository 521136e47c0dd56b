// The micro-kernels for each pair of types, the best first. A row is there if the compiler builds
// for a processor that has it, and its code is made only where its list is used.
#pragma once

#include "unit_amx.h"
#include "unit_arm.h"
#include "unit_clipped.h"
#include "unit_vectors.h"
#include "unit_x86.h"

namespace npu::table {

// Float32 has the vector unit's multiply-add alone, since every matrix unit would round it.
using Floats = FloatArithmetic;

constexpr Unit kBfloat16s[] = {
#if NPU_AMX
    {amx::multiply<amx::Bfloat16>, amx::kBlocking, false, amx::is_granted, amx::release},
#endif
#if NPU_AVX512_BF16
    {multiply_strip<Avx512Bfloat16>},
#elif NPU_ARM_BF16
    {arm::multiply_matrices<arm::MatrixBfloat16>, arm::kMatrixBlocking},
#else
    {multiply_strip<WidenedBfloat16>, kVectorBlocking, true},
#endif
};

// The arithmetic of vectors of integers, which the kernels for single rows use too. Bytes are
// unsigned on the left and signed on the right.
#if NPU_VNNI
using Int16s = VnniShorts;
using Bytes = VnniBytes;
using SmallBytes = VnniBytes;
using SevenBits = VnniBytes;
#elif NPU_ARM_DOT
using Int16s = PlainShorts;
using Bytes = arm::DotBytes;
using SmallBytes = arm::DotBytes;
using SevenBits = arm::DotBytes;
#else
using Int16s = PlainShorts;
using Bytes = PlainBytes;
using SmallBytes = PlainSmallBytes;
using SevenBits = clipped::SevenBits;
#endif

constexpr Unit kInt16s[] = {{multiply_strip<Int16s>}};

template <class Arithmetic>
constexpr Unit kBytes[] = {
#if NPU_AMX
    {amx::multiply<amx::Bytes>, amx::kBlocking, false, amx::is_granted, amx::release},
#endif
#if NPU_ARM_I8MM
    {arm::multiply_matrices<arm::MatrixBytes>, arm::kMatrixBlocking},
#else
    {multiply_strip<Arithmetic>},
#endif
};

// The same bytes less an offset, as a model has them that was compiled for a processor with no
// unit for bytes.
constexpr Unit kOffsetBytes[] = {{clipped::multiply<SevenBits>, clipped::kBlocking}};

}  // namespace npu::table
