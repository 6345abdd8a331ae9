/* What the adapter needs from whatever runs its commands. Commands run in the order given. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include "platform/platform.h"

#define MAX_VIEWS 32
#define MAX_CONSTANTS 64

/* A buffer as a shader sees it. compiler/prelude.ll has the same layout. */
struct view {
    uint8_t *data;
    uint32_t size, element_size, component_size;
    enum { UNSIGNED, SIGNED, FLOATING } kind;
};

/* A kernel's one argument. compiler/prelude.ll has the same layout. */
struct arguments {
    uint32_t constants[MAX_CONSTANTS];
    struct view views[MAX_VIEWS];
    uint32_t strict; /* unless 0, compute as the least forgiving GPU, and run groups and threads backward */
};

/* The views that a kernel may read and write, a bit for each register. An atomic operation is a write. */
struct accesses {
    uint32_t reads, writes;
};

/* ---- an engine defines these ---- */

struct kernel;

/* How the names of its compiled shaders end. */
extern const char engine_suffix[];

/* NULL when there is no memory left. */
void *engine_allocate(size_t size, bool on_device);
void engine_free(void *data, size_t size, bool on_device);
/* Shows the memory at `from` at `to` as well. NULL where the engine has no tiled resources. */
extern void (*const engine_alias)(void *to, void *from, size_t size);
void engine_copy(void *to, const void *from, size_t size);
void engine_fill(const struct view *view, const uint32_t values[4]);
/* Loads a file that the shader compiler made. On failure, reports why and gives NULL. */
const struct kernel *engine_load(const char *path);
/* NULL where the engine cannot tell. The adapter is then never strict. */
extern struct accesses (*const engine_accesses)(const struct kernel *kernel);
void engine_dispatch(const struct kernel *kernel, const uint32_t groups[3], const struct arguments *arguments);
/* Once all earlier commands are done, writes the time in nanoseconds to device memory. */
void engine_timestamp(uint64_t *to);
/* Calls back once all earlier commands are done. */
void engine_then(void (*callback)(void *, uint64_t), void *object, uint64_t value);

/* ---- and may call these ---- */

/* Writes a line to stderr, after "softdml: ". */
void report(const char *format, ...) __attribute__((format(PRINTF, 1, 2)));
/* Reports and aborts: for what is not implemented, in a call that cannot return an error. */
#define fail(...) (report(__VA_ARGS__), __builtin_abort())
