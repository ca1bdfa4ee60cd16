// float32 rows by packed bfloat16 or int8 weights, which are widened in registers. `api.py` describes the layout.
//
// Each output is summed in the order of the depth, a block at a time. So it is the same to the bit for any number of
// rows and threads.
#include "../cpu/ffi.h"
#include "../cpu/threads.h"
#include "../cpu/vector.h"

#define PANEL 16  // outputs, whose words fill a cache line
#define PANELS 4  // in a task
#define STRIP (PANELS * PANEL)
#define PANEL_VECTORS (PANEL / LANES)
#define LINE_BYTES 64
#define BLOCK_DEPTH 256  // of bfloat16. A block of int8 is that of a scale.
#define TASK_ROWS 96
#define TILE_ROWS 6
#define WIDEN_ONCE 8  // From this many tiles of rows times weights in a word, widening once beats widening in each tile.

typedef struct {
    const float *inputs;
    const uint32_t *weights;
    const float *scales;     // NULL for bfloat16
    const int32_t *experts;  // of each group of rows; NULL if there is one matrix
    float *outputs;
    int64_t rows;  // in a group
    int64_t depth, words, block_words, width, strips;
} Matmul;

// A few rows by a few panels, over one block of the depth. Its sums stay in registers.
typedef struct {
    const float *inputs;
    const uint32_t *weights;
    const float *scales;  // NULL for bfloat16
    float *sums;          // [rows, STRIP]
    int64_t depth, panel_stride, words;
    uintptr_t prefetch;
    int64_t prefetch_step, prefetch_stride;  // in bytes, to the next word and to the next panel
} Tile;

typedef enum { FLOAT32 = 1, BFLOAT16 = 2, INT8 = 4 } Format;  // by the weights in a word

// The `part`th weight of each word. An int8 comes out 2^24 times too large, which saves a shift.
INLINE Floats widen(const uint32_t *from, int part, Format format) {
    const Words words = (Words)load(from);
    if (format == FLOAT32) return (Floats)words;
    if (format == BFLOAT16) return (Floats)(part ? words & 0xffff0000u : words << 16);
    return __builtin_convertvector((Ints)((words << (24 - 8 * part)) & 0xff000000u), Floats);
}

// As many as leave the sums in registers: AVX2 has 16 of those, and AVX-512 and Arm have 32.
INLINE int panels_for(int rows) { return LANES == 16 ? 4 : rows <= 2 ? 2 : 1; }

INLINE void multiply_tile(const Tile *tile, int rows, Format format) {
    const int panels = panels_for(rows), vectors = panels * PANEL_VECTORS, parts = format;
    const int64_t depth = tile->depth, stride = tile->panel_stride;
    const float *inputs = tile->inputs;
    const uint32_t *weights = tile->weights, *end = weights + tile->words * PANEL;
    uintptr_t prefetch = tile->prefetch;

    Floats sums[TILE_ROWS][PANELS * PANEL_VECTORS];
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = splat(0);

    do {
        UNROLLED for (int panel = 0; panel < panels; panel++)
            __builtin_prefetch((const void *)(prefetch + panel * tile->prefetch_stride), 0, 2);
        UNROLLED for (int part = 0; part < parts; part++) {
            // Load the words again for each part. Keeping them would push sums out of the registers.
            __asm__("" : "+r"(weights));
            Floats wide[PANELS * PANEL_VECTORS];
            UNROLLED for (int v = 0; v < vectors; v++)
                wide[v] = widen(weights + v / PANEL_VECTORS * stride + v % PANEL_VECTORS * LANES, part, format);
            UNROLLED for (int row = 0; row < rows; row++) {
                const Floats input = splat(inputs[row * depth + part]);
                UNROLLED for (int v = 0; v < vectors; v++) sums[row][v] = accumulate(input, wide[v], sums[row][v]);
            }
        }
        weights += PANEL;
        inputs += parts;
        prefetch += tile->prefetch_step;
    } while (weights < end);

    const float *scales = format == BFLOAT16 ? NULL : tile->scales;
    float *totals = tile->sums;
    UNROLLED for (int row = 0; row < rows; row++)
        UNROLLED for (int v = 0; v < vectors; v++) {
            float *total = totals + row * STRIP + v * LANES;
            store(total, load(total) + (scales ? sums[row][v] * 0x1p-24f * load(scales + v * LANES) : sums[row][v]));
        }
}

// A function for each tile. Inlined together, they would get a worse choice of registers.
#define DEFINE_TILE(rows, format) \
    static void multiply_##rows##_##format(const Tile *tile) { multiply_tile(tile, rows, format); }
#define LIST_TILE(rows, format) [format][rows] = multiply_##rows##_##format,
#define EACH_SIZE(DO, format) DO(1, format) DO(2, format) DO(3, format) DO(4, format) DO(5, format) DO(6, format)
#define EACH_TILE(DO) EACH_SIZE(DO, FLOAT32) EACH_SIZE(DO, BFLOAT16) EACH_SIZE(DO, INT8)

EACH_TILE(DEFINE_TILE)
static void (*const TILES[INT8 + 1][TILE_ROWS + 1])(const Tile *) = {EACH_TILE(LIST_TILE)};

// Points a tile at a float32 copy of its weights, which it writes to `wide`.
INLINE void widen_tile(Tile *tile, int panels, Format format, float *wide) {
    const int parts = format;
    float *to = wide;
    for (int panel = 0; panel < panels; panel++) {
        const uint32_t *from = tile->weights + panel * tile->panel_stride, *end = from + tile->words * PANEL;
        for (; from < end; from += PANEL)
            UNROLLED for (int part = 0; part < parts; part++)
                UNROLLED for (int v = 0; v < PANEL_VECTORS; v++, to += LANES)
                    store(to, widen(from + v * LANES, part, format));
    }
    tile->weights = (const uint32_t *)wide;
    tile->words *= parts;
    tile->panel_stride = tile->words * PANEL;
}

