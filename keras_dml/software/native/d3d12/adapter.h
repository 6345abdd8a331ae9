/* libd3d12.so, or d3d12.dll: the compute subset of Direct3D 12 that DirectML uses.
 * This header has what its files share. A method may leave out trailing parameters that it does not read.
 */
#pragma once
#include <stdatomic.h>
#include <string.h>
#include "engine.h"
#include "interfaces.h"
#include "settings.h"

/* ---- status.c ---- */

/* What the process has asked of the device so far. instruments.py has the same layout. */
struct counters {
    _Atomic uint64_t dispatches, uploads, readbacks, uploaded_bytes, read_bytes, waits, pipelines;
    _Atomic uint64_t allocated_bytes, peak_bytes;
};

extern EXPORT struct counters softdml_counters;
extern EXPORT int softdml_device_removed, softdml_skip_kernels;

/* Whether to be the least forgiving GPU that the specification allows. */
extern bool strict;

/* If strict, reports a use that Direct3D forbids, and keeps the report for softdml_take_report. */
void invalid(const char *format, ...) __attribute__((format(PRINTF, 1, 2)));
/* Removes the device, which is how Direct3D answers an access outside a buffer. */
void out_of_bounds(const char *what, uint64_t offset, uint64_t size, uint64_t width);

/* ---- objects.c ---- */

#define MAX_METHODS 90

/* A class lists only its own methods; create_object fills in the other slots. */
struct class {
    const char *name;
    const GUID *interfaces[8];
    void *vtable[MAX_METHODS];
    void *destroy; /* frees what an instance holds, if anything */
    atomic_bool complete;
};

/* An object is destroyed when it has no users, and its struct is freed when it has no holders.
 * Its references together are one user, and its users together one holder.
 */
struct object {
    void **vtable;
    atomic_uint references;
    atomic_uint users;        /* submissions that have not run */
    atomic_uint holders;      /* commands and descriptors, which may outlive what they name */
    uint64_t last_submission; /* the number of the last one to use it */
    struct object *device;
};

#define ARRAY(type) struct { type *items; size_t count, capacity; }
/* The address of a new, unset last item. */
#define APPEND(array) \
    ((array).items = with_room((array).items, (array).count, &(array).capacity, sizeof *(array).items), \
     &(array).items[(array).count++])
#define EACH(item, array) (typeof((array).items) item = (array).items; item < (array).items + (array).count; item++)

void *with_room(void *items, size_t count, size_t *capacity, size_t item_size);

/* A zeroed instance of `size` bytes, with one reference. */
void *create_object(struct class *class, size_t size, void *device);
UINT retain(struct object *self);
UINT release(struct object *self);
static inline bool in_use(struct object *self) { return self->users > 1; }
void stop_using(struct object *self);
/* These two accept NULL. `hold` gives its argument. */
void *hold(void *object);
void drop(void *object);
const char *name_of(struct object *self);
/* For methods with nothing to do. */
HRESULT ok(void);

/* ---- memory.c ---- */

struct heap {
    struct object base;
    D3D12_HEAP_DESC desc;
    uint8_t *data;
    bool *touched; /* for each tile, where new memory is poisoned */
};

/* Part of a heap. */
struct span {
    struct heap *heap;
    uint64_t start, end;
};

struct resource {
    struct object base;
    D3D12_RESOURCE_DESC desc;
    struct heap *heap;
    uint8_t *data;
    struct span *tiles; /* of a reserved resource */
    UINT state;
    uint64_t state_submission; /* the number of the submission within which `state` holds */
};

static inline bool on_device(const struct heap *heap) { return heap->desc.Properties.Type == D3D12_HEAP_TYPE_DEFAULT; }

/* Where some bytes of a resource lie: all, or as many from the start as lie together. Unmapped tiles have no heap. */
struct span locate(const struct resource *resource, uint64_t offset, uint64_t size);
/* Fills with ones the tiles that nothing has touched. Doing so for whole heaps would commit gigabytes. */
void poison(struct span span);
HRESULT create_heap(void *device, const D3D12_HEAP_DESC *desc, const GUID *iid, void **out);
HRESULT create_placed(void *device, struct heap *heap, UINT64 offset, const D3D12_RESOURCE_DESC *desc, UINT state,
                      const void *clear, const GUID *iid, void **out);
HRESULT create_committed(void *device, const D3D12_HEAP_PROPERTIES *properties, UINT flags,
                         const D3D12_RESOURCE_DESC *desc, UINT state, const void *clear, const GUID *iid, void **out);
HRESULT create_reserved(void *device, const D3D12_RESOURCE_DESC *desc, UINT state, const void *clear, const GUID *iid,
                        void **out);
void map_tiles(void *queue, struct resource *resource, UINT regions, const D3D12_TILED_RESOURCE_COORDINATE *start,
               const D3D12_TILE_REGION_SIZE *size, struct heap *heap, UINT ranges, const void *flags,
               const UINT *first);
STRUCT_METHOD(D3D12_RESOURCE_ALLOCATION_INFO, allocation_info, void *device, UINT mask, UINT count,
              const D3D12_RESOURCE_DESC *descs);

/* ---- descriptors.c ---- */

struct descriptor {
    struct view view;
    struct resource *resource;
    atomic_uint users;
};

struct descriptors {
    struct object base;
    D3D12_DESCRIPTOR_HEAP_DESC desc;
    struct descriptor items[];
};

