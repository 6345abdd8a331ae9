/* Command lists and their allocators. A list records into an array, which a submission later hands to the engine. */
#include "adapter.h"

/* ---- recordings ---- */

static void clear_recording(struct recording *self)
{
    for EACH(object, self->objects) drop(*object);
    self->objects.count = self->commands.count = 0;
}

static void destroy_recording(struct recording *self)
{
    clear_recording(self);
    free(self->objects.items);
    free(self->commands.items);
}

static struct class recording_class = {"recording", .destroy = destroy_recording};

/* Notes that the list's commands need the object, which may be NULL, and gives it. */
static void *need(struct list *self, void *object)
{
    if (object) *APPEND(self->recording->objects) = hold(object);
    return object;
}

static struct command *append(struct list *self, enum command_kind kind)
{
    if (self->closed) invalid("a command was recorded after Close, with no Reset");
    struct command *command = APPEND(self->recording->commands);
    command->kind = kind;
    return command;
}

/* ---- bindings ---- */

static void set_pipeline(struct list *self, struct pipeline *state)
{
    self->next.kernel = need(self, state) ? state->kernel : NULL;
}

static void set_signature(struct list *self, struct signature *signature)
{
    if (signature == self->signature) return;
    self->signature = need(self, signature);
    memset(self->next.descriptors, 0, sizeof self->next.descriptors);
}

static void set_heaps(struct list *self, UINT count, struct descriptors **heaps)
{
    for (UINT i = 0; i < count; i++)
        if (heaps[i]->desc.Type == D3D12_DESCRIPTOR_HEAP_TYPE_CBV_SRV_UAV) self->descriptors = need(self, heaps[i]);
}

/* A register stays unbound if its descriptor is outside the list's heap. That is a fault only if a shader uses it. */
static void set_table(struct list *self, UINT index, struct descriptor *table)
{
    const struct parameter *parameter = &self->signature->parameters[index];
    const struct descriptors *heap = self->descriptors;
    for (const struct range *range = parameter->ranges; range < parameter->ranges + parameter->range_count; range++)
        for (UINT i = 0; i < range->count; i++) {
            struct descriptor *descriptor = table + range->offset + i;
            bool inside = heap && descriptor >= heap->items && descriptor < heap->items + heap->desc.NumDescriptors;
            self->next.descriptors[range->first_register + i] = inside ? descriptor : NULL;
        }
}

static void set_constants(struct list *self, UINT index, UINT count, const uint32_t *values, UINT offset)
{
    if (self->signature->parameters[index].constant_register) fail("only constant buffer b0 is implemented");
    if ((uint64_t)offset + count > MAX_CONSTANTS)
        return out_of_bounds("a write of constants", 4ull * offset, 4ull * count, sizeof self->next.constants);
    memcpy(self->next.constants + offset, values, count * sizeof *values);
}

static void set_constant(struct list *self, UINT index, UINT value, UINT offset)
{
    set_constants(self, index, 1, &value, offset);
}

/* ---- commands ---- */

static void dispatch(struct list *self, UINT x, UINT y, UINT z)
{
    const UINT limit = D3D12_CS_DISPATCH_MAX_THREAD_GROUPS_PER_DIMENSION;
    if (x > limit || y > limit || z > limit)
        invalid("a dispatch has %u by %u by %u groups, and the limit is %u an axis", x, y, z, limit);
    if (!self->next.kernel) return invalid("a dispatch has no pipeline");
    memcpy(self->next.groups, (uint32_t[]){x, y, z}, sizeof self->next.groups);
    append(self, DISPATCH)->dispatch = self->next;
}

static void initialize_meta_command(struct list *self, struct meta_command *meta, const void *descriptors, size_t size)
{
    append(self, DISPATCH)->dispatch = meta_dispatch(need(self, meta), true, descriptors, size);
}

static void execute_meta_command(struct list *self, struct meta_command *meta, const void *descriptors, size_t size)
{
    append(self, DISPATCH)->dispatch = meta_dispatch(need(self, meta), false, descriptors, size);
}

static void copy_region(struct list *self, struct resource *to, UINT64 to_offset, struct resource *from,
                        UINT64 from_offset, UINT64 size)
{
    if (!to || !from) fail("CopyBufferRegion was given a null resource");
    /* torch-directml rounds byte tensors up to whole words, and so reads a little past their end. */
    if (from_offset + size - from->desc.Width <= 3) size = from->desc.Width - from_offset;
    if (to_offset + size > to->desc.Width) return out_of_bounds("a write", to_offset, size, to->desc.Width);
    if (from_offset + size > from->desc.Width) return out_of_bounds("a read", from_offset, size, from->desc.Width);
    append(self, COPY)->copy = (struct copy){
        need(self, to), need(self, from), to->data + to_offset, from->data + from_offset, size,
        .uploads = !on_device(from->heap), .reads_back = !on_device(to->heap),
    };
}

static void copy_resource(struct list *self, struct resource *to, struct resource *from)
{
    copy_region(self, to, 0, from, 0, from->desc.Width);
}

static void clear_view(struct list *self, void *gpu, struct descriptor *cpu, void *resource, const uint32_t *values)
{
    struct command *command = append(self, FILL);
    command->fill.resource = need(self, cpu->resource);
    command->fill.view = cpu->view;
    memcpy(command->fill.values, values, sizeof command->fill.values);
}