// Adds one block of the depth, from the word `first`, to the `sums` of a strip's outputs.
static void multiply_block(const Matmul *matmul, const float *inputs, int rows, const uint32_t *strip, int64_t first,
                           const float *scales, float *sums) {
    const Format format = matmul->scales ? INT8 : BFLOAT16;
    const int tiles = (int)divide_up(rows, TILE_ROWS), panels = panels_for(rows / tiles);
    const int64_t stride = matmul->words * PANEL, words = least(matmul->block_words, matmul->words - first);
    // The first tile of rows reads the block, and the others find it in the cache. So that memory is never idle, each
    // tile fetches its share of the next block, which after a strip's last is the next strip's first.
    const int64_t next = first + words < matmul->words ? (first + words) * PANEL : PANELS * stride;
    const bool widens_once = tiles * format >= WIDEN_ONCE && words * format <= BLOCK_DEPTH;
    _Alignas(LINE_BYTES) float wide[BLOCK_DEPTH * STRIP];

    for (int panel = 0; panel < PANELS; panel += panels) {
        Tile tile = {
            .inputs = inputs + first * format,
            .weights = strip + panel * stride + first * PANEL,
            .scales = format == INT8 ? scales + panel * PANEL : NULL,
            .sums = sums + panel * PANEL,
            .depth = matmul->depth,
            .panel_stride = stride,
            .words = words,
            .prefetch = (uintptr_t)strip + (panel * stride + next) * sizeof *strip,
            .prefetch_step = divide_up(LINE_BYTES, widens_once ? tiles * (int)format : tiles),
            .prefetch_stride = stride * sizeof *strip,
        };
        if (widens_once && format == INT8) widen_tile(&tile, panels, INT8, wide);
        if (widens_once && format == BFLOAT16) widen_tile(&tile, panels, BFLOAT16, wide);
        for (int index = 0, left = rows; index < tiles; index++) {
            const int own_rows = left / (tiles - index);
            TILES[widens_once ? FLOAT32 : format][own_rows](&tile);
            left -= own_rows;
            tile.inputs += own_rows * tile.depth;
            tile.sums += own_rows * STRIP;
            tile.prefetch += tile.words * tile.prefetch_step;
        }
    }
}

// A task: one strip of outputs, for some rows of one group.
static void multiply_strip(const void *context, int64_t task) {
    const Matmul *matmul = context;
    const int64_t bands = divide_up(matmul->rows, TASK_ROWS), blocks = divide_up(matmul->words, matmul->block_words);
    const int64_t band = task % bands, strip = task / bands % matmul->strips, group = task / bands / matmul->strips;
    const int64_t expert = matmul->experts ? matmul->experts[group] : 0;
    const int64_t start = matmul->rows * band / bands, first_row = group * matmul->rows + start;
    const int rows = (int)(matmul->rows * (band + 1) / bands - start);
    const size_t live_bytes = least(STRIP, matmul->width - strip * STRIP) * sizeof(float);
    const uint32_t *weights = matmul->weights + (expert * matmul->strips + strip) * matmul->words * STRIP;

    _Alignas(LINE_BYTES) float sums[TASK_ROWS * STRIP], scales[STRIP] = {0};
    memset(sums, 0, rows * STRIP * sizeof(float));
    for (int64_t block = 0; block < blocks; block++) {
        if (matmul->scales) {
            const float *own = matmul->scales + (expert * blocks + block) * matmul->width + strip * STRIP;
            memcpy(scales, own, live_bytes);
            for (int panel = 0; panel < PANELS && block + 1 < blocks; panel++)
                __builtin_prefetch(own + matmul->width + panel * PANEL);
        }
        const float *inputs = matmul->inputs + first_row * matmul->depth;
        multiply_block(matmul, inputs, rows, weights, block * matmul->block_words, scales, sums);
    }
    for (int row = 0; row < rows; row++)
        memcpy(matmul->outputs + (first_row + row) * matmul->width + strip * STRIP, sums + row * STRIP, live_bytes);
}

// Takes inputs, weights and scales, the last empty for bfloat16. Then, for experts, each group's and the live groups.
XLA_FFI_Error *spectre_packed_matmul(XLA_FFI_CallFrame *frame) {
    if (answered_version_query(frame)) return NULL;
    const XLA_FFI_Buffer *inputs = argument(frame, 0), *weights = argument(frame, 1), *scales = argument(frame, 2);
    const bool is_grouped = frame->args.size > 3;
    const int64_t groups = is_grouped ? argument(frame, 3)->dims[0] : 1, blocks = scales->dims[1];
    const int64_t live = is_grouped ? least(groups, *(const int32_t *)argument(frame, 4)->data) : 1;
    const Matmul matmul = {
        .inputs = inputs->data,
        .weights = weights->data,
        .scales = blocks ? scales->data : NULL,
        .experts = is_grouped ? argument(frame, 3)->data : NULL,
        .outputs = result(frame, 0)->data,
        .rows = inputs->dims[0] / groups,
        .depth = inputs->dims[1],
        .words = weights->dims[2],
        .block_words = blocks ? weights->dims[2] / blocks : BLOCK_DEPTH / BFLOAT16,
        .width = result(frame, 0)->dims[1],
        .strips = weights->dims[1] / PANELS,
    };
    parallel_for(multiply_strip, &matmul, live * matmul.strips * divide_up(matmul.rows, TASK_ROWS));
    return NULL;
}
