/* What the strict adapter checks when lists are submitted: lifetimes, resource states and barriers.
 *
 * Each call of ExecuteCommandLists starts afresh, because Direct3D finishes one before it begins the next, and
 * returns every buffer to the common state between them.
 */
#include "adapter.h"

/* A read or a write that no barrier has followed yet. */
struct access {
    const struct command *command;
    size_t position;
    struct resource *resource;
    bool writes;
    struct span span;
};

static struct {
    struct submission *submission;
    uint64_t number;
    size_t position; /* of the present command, among all those of the submission but barriers */
    bool fit;
    ARRAY(struct access) open;
} now;

/* ---- lifetimes ---- */

/* False if the object is gone. */
static bool use(struct object *object)
{
    if (!object->references) {
        invalid("an %s was released before the commands that use it were submitted", name_of(object));
        return now.fit = false;
    }
    if (object->last_submission != now.number) {
        object->last_submission = now.number;
        object->users++;
        *APPEND(now.submission->objects) = object;
    }
    return true;
}

/* ---- states ---- */

static UINT *state_of(struct resource *resource)
{
    if (resource->state_submission != now.number) {
        UINT heap = resource->heap->desc.Properties.Type;
        resource->state_submission = now.number;
        resource->state = heap == D3D12_HEAP_TYPE_UPLOAD     ? D3D12_RESOURCE_STATE_GENERIC_READ
                          : heap == D3D12_HEAP_TYPE_READBACK ? D3D12_RESOURCE_STATE_COPY_DEST
                                                             : D3D12_RESOURCE_STATE_COMMON;
    }
    return &resource->state;
}

static const char *state_name(UINT state)
{
    switch (state) {
    case D3D12_RESOURCE_STATE_COMMON: return "COMMON";
    case D3D12_RESOURCE_STATE_UNORDERED_ACCESS: return "UNORDERED_ACCESS";
    case D3D12_RESOURCE_STATE_COPY_DEST: return "COPY_DEST";
    case D3D12_RESOURCE_STATE_COPY_SOURCE: return "COPY_SOURCE";
    case D3D12_RESOURCE_STATE_GENERIC_READ: return "GENERIC_READ";
    default: return "another";
    }
}

static const char *kind_name(const struct command *command)
{
    return command->kind == COPY ? "copy" : command->kind == FILL ? "fill" : "dispatch";
}

/* A buffer in the common state takes that of its first use. */
static void require_state(const struct command *command, struct resource *resource, UINT needed)
{
    UINT *state = state_of(resource);
    if (*state == D3D12_RESOURCE_STATE_COMMON) *state = needed;
    if (!(*state & needed))
        invalid("a %s needs a buffer in the state %s, and its state is %s", kind_name(command), state_name(needed),
                state_name(*state));
}

static void transition(const D3D12_RESOURCE_TRANSITION_BARRIER *barrier)
{
    UINT *state = state_of(barrier->pResource);
    if (*state != D3D12_RESOURCE_STATE_COMMON && *state != barrier->StateBefore)
        invalid("a transition starts from the state %s, and the buffer's state is %s", state_name(barrier->StateBefore),
                state_name(*state));
    *state = barrier->StateAfter;
}

/* ---- barriers ---- */

/* How DirectML covers more groups than one dispatch may have: only the constants tell the parts apart. */
static bool are_parts_of_one(const struct dispatch *a, const struct dispatch *b)
{
    return a->kernel == b->kernel && !memcmp(a->descriptors, b->descriptors, sizeof a->descriptors) &&
           memcmp(a->constants, b->constants, sizeof a->constants);
}

static bool conflict(const struct access *a, const struct access *b)
{
    if (a->position == b->position || !(a->writes || b->writes)) return false;
    if (a->span.heap != b->span.heap || a->span.end <= b->span.start || b->span.end <= a->span.start) return false;
    if (a->command->kind == COPY && b->command->kind == COPY) return a->resource != b->resource; /* else in order */
    if (a->command->kind != DISPATCH || b->command->kind != DISPATCH) return true;
    /* Dispatches may write different bytes of one view, as those of a concatenation do. */
    return a->writes != b->writes && !are_parts_of_one(&a->command->dispatch, &b->command->dispatch);
}

