/* Runs commands at once on the calling thread. A group's threads run one after another;
 * where a shader has barriers each is a fiber, and a barrier passes on to the next. x86-64 only.
 */
#include <pmmintrin.h>
#include <string.h>
#include <time.h>
#include "engine.h"
#include "settings.h"

#define MAX_THREADS 1024
#define STACK_SIZE (65536 + 320) /* not a power of two, so that stacks do not share cache sets */

/* Exported by each compiled shader. `run` runs `count` threads of group (x, y, z), from `first` on. */
struct kernel {
    void (*run)(const struct arguments *, uint32_t x, uint32_t y, uint32_t z, uint32_t first, uint32_t count,
                void (*barrier)(void));
    uint32_t threads, has_barriers, has_doubles;
    struct accesses accesses;
};

static struct accesses accesses_of(const struct kernel *kernel) { return kernel->accesses; }

const char engine_suffix[] = CODE_SUFFIX;

void (*const engine_alias)(void *, void *, size_t) = alias_pages;
void *engine_allocate(size_t size, bool on_device) { return allocate_pages(size, on_device); }
void engine_free(void *data, size_t size, bool on_device) { free_pages(data, size); }
struct accesses (*const engine_accesses)(const struct kernel *) = accesses_of;
void engine_copy(void *to, const void *from, size_t size) { memmove(to, from, size); }
void engine_then(void (*callback)(void *, uint64_t), void *object, uint64_t value) { callback(object, value); }

const struct kernel *engine_load(const char *path)
{
    const struct kernel *kernel = load_code(path, "kernel");
    if (!kernel || kernel->threads <= MAX_THREADS) return kernel;
    report("a shader has groups of %u threads, and the limit is %d", kernel->threads, MAX_THREADS);
    return NULL;
}

void engine_timestamp(uint64_t *to)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *to = now.tv_sec * 1000000000ull + now.tv_nsec;
}

/* Writes one element, then doubles what is written until the view is full. */
void engine_fill(const struct view *view, const uint32_t values[4])
{
    size_t done = 0;
    for (int k = 0; done < view->element_size && done < view->size; k++, done += view->component_size)
        memcpy(view->data + done, &values[k % 4], view->component_size);
    for (; done < view->size; done *= 2)
        memcpy(view->data + done, view->data, done < view->size - done ? done : view->size - done);
}

/* ---- fibers ---- */

/* Fibers follow Linux's calling convention everywhere. On Windows the compiler saves the other registers for it. */
#define FIBER_CALL __attribute__((sysv_abi))

/* Saves the callee-saved registers and the stack pointer, and returns on another stack. */
FIBER_CALL void switch_stack(void **save, void *resume);
__asm__(".text\n"
        "switch_stack:\n"
        "    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15\n"
        "    mov %rsp, (%rdi)\n"
        "    mov %rsi, %rsp\n"
        "    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp\n"
        "    ret\n");

static struct {
    const struct kernel *kernel;
    const struct arguments *arguments;
    uint32_t x, y, z, current, running;
    void *caller, *fibers[MAX_THREADS]; /* NULL once a thread has ended */
} group;

static void *next_fiber(void)
{
    if (!group.running) return group.caller;
    do {
        if (++group.current == group.kernel->threads) group.current = 0;
    } while (!group.fibers[group.current]);
    return group.fibers[group.current];
}

static void barrier(void)
{
    void **mine = &group.fibers[group.current];
    if (group.running > 1) switch_stack(mine, next_fiber());
}

static FIBER_CALL void run_fiber(void)
{
    void *unused;
    group.kernel->run(group.arguments, group.x, group.y, group.z, group.current, 1, barrier);
    group.fibers[group.current] = NULL;
    group.running--;
    switch_stack(&unused, next_fiber());
}

static void run_group_with_barriers(void)
{
    static char *stacks;
    if (!stacks) stacks = engine_allocate((size_t)MAX_THREADS * STACK_SIZE, false);
    if (!stacks) fail("no memory for the stacks of a thread group");
    for (uint32_t i = 0; i < group.kernel->threads; i++) {
        void **top = (void **)(stacks + (size_t)(i + 1) * STACK_SIZE);
        top[-2] = run_fiber; /* below it lie the six registers that switch_stack pops */
        group.fibers[i] = top - 8;
    }
    group.current = 0;
    group.running = group.kernel->threads;
    switch_stack(&group.caller, group.fibers[0]);
}

static bool casts_round;

__attribute__((constructor)) static void read_rounding(void) { casts_round = setting("SOFTDML_ROUND_CASTS", 0); }

void engine_dispatch(const struct kernel *kernel, const uint32_t groups[3], const struct arguments *arguments)
{
    struct arguments rounding;
    if (arguments->strict && casts_round) {
        rounding = *arguments;
        rounding.strict |= 2; /* for cast_to_half, in compiler/prelude.ll */
        arguments = &rounding;
    }
    group.kernel = kernel;
    group.arguments = arguments;
    /* Doubles must keep their denormals, and the processor has one switch for both widths. */
    unsigned mode = _mm_getcsr();
    if (arguments->strict && !kernel->has_doubles) _mm_setcsr(mode | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
    for (uint64_t turn = 0, count = (uint64_t)groups[0] * groups[1] * groups[2]; turn < count; turn++) {
        uint64_t flat = arguments->strict ? count - 1 - turn : turn, row = flat / groups[0];
        group.x = flat % groups[0], group.y = row % groups[1], group.z = row / groups[1];
        if (kernel->has_barriers) run_group_with_barriers();
        else kernel->run(arguments, group.x, group.y, group.z, 0, kernel->threads, NULL);
    }
    _mm_setcsr(mode);
}
