// Loops that only read memory, or only multiply and add, on the kernels' own vectors and threads.
#include "../kernels_pallas/cpu/threads.h"
#include "../kernels_pallas/cpu/vector.h"

#define CHUNK_BYTES (1 << 20)
#define STREAMS 4  // read side by side, which keeps more of memory's requests in flight
#define CHAINS 12  // of sums, enough to hide each one's latency
#define STEPS 100000

static void read_chunk(const void *memory, int64_t chunk) {
    const char *start = (const char *)memory + chunk * CHUNK_BYTES;
    Words seen = {0};
    for (int at = 0; at < CHUNK_BYTES / STREAMS; at += 64)
        UNROLLED for (int stream = 0; stream < STREAMS; stream++) {
            const char *line = start + stream * (CHUNK_BYTES / STREAMS) + at;
            __builtin_prefetch(line + 1024);
            seen |= (Words)load(line);
        }
    volatile Words kept __attribute__((unused)) = seen;
}

static void multiply_chunk(const void *unused, int64_t chunk) {
    const Floats factor = splat((float)chunk);
    Floats sums[CHAINS];
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) sums[chain] = splat((float)chain);
    for (int step = 0; step < STEPS; step++)
        UNROLLED for (int chain = 0; chain < CHAINS; chain++) sums[chain] = multiply_add(factor, factor, sums[chain]);
    volatile Floats kept __attribute__((unused));
    UNROLLED for (int chain = 0; chain < CHAINS; chain++) kept = sums[chain];
}

// Each returns how much it did: bytes, or floating-point operations.
int64_t read_memory(const void *memory, int64_t bytes) {
    parallel_for(read_chunk, memory, bytes / CHUNK_BYTES);
    return bytes / CHUNK_BYTES * CHUNK_BYTES;
}

int64_t multiply(int64_t chunks) {
    parallel_for(multiply_chunk, NULL, chunks);
    return chunks * STEPS * CHAINS * LANES * 2;
}
