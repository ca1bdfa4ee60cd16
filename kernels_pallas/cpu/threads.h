#pragma once

#include <stdint.h>

typedef void Task(const void *context, int64_t index);

// Runs tasks 0 to count - 1, on this thread and on any helpers that are free. Each thread takes neighbouring tasks.
void parallel_for(Task *task, const void *context, int64_t count);
