// Each instruction of x86_instructions.h beside the compiler's own intrinsic for it. The two
// functions of a pair must come out as the same machine code.
#include <asm/prctl.h>
#include <immintrin.h>
#include <sys/syscall.h>

#include "x86_instructions.h"

using namespace npu;

#define PAIR(name, signature, ours, theirs)       \
  extern "C" auto ours_##name signature { ours; } \
  extern "C" auto theirs_##name signature { theirs; }
#define VECTORS(Sum, name, theirs) \
  PAIR(name, (Sum sum, Vec a, Vec b), x86::name(sum, a, b); return sum, return Sum(theirs))

#if NPU_LANES == 8
VECTORS(IntVec, dpbusd, _mm256_dpbusd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)))
VECTORS(IntVec, dpwssd, _mm256_dpwssd_avx_epi32(__m256i(sum), __m256i(a), __m256i(b)))
#else
VECTORS(IntVec, dpbusd, _mm512_dpbusd_epi32(__m512i(sum), __m512i(a), __m512i(b)))
VECTORS(IntVec, dpwssd, _mm512_dpwssd_epi32(__m512i(sum), __m512i(a), __m512i(b)))
VECTORS(Vec, dpbf16ps, _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b)))

PAIR(ldtilecfg, (void* at), x86::ldtilecfg(at), _tile_loadconfig(at))
PAIR(sttilecfg, (void* at), x86::sttilecfg(at), _tile_storeconfig(at))
PAIR(tilerelease, (), x86::tilerelease(), _tile_release())
PAIR(tilezero, (), x86::tilezero<3>(), _tile_zero(3))
PAIR(tileloadd, (void* at, i64 step), x86::tileloadd<5>(at, step), _tile_loadd(5, at, step))
PAIR(tileloaddt1, (void* at, i64 step), x86::tileloaddt1<6>(at, step),
     _tile_stream_loadd(6, at, step))
PAIR(tilestored, (void* at, i64 step), x86::tilestored<2>(at, step), _tile_stored(2, at, step))
PAIR(tdpbf16ps, (), (x86::tdpbf16ps<1, 4, 7>()), _tile_dpbf16ps(1, 4, 7))
PAIR(tdpbusd, (), (x86::tdpbusd<1, 4, 7>()), _tile_dpbusd(1, 4, 7))

static_assert(x86::kArchPrctl == SYS_arch_prctl);
#ifdef ARCH_REQ_XCOMP_PERM
static_assert(x86::kRequestPermission == ARCH_REQ_XCOMP_PERM);
#endif
#endif
