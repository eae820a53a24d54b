#pragma once

// The real headers of one vendor, which the compiler's flags choose.
#ifdef __HIP_PLATFORM_AMD__

#define __HIP_DISABLE_CPP_FUNCTIONS__  // templates that overload the exported functions
#include <hip/hip_runtime_api.h>
#define CUDA_OR_HIP(cuda, hip) hip

// Debian 12 has ROCm 5.2, where this flag was still 0. Set ROCM_PATH to check it against a later
// release: the runtime refuses any value but its own.
#if HIP_VERSION_MAJOR == 5 && HIP_VERSION_MINOR == 2
#undef hipIpcMemLazyEnablePeerAccess
#define hipIpcMemLazyEnablePeerAccess 1
#endif

#else

#include <cuda.h>
#define CUDA_OR_HIP(cuda, hip) cuda

#endif