HRESULT create_descriptors(void *device, const D3D12_DESCRIPTOR_HEAP_DESC *desc, const GUID *iid, void **out);
UINT view_size(void);
void create_view(void *device, struct resource *resource, void *counter, const D3D12_UNORDERED_ACCESS_VIEW_DESC *desc,
                 struct descriptor *to);
void copy_views(void *device, UINT count, struct descriptor *to, const struct descriptor *from);

/* ---- signatures.c ---- */

#define MAX_PARAMETERS 16
#define MAX_RANGES 8

/* `count` views, from `offset` in a descriptor table, go to the registers from `first_register` on. */
struct range {
    UINT first_register, count, offset;
};

/* Root constants have a register; a descriptor table has ranges. */
struct parameter {
    UINT constant_register, range_count;
    struct range ranges[MAX_RANGES];
};

struct signature {
    struct object base;
    struct parameter parameters[MAX_PARAMETERS];
};

HRESULT create_signature(void *device, UINT mask, const void *blob, size_t size, const GUID *iid, void **out);

/* ---- shaders.c and pipelines.c ---- */

struct pipeline {
    struct object base;
    const struct kernel *kernel;
};

/* The kernel of a shader's container, compiled now if it is not cached. On failure, reports why and gives NULL. */
const struct kernel *load_shader(const void *container, size_t size);
HRESULT create_pipeline(void *device, const D3D12_COMPUTE_PIPELINE_STATE_DESC *desc, const GUID *iid, void **out);

/* ---- meta_commands.c ---- */

struct meta_command;
struct dispatch;

HRESULT enumerate_meta_commands(void *device, UINT *count, D3D12_META_COMMAND_DESC *descs);
HRESULT describe_meta_command(void *device, const GUID *id, UINT stage, UINT *size, UINT *count,
                              D3D12_META_COMMAND_PARAMETER_DESC *parameters);
HRESULT create_meta_command(void *device, const GUID *id, UINT mask, const void *desc, size_t size, const GUID *iid,
                            void **out);
/* Its initialization or its execution, with the descriptors that DirectML gives for that stage. */
struct dispatch meta_dispatch(const struct meta_command *meta, bool initializes, const void *descriptors, size_t size);
void run_meta_command(const struct dispatch *dispatch, const struct view *views);

/* ---- queries.c ---- */

struct queries {
    struct object base;
    UINT count;
    uint64_t *times;
};

HRESULT create_queries(void *device, const D3D12_QUERY_HEAP_DESC *desc, const GUID *iid, void **out);
HRESULT timestamp_frequency(void *queue, UINT64 *frequency);

/* ---- commands.c ---- */

struct command {
    enum command_kind { COPY, FILL, DISPATCH, BARRIER, TIMESTAMP } kind;
    union {
        struct copy {
            struct resource *target, *source; /* the results of queries have no source */
            uint8_t *to, *from;
            uint64_t size;
            bool uploads, reads_back;
        } copy;
        struct { struct resource *resource; struct view view; uint32_t values[4]; } fill;
        struct dispatch {
            const struct kernel *kernel;
            const struct meta_command *meta; /* in place of a kernel, with its accesses */
            struct accesses accesses;
            uint32_t groups[3], constants[MAX_CONSTANTS];
            struct descriptor *descriptors[MAX_VIEWS]; /* read when it runs */
        } dispatch;
        D3D12_RESOURCE_BARRIER barrier;
        uint64_t *timestamp;
    };
};

struct allocator {
    struct object base;
    uint64_t resets;
};

/* What a list has recorded since it was reset. A list may be reset or released while that still runs. */
struct recording {
    struct object base;
    struct allocator *allocator;
    uint64_t resets; /* of the allocator, when recording began */
    ARRAY(struct command) commands;
    ARRAY(struct object *) objects; /* all that the commands name, held */
};

/* Its list has one reference, and so has each submission that has not run. */
static inline bool is_submitted(struct recording *recording) { return recording->base.references > 1; }

struct list {
    struct object base;
    UINT type;
    bool closed;
    struct recording *recording;
    /* What the next dispatch will use. */
    const struct signature *signature;
    struct descriptors *descriptors;
    struct dispatch next;
};

HRESULT create_allocator(void *device, UINT type, const GUID *iid, void **out);
HRESULT create_list(void *device, UINT mask, UINT type, void *allocator, struct pipeline *pipeline, const GUID *iid,
                    void **out);

/* ---- submissions.c and validation.c ---- */

/* One call of ExecuteCommandLists. */
struct submission {
    bool skips_kernels;
    ARRAY(struct recording *) recordings;
    /* What it is a user of, if strict. */
    ARRAY(struct object *) objects;
    ARRAY(struct descriptor *) descriptors;
};

/* The caller of these three holds the lock of queues.c. */
struct submission submit(struct object *queue, UINT type, UINT count, struct list **lists);
void run_submission(struct submission *submission);
/* Reports each fault, and fills in what the submission uses. False if it is not fit to run. */
bool validate(struct submission *submission, struct object *queue, UINT type, UINT count, struct list **lists);

/* ---- queues.c ---- */

/* Runs all submitted work that is not waiting for a fence. */
EXPORT void softdml_finish(void);
HRESULT create_fence(void *device, UINT64 value, UINT flags, const GUID *iid, void **out);
HRESULT create_queue(void *device, const D3D12_COMMAND_QUEUE_DESC *desc, const GUID *iid, void **out);