static void check_access(struct access access)
{
    for EACH(earlier, now.open) {
        if (!conflict(earlier, &access)) continue;
        invalid("a %s %s what a %s %s, with no barrier between them (commands %zu and %zu of the submission)",
                kind_name(access.command), access.writes ? "writes" : "reads", kind_name(earlier->command),
                earlier->writes ? "writes" : "reads", earlier->position, access.position);
        break;
    }
    *APPEND(now.open) = access;
}

/* A barrier with no resource is for all of them. A UAV barrier does not wait for copies. */
static void pass_barrier(const D3D12_RESOURCE_BARRIER *barrier)
{
    struct resource *resource = barrier->Transition.pResource;
    size_t kept = 0;
    if (barrier->Type == D3D12_RESOURCE_BARRIER_TYPE_TRANSITION) transition(&barrier->Transition);
    for EACH(access, now.open) {
        bool ignored = barrier->Type == D3D12_RESOURCE_BARRIER_TYPE_UAV && access->command->kind == COPY;
        if (ignored || (resource && resource != access->resource)) now.open.items[kept++] = *access;
    }
    now.open.count = kept;
}

/* ---- commands ---- */

static void touch(const struct command *command, struct resource *resource, const uint8_t *data, uint64_t size,
                  bool writes)
{
    if (!resource || !use(&resource->base)) return;
    UINT for_copy = writes ? D3D12_RESOURCE_STATE_COPY_DEST : D3D12_RESOURCE_STATE_COPY_SOURCE;
    require_state(command, resource, command->kind == COPY ? for_copy : D3D12_RESOURCE_STATE_UNORDERED_ACCESS);
    for (uint64_t offset = data - resource->data, end = offset + size; offset < end;) {
        struct span span = locate(resource, offset, end - offset);
        offset += span.end - span.start;
        if (!span.heap || (resource->tiles && !use(&span.heap->base))) continue;
        if (command->kind != DISPATCH || !now.submission->skips_kernels) poison(span);
        check_access((struct access){command, now.position, resource, writes, span});
    }
}

static void check_dispatch(const struct command *command)
{
    const struct kernel *kernel = command->dispatch.kernel;
    struct accesses accesses = kernel ? engine_accesses(kernel) : command->dispatch.accesses;
    for (int i = 0; i < MAX_VIEWS; i++) {
        bool reads = accesses.reads >> i & 1, writes = accesses.writes >> i & 1;
        struct descriptor *descriptor = command->dispatch.descriptors[i];
        if (!reads && !writes) continue;
        if (!descriptor) {
            invalid("a shader uses register u%d, which is not bound to a descriptor of the list's heap", i);
            continue;
        }
        descriptor->users++;
        *APPEND(now.submission->descriptors) = descriptor;
        if (reads) touch(command, descriptor->resource, descriptor->view.data, descriptor->view.size, false);
        if (writes) touch(command, descriptor->resource, descriptor->view.data, descriptor->view.size, true);
    }
}

static void check_command(const struct command *c)
{
    if (c->kind == BARRIER) return pass_barrier(&c->barrier);
    if (c->kind == DISPATCH) check_dispatch(c);
    if (c->kind == FILL) touch(c, c->fill.resource, c->fill.view.data, c->fill.view.size, true);
    if (c->kind == COPY) {
        touch(c, c->copy.source, c->copy.from, c->copy.size, false);
        touch(c, c->copy.target, c->copy.to, c->copy.size, true);
    }
    now.position++;
}

static void check_list(const struct list *list, UINT type)
{
    struct recording *recording = list->recording;
    if (!list->closed) invalid("a command list was submitted before Close"), now.fit = false;
    if (list->type != type) invalid("a command list of type %u was submitted to a queue of type %u", list->type, type);
    if (is_submitted(recording)) invalid("a command list was submitted again while it still runs");
    if (recording->resets != recording->allocator->resets)
        invalid("a command list was submitted after its allocator was reset");
    for EACH(object, recording->objects) use(*object);
    for EACH(command, recording->commands)
        if (now.fit) check_command(command);
}

bool validate(struct submission *submission, struct object *queue, UINT type, UINT count, struct list **lists)
{
    now.submission = submission;
    now.number++;
    now.position = now.open.count = 0;
    now.fit = use(queue);
    for (UINT i = 0; i < count; i++) check_list(lists[i], type);
    return now.fit;
}
