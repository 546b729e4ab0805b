// PDL (programmatic dependent launch): a kernel starts while earlier ones still run, and loads weights as it waits.
//
// Before `pdl_wait`, a thread may read only what no running kernel writes, and may write no global memory. Some thread
// of every kernel must wait, since the next kernel waits for this one alone. An earlier kernel's output is never read
// through `const __restrict__` or `__ldg`: the compiler may move such a load above the wait.
#pragma once
#include "common/types.cuh"

// The next kernel may start once every block has called this, or has ended.
INLINE void pdl_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void pdl_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
