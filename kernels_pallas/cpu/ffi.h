// The little that the kernels need of XLA's foreign function interface. Their Python callers have checked the shapes.
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "xla/ffi/api/c_api.h"

static inline const XLA_FFI_Buffer *argument(const XLA_FFI_CallFrame *frame, int index) {
    return frame->args.args[index];
}

static inline const XLA_FFI_Buffer *result(const XLA_FFI_CallFrame *frame, int index) {
    return frame->rets.rets[index];
}

// XLA calls a handler once as it is registered, only to ask which version of the interface it was built for.
static inline bool answered_version_query(XLA_FFI_CallFrame *frame) {
    if (!frame->extension_start || frame->extension_start->type != XLA_FFI_Extension_Metadata) return false;
    XLA_FFI_Metadata *metadata = ((XLA_FFI_Metadata_Extension *)frame->extension_start)->metadata;
    metadata->api_version =
        (XLA_FFI_Api_Version){XLA_FFI_Api_Version_STRUCT_SIZE, NULL, XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR};
    metadata->traits = 0;
    return true;
}
