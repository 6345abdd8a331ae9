/* An engine for the software adapter (keras_dml/software/native/engine.h) that runs commands on one CUDA stream,
 * so that DirectML's own shaders can be timed on a real GPU.
 *
 * A thread of its own gives them to CUDA. A driver takes a whole command list in one call, so the program's thread
 * must not pay for each launch.
 */
#include <cuda.h>
#include <pthread.h>
#include <stdlib.h>
#include "engine.h"

/* At exit the driver may be gone already. */
#define CHECK(call)                                                                                 \
    do {                                                                                            \
        CUresult result = (call);                                                                   \
        if (result && result != CUDA_ERROR_DEINITIALIZED) fail("%s: CUDA error %d", #call, result); \
    } while (0)
#define MAX_WAITING 4096

struct kernel {
    CUfunction function;
    int threads;
};

const char engine_suffix[] = ".ptx";
void (*const engine_alias)(void *, void *, size_t) = NULL;
struct accesses (*const engine_accesses)(const struct kernel *) = NULL;

/* A kernel that stores the GPU's own clock, which counts nanoseconds. */
static const char clock_source[] =
    ".version 7.0\n"
    ".target sm_80\n"
    ".address_size 64\n"
    ".visible .entry read_clock(.param .u64 to) {\n"
    "    .reg .u64 address, time;\n"
    "    ld.param.u64 address, [to];\n"
    "    mov.u64 time, %globaltimer;\n"
    "    st.u64 [address], time;\n"
    "    ret;\n"
    "}\n";

static CUcontext context;
static CUstream stream, callbacks; /* A callback holds its stream up, which a fence's signal does not. */
static CUevent reached;
static CUfunction read_clock;

/* ---- the commands that wait for that thread ---- */

struct pending {
    void (*callback)(void *, uint64_t);
    void *object;
    uint64_t value;
};

struct command {
    void (*run)(const struct command *);
    union {
        struct { void *data; bool on_device; } free;
        struct { void *to; const void *from; size_t size; } copy;
        struct { struct view view; uint32_t values[4]; } fill;
        struct { const struct kernel *kernel; uint32_t groups[3]; struct arguments arguments; } dispatch;
        uint64_t *timestamp;
        struct pending then;
    };
};

static struct command waiting[MAX_WAITING];
static size_t given, done;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_work = PTHREAD_COND_INITIALIZER, has_room = PTHREAD_COND_INITIALIZER;

static void *serve(void *nothing)
{
    cuCtxSetCurrent(context);
    for (size_t next = 0;;) {
        pthread_mutex_lock(&lock);
        done = next;
        pthread_cond_broadcast(&has_room);
        while (done == given) pthread_cond_wait(&has_work, &lock);
        size_t end = given;
        pthread_mutex_unlock(&lock);
        for (; next < end; next++) waiting[next % MAX_WAITING].run(&waiting[next % MAX_WAITING]);
    }
    return NULL;
}

static void start(void)
{
    CUmodule module;
    pthread_t server;
    CHECK(cuInit(0));
    CHECK(cuDevicePrimaryCtxRetain(&context, 0));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING));
    CHECK(cuStreamCreate(&callbacks, CU_STREAM_NON_BLOCKING));
    CHECK(cuEventCreate(&reached, CU_EVENT_DISABLE_TIMING));
    CHECK(cuModuleLoadData(&module, clock_source));
    CHECK(cuModuleGetFunction(&read_clock, module, "read_clock"));
    if (pthread_create(&server, NULL, serve, NULL)) fail("cannot start a thread");
}

/* Makes the context current in the calling thread. */
static void enter(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    static __thread bool entered;
    if (entered) return;
    pthread_once(&once, start);
    cuCtxSetCurrent(context);
    entered = true;
}

static void give(const struct command *command)
{
    enter();
    pthread_mutex_lock(&lock);
    while (given - done == MAX_WAITING) pthread_cond_wait(&has_room, &lock);
    waiting[given++ % MAX_WAITING] = *command;
    pthread_mutex_unlock(&lock);
    pthread_cond_signal(&has_work);
}

/* ---- the engine ---- */

void *engine_allocate(size_t size, bool on_device)
{
    void *host;
    CUdeviceptr device;
    enter();
    if (!on_device) return cuMemHostAlloc(&host, size, 0) ? NULL : host;
    if (cuMemAllocAsync(&device, size, stream)) return NULL;
    CHECK(cuMemsetD8Async(device, 0, size, stream)); /* Direct3D's heaps start as zeros */
    return (void *)device;
}