/* Unless strict, commands run in order, and nothing is checked. */
static void add_barriers(struct list *self, UINT count, const D3D12_RESOURCE_BARRIER *barriers)
{
    for (UINT i = 0; strict && i < count; i++) {
        if (barriers[i].Flags & D3D12_RESOURCE_BARRIER_FLAG_BEGIN_ONLY) continue;
        append(self, BARRIER)->barrier = barriers[i];
        need(self, barriers[i].Transition.pResource);
    }
}

/* The times of some queries, or NULL if the heap has no such ones. */
static uint64_t *times_of(struct list *self, struct queries *heap, UINT type, uint64_t first, uint64_t count)
{
    if (type != D3D12_QUERY_TYPE_TIMESTAMP) fail("only timestamp queries are implemented");
    need(self, heap);
    if (first + count <= heap->count) return heap->times + first;
    out_of_bounds("a query", 8 * first, 8 * count, 8ull * heap->count);
    return NULL;
}

static void end_query(struct list *self, struct queries *heap, UINT type, UINT index)
{
    uint64_t *time = times_of(self, heap, type, index, 1);
    if (time) append(self, TIMESTAMP)->timestamp = time;
}

static void resolve_queries(struct list *self, struct queries *heap, UINT type, UINT first, UINT count,
                            struct resource *to, UINT64 offset)
{
    uint64_t *times = times_of(self, heap, type, first, count), size = count * sizeof *times;
    if (offset + size > to->desc.Width) return out_of_bounds("a write", offset, size, to->desc.Width);
    if (offset % 8) invalid("queries are resolved to byte %zu, which is not a multiple of 8", offset);
    if (times) append(self, COPY)->copy = (struct copy){need(self, to), NULL, to->data + offset, (void *)times, size};
}

/* ---- lists ---- */

static UINT list_type(struct list *self) { return self->type; }
static void destroy_list(struct list *self) { release(&self->recording->base); }

static HRESULT close_list(struct list *self)
{
    if (self->closed) invalid("a command list was closed twice");
    self->closed = true;
    return S_OK;
}

static HRESULT reset_list(struct list *self, struct allocator *allocator, struct pipeline *pipeline)
{
    struct recording *recording = self->recording;
    if (recording && !self->closed) invalid("a command list was reset before Close");
    if (recording && !is_submitted(recording)) clear_recording(recording);
    else {
        if (recording) release(&recording->base);
        recording = create_object(&recording_class, sizeof *recording, NULL);
    }
    self->recording = recording;
    self->closed = false;
    self->descriptors = NULL;
    recording->allocator = need(self, allocator);
    recording->resets = allocator->resets;
    set_signature(self, NULL);
    set_pipeline(self, pipeline);
    return S_OK;
}

static struct class list_class = {"ID3D12GraphicsCommandList", {
    &IID_ID3D12CommandList, &IID_ID3D12GraphicsCommandList, &IID_ID3D12GraphicsCommandList4,
}, {
    [ID3D12GraphicsCommandList_GetType] = list_type,
    [ID3D12GraphicsCommandList_Close] = close_list,
    [ID3D12GraphicsCommandList_Reset] = reset_list,
    [ID3D12GraphicsCommandList_Dispatch] = dispatch,
    [ID3D12GraphicsCommandList_CopyBufferRegion] = copy_region,
    [ID3D12GraphicsCommandList_CopyResource] = copy_resource,
    [ID3D12GraphicsCommandList_SetPipelineState] = set_pipeline,
    [ID3D12GraphicsCommandList_ResourceBarrier] = add_barriers,
    [ID3D12GraphicsCommandList_SetDescriptorHeaps] = set_heaps,
    [ID3D12GraphicsCommandList_SetComputeRootSignature] = set_signature,
    [ID3D12GraphicsCommandList_SetComputeRootDescriptorTable] = set_table,
    [ID3D12GraphicsCommandList_SetComputeRoot32BitConstant] = set_constant,
    [ID3D12GraphicsCommandList_SetComputeRoot32BitConstants] = set_constants,
    [ID3D12GraphicsCommandList_ClearUnorderedAccessViewUint] = clear_view,
    [ID3D12GraphicsCommandList_EndQuery] = end_query,
    [ID3D12GraphicsCommandList_ResolveQueryData] = resolve_queries,
    [ID3D12GraphicsCommandList_SetMarker] = ok,
    [ID3D12GraphicsCommandList_BeginEvent] = ok,
    [ID3D12GraphicsCommandList_EndEvent] = ok,
    [ID3D12GraphicsCommandList4_InitializeMetaCommand] = initialize_meta_command,
    [ID3D12GraphicsCommandList4_ExecuteMetaCommand] = execute_meta_command,
}, destroy_list};

HRESULT create_list(void *device, UINT mask, UINT type, void *allocator, struct pipeline *pipeline, const GUID *iid,
                    void **out)
{
    struct list *self = *out = create_object(&list_class, sizeof *self, device);
    self->type = type;
    return reset_list(self, allocator, pipeline);
}

/* ---- allocators: recordings own the commands, so one holds nothing ---- */

static HRESULT reset_allocator(struct allocator *self)
{
    if (in_use(&self->base)) invalid("a command allocator was reset while submitted work uses it");
    self->resets++;
    return S_OK;
}

static struct class allocator_class = {"ID3D12CommandAllocator", {&IID_ID3D12CommandAllocator}, {
    [ID3D12CommandAllocator_Reset] = reset_allocator,
}};

HRESULT create_allocator(void *device, UINT type, const GUID *iid, void **out)
{
    *out = create_object(&allocator_class, sizeof(struct allocator), device);
    return S_OK;
}
