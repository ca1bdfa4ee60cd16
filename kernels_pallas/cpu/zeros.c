// An array of zeros that takes memory only where it is later written.
#define _GNU_SOURCE
#include <stdint.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "ffi.h"

// The result is float32.
XLA_FFI_Error *spectre_zeros(XLA_FFI_CallFrame *frame) {
    if (answered_version_query(frame)) return NULL;
    const XLA_FFI_Buffer *zeros = result(frame, 0);
    char *start = zeros->data;
    size_t bytes = sizeof(float);
    for (int axis = 0; axis < zeros->rank; axis++) bytes *= zeros->dims[axis];
#if defined(__linux__)  // where pages that are given back read as zeros
    const size_t page = sysconf(_SC_PAGESIZE), head = -(uintptr_t)start % page;
    const size_t whole = bytes > head ? (bytes - head) / page * page : 0;
    if (whole && !madvise(start + head, whole, MADV_DONTNEED)) {
        memset(start, 0, head);
        start += head + whole;
        bytes -= head + whole;
    }
#endif
    memset(start, 0, bytes);
    return NULL;
}