static void run_free(const struct command *self)
{
    if (self->free.on_device) cuMemFreeAsync((CUdeviceptr)self->free.data, stream);
    else cuMemFreeHost(self->free.data);
}

void engine_free(void *data, size_t size, bool on_device)
{
    give(&(struct command){run_free, .free = {data, on_device}});
}

static void run_copy(const struct command *self)
{
    CHECK(cuMemcpyAsync((CUdeviceptr)self->copy.to, (CUdeviceptr)self->copy.from, self->copy.size, stream));
}

void engine_copy(void *to, const void *from, size_t size)
{
    give(&(struct command){run_copy, .copy = {to, from, size}});
}

/* Sets `rows` rows, `pitch` bytes apart, of `width` values of `size` bytes. */
static void fill_rows(uint8_t *data, size_t pitch, uint32_t value, size_t size, size_t width, size_t rows)
{
    CUdeviceptr at = (CUdeviceptr)data;
    if (size == 4) CHECK(cuMemsetD2D32Async(at, pitch, value, width, rows, stream));
    else if (size == 2) CHECK(cuMemsetD2D16Async(at, pitch, value, width, rows, stream));
    else CHECK(cuMemsetD2D8Async(at, pitch, value, width, rows, stream));
}

/* One row if all components are equal, otherwise one column a component. */
static void run_fill(const struct command *self)
{
    const struct view *view = &self->fill.view;
    const uint32_t *values = self->fill.values;
    size_t pitch = view->element_size, size = view->component_size, components = pitch / size;
    bool uniform = true;
    for (size_t k = 1; k < components; k++) uniform &= values[k % 4] == values[0];
    if (uniform) return fill_rows(view->data, view->size, values[0], size, view->size / size, 1);
    for (size_t k = 0; k < components; k++)
        fill_rows(view->data + k * size, pitch, values[k % 4], size, 1, view->size / pitch);
}

void engine_fill(const struct view *view, const uint32_t values[4])
{
    give(&(struct command){run_fill, .fill = {*view, {values[0], values[1], values[2], values[3]}}});
}

const struct kernel *engine_load(const char *path)
{
    CUmodule module;
    enter();
    CUresult loaded = cuModuleLoad(&module, path);
    if (loaded) {
        report("cannot load %s: CUDA error %d", path, loaded);
        return NULL;
    }
    struct kernel *kernel = malloc(sizeof *kernel);
    if (!kernel) fail("no memory for a kernel");
    CHECK(cuModuleGetFunction(&kernel->function, module, "kernel"));
    CHECK(cuFuncGetAttribute(&kernel->threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, kernel->function));
    return kernel;
}

static void run_dispatch(const struct command *self)
{
    const struct kernel *kernel = self->dispatch.kernel;
    const uint32_t *groups = self->dispatch.groups;
    void *parameters[] = {(void *)&self->dispatch.arguments};
    CHECK(cuLaunchKernel(kernel->function, groups[0], groups[1], groups[2], kernel->threads, 1, 1, 0, stream,
                         parameters, NULL));
}

void engine_dispatch(const struct kernel *kernel, const uint32_t groups[3], const struct arguments *arguments)
{
    if (!groups[0] || !groups[1] || !groups[2]) return;
    give(&(struct command){run_dispatch, .dispatch = {kernel, {groups[0], groups[1], groups[2]}, *arguments}});
}

static void run_timestamp(const struct command *self)
{
    CHECK(cuLaunchKernel(read_clock, 1, 1, 1, 1, 1, 1, 0, stream, (void *[]){(void *)&self->timestamp}, NULL));
}

void engine_timestamp(uint64_t *to) { give(&(struct command){run_timestamp, .timestamp = to}); }

static void finish(void *data)
{
    struct pending *pending = data;
    pending->callback(pending->object, pending->value);
    free(pending);
}

/* If the stream is broken or gone, calls back at once, so that nothing waits for ever. */
static void run_then(const struct command *self)
{
    struct pending *pending = malloc(sizeof *pending);
    if (!pending) fail("no memory for a callback");
    *pending = self->then;
    if (cuEventRecord(reached, stream) || cuStreamWaitEvent(callbacks, reached, 0)
        || cuLaunchHostFunc(callbacks, finish, pending))
        finish(pending);
}

void engine_then(void (*callback)(void *, uint64_t), void *object, uint64_t value)
{
    give(&(struct command){run_then, .then = {callback, object, value}});
}
